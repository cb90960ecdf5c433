/* Runs a small model on every instruction set that the CPU offers, and prints a checksum of the
 * logits and draws for each. It needs no Python, so it can run under emulation. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/sample.h"

enum {
    VOCAB = 75,
    HIDDEN = 100,
    HEADS = 6,
    KV_HEADS = 2,
    HEAD = 40,
    TOKENS = 540,
    BLOCKS = 17,
    MLP = 128
};
enum { X, QKV, ROPE, ATTENDED, GATE, WANTED, LOGITS };
static const int WIDTHS[] = {
    HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD, 36, HEADS * HEAD, HEADS * HEAD, HIDDEN, VOCAB};

static uint32_t state;
static bool is_calibrated; /* and with 8-bit keys and values */
static void *allocations[256];
static int num_allocations;

static Span allocate(size_t bytes) {
    return (Span){allocations[num_allocations++] = calloc(1, bytes), bytes};
}

static Span random_floats(int count, float scale) {
    Span span = allocate(sizeof(float) * count);
    for (int i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        ((float *)span.data)[i] = scale * ((float)(state >> 8) / (1 << 23) - 1);
    }
    return span;
}

/* Of bfloat16s. */
static Span random_pairs(int count) {
    Span span = random_floats(count, 0.05f);
    for (uint8_t *pair = span.data; count--; pair += 4) memcpy(pair, pair + 2, 2);
    return span;
}

/* `count` matrices, end to end. */
static PackedMatrix matrices(const Kernels *kernels, int count, int outputs, int inputs, int bits) {
    int rows = count * round_up(outputs, PANEL);
    const float *values = random_floats(rows * inputs, 0.2f).data;
    Span tiles = allocate(packed_bytes(rows, inputs, bits));
    for (int row = 0; row < rows; row += PANEL)
        kernels->pack_panel(values + row * inputs, PANEL, inputs, bits, false,
                            (uint8_t *)tiles.data + row / PANEL * packed_bytes(1, inputs, bits));
    PackedMatrix matrix = {tiles, random_floats(rows, 0.1f), outputs, .bits = bits};
    if (is_calibrated) {
        int factors = (outputs == 2 * MLP ? 1 : count) * round_up(inputs, GROUP);
        matrix.balance = random_floats(factors, 0.5f);
        for (int i = 0; i < factors; i++) ((float *)matrix.balance.data)[i] += 1;
    }
    return matrix;
}

static void check(const char *problem) {
    if (problem) fprintf(stderr, "%s\n", problem), exit(1);
}

static Operand columns(int buffer, int start, int width) {
    return (Operand){buffer, start, width, width, .angles = NO_BUFFER};
}

static Operand whole(int buffer) { return columns(buffer, 0, WIDTHS[buffer]); }

static Operand normed(Operand x, int head_size, int angles) {
    x.head_size = head_size, x.angles = angles;
    x.norm = (NormWeights){random_floats(round_up(head_size, GROUP), 2), 1e-5f};
    return x;
}

/* Below, a statement draws random numbers only once: the order within one is unspecified. */

static void add_linear(Plan *plan, Operand x, int bits, int output) {
    check(
        plan_add(plan, (Op){LINEAR,
                            1,
                            {x},
                            output,
                            1,
                            output == X,
                            .matrix = matrices(plan->kernels, 1, WIDTHS[output], x.width, bits)}));
}

static void add_attention(Plan *plan, int window) {
    Op op = {ATTENTION, 3, .output = ATTENDED, .scale = 0.2f, .cache = plan->num_caches};
    check(plan_add_cache(plan, KV_HEADS, HEAD, window, is_calibrated ? 1 : 2));
    op.inputs[0] = normed(columns(QKV, 0, HEADS * HEAD), HEAD, ROPE);
    op.inputs[1] = normed(columns(QKV, HEADS * HEAD, KV_HEADS * HEAD), HEAD, ROPE);
    op.inputs[2] =
        normed(columns(QKV, (HEADS + KV_HEADS) * HEAD, KV_HEADS * HEAD), HEAD, NO_BUFFER);
    if (window) op.sinks = random_floats(HEADS, 4);
    if (!window) {
        Op index = {INDEX, 2,          {columns(QKV, 0, 3 * HEAD), columns(QKV, 3 * HEAD, HEAD)},
                    QKV,   .scale = 1, .indexer = {.group = 4, .top = 90}};
        index.indexer.norm = (NormWeights){random_floats(GROUP, 2), 1e-5f};
        index.indexer.frequencies = random_floats(4, 1);
        check(plan_add(plan, index));
        op.is_sparse = true;
    }
    check(plan_add(plan, op));
}

