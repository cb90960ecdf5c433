/* Checks a step, and runs the plan's operations in order. */
#include <math.h>
#include <string.h>

#include "adapting.h"

static bool all_below(Ints values, size_t limit) {
    for (size_t i = 0; i < values.count; i++)
        if (values.data[i] < 0 || (size_t)values.data[i] >= limit) return false;
    return true;
}

/* Whether `starts` cuts `total` items into `parts` runs, none of them empty. */
static bool is_partition(Ints starts, size_t parts, size_t total) {
    if (starts.count != parts + 1 || starts.data[0] != 0) return false;
    for (size_t i = 0; i < parts; i++)
        if (starts.data[i + 1] <= starts.data[i]) return false;
    return (size_t)starts.data[parts] == total;
}

static bool are_blocks(const Plan *plan, const Step *step, BlockKind kind, Ints ids, size_t count) {
    size_t bytes = plan->block_bytes[kind];
    return !bytes || (ids.count == count && all_below(ids, step->pools[kind].bytes / bytes));
}

static bool is_range(Range range, size_t count) {
    return range.first >= 0 && range.first <= range.end && (size_t)range.end <= count;
}

static bool can_be_sliced(const Op *op) {
    switch (op->kind) {
    case LINEAR:
    case GATED_MLP:
    case PLAIN_MLP:
    case FLOAT_LINEAR:
    case FULL_ATTENTION:
    case LAYER_NORM:
    case COPY:
    case ACTIVATE:
    case MULTIPLY:
    case CLAMP:
    case JOIN:
    case GATHER:
    case IMPORT: return true;
    default: return false;
    }
}

static const char *check_slice(const Plan *plan, const Step *step) {
    const Slice *slice = step->slice;
    if (step->past_lens.count != 1 || step->adapter_slots.count || step->num_drafted.count)
        return "a slice is of one sequence, with no adapter and no draft";
    if (!is_range(slice->ops, plan->num_ops) || !is_range(slice->rows, step->token_ids.count) ||
        !is_range(slice->wanted_rows, step->wanted_rows.count))
        return "the slice is out of range";
    for (int i = slice->ops.first; i < slice->ops.end; i++)
        if (!can_be_sliced(&plan->ops[i])) return "an operation cannot be sliced";
    return NULL;
}

/* Each token's last key lies in its own chunk, and is not before that of the token before it. */
static bool are_lookaheads(const Step *step) {
    const int32_t *ahead = step->lookaheads.data, *starts = step->token_starts.data;
    if (step->lookaheads.count != step->token_ids.count) return !step->lookaheads.count;
    for (size_t i = 0; i < step->past_lens.count; i++)
        for (int token = starts[i]; token < starts[i + 1]; token++)
            if (ahead[token] < 0 || ahead[token] >= starts[i + 1] - token ||
                (token > starts[i] && ahead[token] < ahead[token - 1] - 1))
                return false;
    return true;
}

static const char *check_step(const Plan *plan, const Step *step) {
    const Op *last = plan->num_ops ? &plan->ops[plan->num_ops - 1] : NULL;
    if (!last || last->kind == EXPORT || !plan->buffers[last->output].wanted_only)
        return "the plan does not end in the wanted rows";
    size_t tokens = step->token_ids.count, sequences = step->past_lens.count;
    if (tokens < 1 || tokens > plan->max_tokens) return "the number of tokens is out of range";
    if (!all_below(step->token_ids, plan->vocab_size)) return "a token id is out of range";
    if (step->positions.count != tokens) return "there must be a position for each token";
    if (!all_below(step->positions, MAX_POSITION) || !all_below(step->past_lens, MAX_POSITION))
        return "a position or a past length is out of range";
    if (!is_partition(step->token_starts, sequences, tokens))
        return "token_starts does not divide the tokens among the sequences";
    if (!is_partition(step->block_starts, sequences, step->block_ids.count))
        return "block_starts does not divide the blocks among the sequences";
    if (!are_blocks(plan, step, FULL, step->block_ids, step->block_ids.count))
        return "a block id is out of range";
    if (!are_blocks(plan, step, WINDOW, step->window_block_ids, step->block_ids.count))
        return "a window block id is missing or out of range";
    if (!are_blocks(plan, step, STATE, step->state_ids, sequences))
        return "a state id is missing or out of range";
    if (step->num_drafted.count && step->num_drafted.count != sequences)
        return "num_drafted must have a number for each sequence";
    if ((step->adapter_slots.count && step->adapter_slots.count != sequences) ||
        !all_below(step->adapter_slots, MAX_SLOTS + 1))
        return "an adapter's slot is missing or out of range";
    for (size_t i = 0; i < sequences; i++) {
        int count = step->token_starts.data[i + 1] - step->token_starts.data[i];
        int length = step->past_lens.data[i] + count;
        if (step->num_drafted.count && !all_below((Ints){step->num_drafted.data + i, 1}, count))
            return "a sequence must have a token before its draft";
        if (count > plan->max_length) return "a sequence is too long";
        if ((plan->block_bytes[FULL] || plan->block_bytes[WINDOW]) &&
            ceil_div(length, BLOCK) > step->block_starts.data[i + 1] - step->block_starts.data[i])
            return "a sequence has too few blocks";
    }
    if (!are_lookaheads(step)) return "a lookahead is missing or out of range";
    size_t firsts = tokens < (size_t)plan->gathered_rows ? 0 : tokens - (plan->gathered_rows - 1);
    if (step->wanted_rows.count > tokens || !all_below(step->wanted_rows, firsts))
        return "a wanted row is out of range";
    size_t row_bytes = sizeof(float) * buffer_stride(&plan->buffers[last->output]);
    if (step->logits.bytes < step->wanted_rows.count * row_bytes) return "the logits do not fit";
    return step->slice ? check_slice(plan, step) : NULL;
}

