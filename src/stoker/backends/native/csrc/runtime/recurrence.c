/* Recurrent layers, in two jobs: the convolution by sequence and head, and then any recurrence by
 * sequence, value head and strip. Each token takes the same steps wherever a chunk begins.
 *
 * Drafted tokens run on a copy of the state. Their inputs go into a journal, from which those that
 * turn out right are run again, on the state itself. */
#include <string.h>

#include "run.h"

typedef struct {
    const Run *run;
    const DeltaRule *rule;
    int heads; /* of the convolution: the queries', the keys', then the values' */
    int strips;
    bool is_delta;     /* and not a selective scan, or a convolution alone */
    float *convolved;  /* [heads][tokens][the head's padded size] */
    DeltaGates *gates; /* [value heads][tokens] */
} Recurrence;

/* A sequence's share of the step, and its state in this layer. */
typedef struct {
    int first_token, count, num_kept; /* the state is left as it is after those that are kept */
    bool is_new;
    float *state;
} Chunk;

static Chunk chunk_of(const Recurrence *r, int sequence) {
    const Step *step = r->run->step;
    const int32_t *starts = step->token_starts.data + sequence;
    uint8_t *block = (uint8_t *)step->pools[STATE].data +
                     step->state_ids.data[sequence] * r->run->plan->block_bytes[STATE];
    int count = starts[1] - starts[0];
    int num_drafted = step->num_drafted.count ? step->num_drafted.data[sequence] : 0;
    bool is_new = step->past_lens.count && step->past_lens.data[sequence] == 0;
    return (Chunk){starts[0], count, count - num_drafted, is_new,
                   (float *)(block + r->rule->offset)};
}

static int size_of(const DeltaRule *rule, int head) {
    return head < 2 * rule->key_heads ? rule->key_size : rule->value_size;
}

/* The sum of the earlier heads' sizes, given a key's and a value's. */
static size_t start_of(const DeltaRule *rule, int head, int key_size, int value_size) {
    int keys = min_int(head, 2 * rule->key_heads);
    return keys * key_size + (head - keys) * value_size;
}

static size_t floats_before(const Recurrence *r, int head) {
    const DeltaRule *rule = r->rule;
    return r->run->output.count *
           start_of(rule, head, padded_head(rule->key_size), padded_head(rule->value_size));
}

static float *convolved_at(const Recurrence *r, int head, size_t token) {
    return r->convolved + floats_before(r, head) + token * padded_head(size_of(r->rule, head));
}

static void write_gates(const Recurrence *r, const Chunk *chunk, int value_head) {
    const Run *run = r->run;
    float rate = ((const float *)r->rule->decay_rates.data)[value_head];
    float bias = ((const float *)r->rule->decay_biases.data)[value_head];
    DeltaGates *gates = r->gates + (size_t)value_head * run->output.count;
    for (int token = chunk->first_token; token < chunk->first_token + chunk->count; token++)
        gates[token] = run->plan->kernels->delta_gates(
            rate, row_at(&run->inputs[1], token)[value_head] + bias,
            r->is_delta ? row_at(&run->inputs[2], token) + value_head : NULL);
}

static void convolve_head(void *context, int task, int thread) {
    (void)thread;
    const Recurrence *r = context;
    const DeltaRule *rule = r->rule;
    const Rows *qkv = &r->run->inputs[0];
    Chunk chunk = chunk_of(r, task / r->heads);
    int head = task % r->heads, size = size_of(rule, head), kept = rule->taps - 1;
    size_t channel = start_of(rule, head, rule->key_size, rule->value_size), channels = qkv->width;
    const float *bias = rule->convolution_bias.data;
    HeadFilter filter = {.weights = (const float *)rule->convolution.data + channel,
                         .bias = bias ? bias + channel : NULL,
                         .stride = channels,
                         .taps = rule->taps,
                         .size = size,
                         .has_silu = rule->key_heads > 0};
    if (r->is_delta && head < 2 * rule->key_heads)
        filter.length = head < rule->key_heads ? 1 / __builtin_sqrtf((float)size) : 1;
    float *history = chunk.state + delta_matrix_floats(rule) + channel;
    const float *inputs[MAX_TAPS], *last_kept[MAX_TAPS]; /* the oldest first */
    for (int tap = 0; tap < kept; tap++) {
        if (chunk.is_new) memset(history + tap * channels, 0, sizeof(float) * size);
        inputs[tap] = history + tap * channels;
    }
    for (int token = chunk.first_token; token < chunk.first_token + chunk.count; token++) {
        inputs[kept] = row_at(qkv, token) + channel;
        prefetch_floats(inputs[kept], 4 * qkv->stride, size);
        r->run->plan->kernels->convolve(&filter, inputs, convolved_at(r, head, token));
        for (int tap = 0; tap < kept; tap++) inputs[tap] = inputs[tap + 1];
        if (token == chunk.first_token + chunk.num_kept - 1)
            memcpy(last_kept, inputs, sizeof *inputs * kept);
    }
    for (int tap = 0; tap < kept; tap++)
        memcpy(history + tap * channels, last_kept[tap], sizeof(float) * size);
    if (!rule->key_heads)
        for (int token = chunk.first_token; token < chunk.first_token + chunk.count; token++)
            memcpy(row_at(&r->run->output, token) + channel, convolved_at(r, head, token),
                   sizeof(float) * size);
    else if (head >= 2 * rule->key_heads)
        write_gates(r, &chunk, head - 2 * rule->key_heads);
}