static void add_recurrence(Plan *plan) {
    DeltaRule rule = {KV_HEADS, HEADS, 21, HEAD, .taps = 4};
    int channels = delta_channels(&rule);
    rule.convolution = random_floats(rule.taps * channels, 1);
    rule.decay_biases = random_floats(HEADS, 4);
    rule.decay_rates = random_floats(HEADS, 0.5f);
    for (int head = 0; head < HEADS; head++) ((float *)rule.decay_rates.data)[head] += 0.5f;
    check(plan_add(plan, (Op){DELTA,
                              3,
                              {columns(QKV, 0, channels), columns(QKV, channels, HEADS),
                               columns(QKV, channels + HEADS, HEADS)},
                              ATTENDED,
                              .rule = rule}));
    rule.convolution_bias = random_floats(channels, 1);
    rule.skips = random_floats(HEADS, 1);
    check(plan_add(plan, (Op){DELTA,
                              2,
                              {columns(QKV, 0, channels), columns(QKV, channels, HEADS)},
                              GATE,
                              .rule = rule}));
    check(plan_add(plan, (Op){COPY, 1, {whole(GATE)}, ATTENDED, 0.01f, .accumulate = true}));
}

static void add_elementwise(Plan *plan) {
    Operand x = whole(ATTENDED);
    check(plan_add(plan, (Op){COPY, 1, {normed(x, HEAD, ROPE)}, ATTENDED, .scale = 0.7f}));
    for (Activation activation = 0; activation < ACTIVATIONS; activation++) {
        check(plan_add(plan, (Op){ACTIVATE,
                                  1,
                                  {columns(QKV, activation, x.width)},
                                  GATE,
                                  3,
                                  .activation = activation}));
        check(plan_add(plan, (Op){COPY, 1, {whole(GATE)}, ATTENDED, 0.1f, .accumulate = true}));
    }
    check(plan_add(plan, (Op){MULTIPLY, 2, {x, whole(GATE)}, .output = ATTENDED}));
}

/* Dense, if `experts` is 1. */
static void add_mlp(Plan *plan, int experts, int down_bits, Gating gating) {
    Op op = {GATED_MLP,       1, {normed(whole(X), HIDDEN, NO_BUFFER), whole(X)}, X, 1, true,
             .gating = gating};
    op.matrix = matrices(plan->kernels, experts, 2 * MLP, HIDDEN, experts > 1 ? 6 : 8);
    op.down = matrices(plan->kernels, experts, HIDDEN, MLP, down_bits);
    if (experts > 1) {
        op.kind = EXPERTS, op.num_inputs = 2;
        op.router = (Router){.experts = experts, .top_k = 3, .normalizes = true};
        op.router.weights = random_floats(round_up(experts, ROUTER_PANEL) * HIDDEN, 0.1f);
        op.router.bias = random_floats(round_up(experts, ROUTER_PANEL), 1);
    }
    check(plan_add(plan, op));
}

static void add_encoder_layer(Plan *plan) {
    Op op = {FULL_ATTENTION,      3, .output = ATTENDED, .scale = 0.2f, .radius = 70,
             .max_length = TOKENS};
    op.inputs[0] = normed(columns(QKV, 0, HEADS * HEAD), HEAD, ROPE);
    op.inputs[1] = normed(columns(QKV, HEADS * HEAD, KV_HEADS * HEAD), HEAD, ROPE);
    op.inputs[2] =
        normed(columns(QKV, (HEADS + KV_HEADS) * HEAD, KV_HEADS * HEAD), HEAD, NO_BUFFER);
    op.biases = random_floats((int)(HEADS * bias_stride(TOKENS)), 2);
    check(plan_add(plan, op));
    add_linear(plan, whole(ATTENDED), 8, X);
    op = (Op){PLAIN_MLP, 1, {whole(X)}, X, 1, true, .activation = GELU};
    op.matrix = matrices(plan->kernels, 1, MLP, HIDDEN, 8);
    op.down = matrices(plan->kernels, 1, HIDDEN, MLP, 7);
    check(plan_add(plan, op));
    check(plan_add(
        plan, (Op){LAYER_NORM, 1, {whole(X)}, X, 1e-5f, .array = random_floats(2 * HIDDEN, 1)}));
    op = (Op){FLOAT_LINEAR, 1, {whole(X)}, .output = ATTENDED};
    op.router.weights = random_floats((int)round_up(HEADS * HEAD, ROUTER_PANEL) * HIDDEN, 0.1f);
    check(plan_add(plan, op));
    check(plan_add(plan, (Op){CLAMP, 1, {whole(ATTENDED)}, ATTENDED, .low = -1, .high = 0.5f}));
    add_linear(plan, whole(ATTENDED), 8, X);
}