Rows buffer_rows(const Plan *plan, const Step *step, int index) {
    const Buffer *buffer = &plan->buffers[index];
    bool is_logits = index == plan->ops[plan->num_ops - 1].output;
    return (Rows){
        .data = is_logits ? step->logits.data : buffer->memory.data,
        .stride = buffer_stride(buffer),
        .count = (int)(buffer->wanted_only ? step->wanted_rows : step->token_ids).count,
        .width = buffer->width,
    };
}

/* The rows of the output that an operation is to write. Attention finds its own in a slice. */
static Range rows_due(const Plan *plan, const Step *step, const Op *op) {
    if (!step->slice || op->kind == FULL_ATTENTION)
        return (Range){0, buffer_rows(plan, step, op->output).count};
    return plan->buffers[op->output].wanted_only ? step->slice->wanted_rows : step->slice->rows;
}

static Rows some_of(Rows rows, Range range) {
    return (Rows){row_at(&rows, range.first), rows.stride, range.end - range.first, rows.width};
}

Heads heads_of(const Run *run, int input) {
    const Operand *operand = &run->op->inputs[input];
    Rows angles = {0};
    if (operand->angles != NO_BUFFER)
        angles = some_of(buffer_rows(run->plan, run->step, operand->angles), run->due);
    return (Heads){
        {operand->head_size, operand->norm.weight.data, operand->norm.eps, angles.width / 2},
        angles};
}

static void embed_token(void *context, int row, int thread) {
    (void)thread;
    const Run *run = context;
    const PackedMatrix *packed = &run->op->matrix;
    Matrix table = {.tiles = packed->tiles.data,
                    .balance = packed->balance.data,
                    .groups = ceil_div(run->output.width, GROUP),
                    .bits = packed->bits};
    run->plan->kernels->unpack_row(&table, run->step->token_ids.data[row], run->op->scale,
                                   row_at(&run->output, row));
}

void compute_angles(int position, const float *frequencies, int half, float gain, float *out) {
    for (int i = 0; i < half; i++) {
        /* The angle is rounded to a float, as it was in training. The rest is in doubles, so that
         * maths libraries that differ in their last bit give the same floats. */
        float angle = (float)position * frequencies[i];
        out[i] = (float)(cos(angle) * gain);
        out[half + i] = (float)(sin(angle) * gain);
    }
}

static void write_angles(void *context, int row, int thread) {
    (void)thread;
    const Run *run = context;
    compute_angles(run->step->positions.data[row], run->op->frequencies.data, run->output.width / 2,
                   run->op->scale, row_at(&run->output, row));
}

static void write_gains(const Run *run) {
    for (int row = 0; row < run->output.count; row++) {
        int periods = run->step->positions.data[row] / run->op->period;
        *row_at(&run->output, row) = (float)(1 + run->op->scale * log(1.0 + periods));
    }
}

static void gather_rows(const Run *run) {
    const int32_t *wanted = run->step->wanted_rows.data + run->due.first;
    int width = run->inputs[0].width;
    for (int row = 0; row < run->output.count; row++)
        for (int part = 0; part < run->output.width / width; part++)
            memcpy(row_at(&run->output, row) + part * width,
                   row_at(&run->inputs[0], wanted[row] + part), sizeof(float) * width);
}