static void advance_strip(void *context, int task, int thread) {
    (void)thread;
    const Recurrence *r = context;
    const DeltaRule *rule = r->rule;
    const Rows *out = &r->run->output;
    int all_strips = rule->value_heads * r->strips, strip = task % all_strips;
    int head = strip / r->strips, column = strip % r->strips * STRIP;
    int key_head = head / (rule->value_heads / rule->key_heads);
    Chunk chunk = chunk_of(r, task / all_strips);
    float *state = chunk.state + (size_t)strip * rule->key_size * STRIP;
    if (chunk.is_new) memset(state, 0, sizeof(float) * rule->key_size * STRIP);
    DeltaTokens tokens = {
        .queries = convolved_at(r, key_head, chunk.first_token),
        .keys = convolved_at(r, rule->key_heads + key_head, chunk.first_token),
        .values = convolved_at(r, 2 * rule->key_heads + head, chunk.first_token) + column,
        .gates = r->gates + (size_t)head * out->count + chunk.first_token,
        .count = chunk.num_kept,
        .key_size = rule->key_size,
        .value_stride = padded_head(rule->value_size),
        .columns = min_int(STRIP, rule->value_size - column),
        .is_scan = !r->is_delta,
        .skip = rule->skips.data ? ((const float *)rule->skips.data)[head] : 0,
    };
    float *first_row = row_at(out, chunk.first_token) + head * rule->value_size + column;
    r->run->plan->kernels->update_strip(&tokens, state, (Destination){first_row, out->stride});
    if (chunk.num_kept == chunk.count) return;

    _Alignas(64) float copy[MAX_HEAD * STRIP];
    memcpy(copy, state, sizeof(float) * rule->key_size * STRIP);
    tokens.queries += (size_t)chunk.num_kept * padded_head(rule->key_size);
    tokens.keys += (size_t)chunk.num_kept * padded_head(rule->key_size);
    tokens.values += (size_t)chunk.num_kept * tokens.value_stride;
    tokens.gates += chunk.num_kept;
    tokens.count = chunk.count - chunk.num_kept;
    first_row += chunk.num_kept * out->stride;
    r->run->plan->kernels->update_strip(&tokens, copy, (Destination){first_row, out->stride});
}

static size_t journal_width(const Run *run) {
    return (size_t)run->inputs[0].width + run->inputs[1].width + run->inputs[2].width;
}

static bool write_journal(const Run *run) {
    const Step *step = run->step;
    Scratch *journal = &run->op->rule.journal;
    if (!scratch_reserve(journal, sizeof(float) * count_drafted(step) * journal_width(run)))
        return false;
    float *to = journal->data;
    for (size_t i = 0; i < step->num_drafted.count; i++) {
        int end = step->token_starts.data[i + 1];
        for (int token = end - step->num_drafted.data[i]; token < end; token++)
            for (const Rows *x = run->inputs; x < run->inputs + run->op->num_inputs;
                 to += x++->width)
                memcpy(to, row_at(x, token), sizeof(float) * x->width);
    }
    return true;
}

void read_journal(const Run *run) {
    for (int token = 0; token < run->output.count; token++) {
        const float *from = run->op->rule.journal.data;
        from += run->step->token_ids.data[token] * journal_width(run);
        for (const Rows *x = run->inputs; x < run->inputs + run->op->num_inputs; from += x++->width)
            memcpy(row_at(x, token), from, sizeof(float) * x->width);
    }
}

bool run_delta(const Run *run) {
    Plan *plan = run->plan;
    const DeltaRule *rule = &run->op->rule;
    Recurrence r = {.run = run,
                    .rule = rule,
                    .heads = 2 * rule->key_heads + rule->value_heads,
                    .strips = ceil_div(rule->value_size, STRIP),
                    .is_delta = run->op->num_inputs == 3};
    size_t sequences = run->step->state_ids.count,
           strips = sequences * rule->value_heads * r.strips;
    if (strips > INT32_MAX || !write_journal(run) ||
        !scratch_reserve(&plan->scratch[0], sizeof(float) * floats_before(&r, r.heads)) ||
        !scratch_reserve(&plan->scratch[1],
                         sizeof(DeltaGates) * rule->value_heads * run->output.count))
        return false;
    r.convolved = plan->scratch[0].data;
    r.gates = plan->scratch[1].data;
    pool_run(plan->pool, convolve_head, &r, (int)sequences * r.heads);
    if (rule->key_heads) pool_run(plan->pool, advance_strip, &r, (int)strips);
    return true;
}