static Plan *build(const Kernels *k) {
    Plan *plan = plan_create(k, is_calibrated ? 7 : 3);
    for (int i = X; i <= LOGITS; i++) check(plan_add_buffer(plan, WIDTHS[i], i >= WANTED));
    check(plan_add(
        plan, (Op){EMBED, .output = X, .scale = 3, .matrix = matrices(k, 1, VOCAB, HIDDEN, 7)}));
    check(plan_add(plan,
                   (Op){ANGLES, .output = ROPE, .scale = 1, .frequencies = random_floats(18, 1)}));
    const Gating gatings[] = {{1, 0, INFINITY, 0}, {1.6f, 0.07f, INFINITY, 0}, {1.7f, 0, 1.5f, 1}};
    for (int layer = 0; layer < 3; layer++) {
        add_linear(plan, normed(whole(X), HIDDEN, NO_BUFFER), layer == 1 ? 4 : 8, QKV);
        if (layer == 1) {
            add_recurrence(plan);
            add_elementwise(plan);
        } else {
            add_attention(plan, layer ? 150 : 0);
        }
        add_linear(plan, whole(ATTENDED), 7, X);
        add_mlp(plan, layer == 1 ? 19 : 1, layer == 2 ? 5 : layer ? 8 : 4, gatings[layer]);
    }
    /* Of 5 and 7 groups, which AMX takes in more than one stretch. */
    add_linear(plan, columns(QKV, 0, 300), 6, X);
    add_linear(plan, whole(QKV), 8, X);
    add_encoder_layer(plan);
    check(plan_add(plan, (Op){GATHER, 1, {whole(X)}, .output = WANTED}));
    add_linear(plan, normed(whole(WANTED), HIDDEN, NO_BUFFER), 7, LOGITS);
    PackedLowRank change = {plan->ops[2].matrix.tiles, .rank = THIN, .span = THIN};
    change.a = random_pairs(THIN * round_up(HIDDEN, GROUP) / 2);
    change.b = random_pairs(THIN * round_up(WIDTHS[QKV], PANEL) / 2);
    change.firsts = allocate(sizeof(int32_t) * round_up(WIDTHS[QKV], PANEL) / THIN);
    check(plan_set_adapter(plan, 1, &change, 1));
    return plan;
}

static uint32_t checksum(const Kernels *kernels) {
    state = 1;
    Plan *plan = build(kernels);
    Span pools[KINDS], logits = allocate(128 * sizeof(float));
    for (int kind = 0; kind < KINDS; kind++)
        pools[kind] = allocate(BLOCKS * plan->block_bytes[kind]);
    int32_t tokens[TOKENS], positions[TOKENS], blocks[BLOCKS];
    for (int i = 0; i < TOKENS; i++) tokens[i] = i * i % VOCAB, positions[i] = i;
    for (int i = 0; i < BLOCKS; i++) blocks[i] = i * 5 % BLOCKS;

    uint32_t sum = 0;
    const int sizes[] = {1, 2, 3, 200, 13, 253, 1, 4, 5, 6, 7, 12, 16, 17};
    for (int32_t past = 0, step = 0; past < TOKENS; past += sizes[step++]) {
        int32_t count = sizes[step], starts[] = {0, count}, block_starts[] = {0, BLOCKS},
                last = count - 1, slot = step % 2;
        Step batch = {.token_ids = {tokens + past, count},
                      .positions = {positions + past, count},
                      .past_lens = {&past, 1},
                      .token_starts = {starts, 2},
                      .block_ids = {blocks, BLOCKS},
                      .block_starts = {block_starts, 2},
                      .wanted_rows = {&last, 1},
                      .window_block_ids = {blocks, BLOCKS},
                      .state_ids = {blocks + 1, 1},
                      .adapter_slots = {&slot, 1},
                      .pools = {pools[FULL], pools[WINDOW], pools[STATE]},
                      .logits = logits};
        check(plan_run(plan, &batch));
        SamplingInput draw = {logits.data, 0.8, 0.9, 0, 20, past, 0};
        check(sample_tokens(plan, &draw, 1, VOCAB));
        if (draw.token == NO_TOKEN) check("the logits are not finite");
        for (int i = 0; i < VOCAB; i++) sum = sum * 31 + ((uint32_t *)logits.data)[i] + draw.token;
    }
    plan_destroy(plan);
    while (num_allocations) free(allocations[--num_allocations]);
    return sum;
}

int main(void) {
    const Kernels *sets[MAX_KERNEL_SETS];
    for (int i = 0, count = usable_kernels(sets); i < count; i++) {
        printf("%s ", sets[i]->name);
        for (int pass = 0; pass < 2; pass++)
            is_calibrated = pass, printf("%08x", checksum(sets[i]));
        printf("\n");
    }
}