static void copy_rows(Rows to, Rows from) {
    for (int row = 0; row < to.count; row++)
        memcpy(row_at(&to, row), row_at(&from, row), sizeof(float) * to.width);
}

static Rows array_like(const Run *run, Rows rows) {
    return some_of((Rows){run->op->array.data, rows.width, 0, rows.width}, run->due);
}

static Run start_run(Plan *plan, const Step *step, Op *op) {
    Run run = {plan, step, op, .due = rows_due(plan, step, op)};
    run.output = some_of(buffer_rows(plan, step, op->output), run.due);
    for (int i = 0; i < op->num_inputs; i++) {
        run.inputs[i] = buffer_rows(plan, step, op->inputs[i].buffer);
        if (op->kind != GATHER) run.inputs[i] = some_of(run.inputs[i], run.due);
        run.inputs[i].data += op->inputs[i].start;
        run.inputs[i].width = op->inputs[i].width;
    }
    return run;
}

static bool run_op(Plan *plan, const Step *step, Op *op) {
    Run run = start_run(plan, step, op);
    if (!run.output.count) return true;
    switch (op->kind) {
    case EMBED: pool_run(plan->pool, embed_token, &run, run.output.count); break;
    case ANGLES: pool_run(plan->pool, write_angles, &run, run.output.count); break;
    case LINEAR:
    case PLAIN_MLP:
    case GATED_MLP: return run_product(&run);
    case FLOAT_LINEAR: run_float_product(&run); break;
    case HEAD_LINEAR: return run_head_products(&run);
    case EXPERTS: return run_experts(&run);
    case ATTENTION: return run_attention(&run);
    case FULL_ATTENTION: return run_full_attention(&run);
    case INDEX: return run_indexer(&run);
    case DELTA: return run_delta(&run);
    case COPY:
    case ACTIVATE:
    case JOIN:
    case MATCH:
    case LAYER_NORM:
    case CLAMP:
    case MULTIPLY: run_elementwise(&run); break;
    case POSITION_GAIN: write_gains(&run); break;
    case GATHER: gather_rows(&run); break;
    case IMPORT: copy_rows(run.output, array_like(&run, run.output)); break;
    case EXPORT: copy_rows(array_like(&run, run.inputs[0]), run.inputs[0]); break;
    }
    return true;
}

const char *plan_run(Plan *plan, const Step *step) {
    const char *problem = check_step(plan, step);
    if (problem) return problem;
    plan->journal_rows = plan->chosen_stride = 0;
    for (int i = 0; i < plan->num_buffers; i++) {
        Rows rows = buffer_rows(plan, step, i);
        if (i != plan->ops[plan->num_ops - 1].output &&
            !scratch_reserve(&plan->buffers[i].memory, sizeof(float) * rows.count * rows.stride))
            return OUT_OF_MEMORY;
    }
    if (!list_adapted_rows(plan, step)) return OUT_OF_MEMORY;
    pool_forget_jobs(plan->pool);
    Range ops = step->slice ? step->slice->ops : (Range){0, plan->num_ops};
    for (int i = ops.first; i < ops.end && !problem; i++)
        if (!run_op(plan, step, &plan->ops[i])) problem = OUT_OF_MEMORY;
    plan->journal_rows = problem ? 0 : count_drafted(step);
    pool_rest(plan->pool);
    return problem;
}

const char *plan_accept(Plan *plan, const Step *given) {
    size_t tokens = given->token_ids.count, sequences = given->state_ids.count;
    if (!tokens || tokens > plan->journal_rows || !all_below(given->token_ids, plan->journal_rows))
        return "the last step did not draft those tokens";
    if (!is_partition(given->token_starts, sequences, tokens))
        return "token_starts does not divide the tokens among the sequences";
    if (!are_blocks(plan, given, STATE, given->state_ids, sequences))
        return "a state id is out of range";
    Step step = {.token_ids = given->token_ids,
                 .token_starts = given->token_starts,
                 .state_ids = given->state_ids,
                 .pools[STATE] = given->pools[STATE]};
    /* The buffers have room, since the last step had more rows. */
    bool has_memory = true;
    for (Op *op = plan->ops; op < plan->ops + plan->num_ops && has_memory; op++)
        if (op->kind == DELTA) {
            Run run = start_run(plan, &step, op);
            read_journal(&run);
            has_memory = run_delta(&run);
        }
    plan->journal_rows = 0;
    pool_rest(plan->pool);
    return has_memory ? NULL : OUT_OF_MEMORY;
}
