/* Building a plan. Every size and index of an operation is checked here, once. */
#include <stdlib.h>
#include <string.h>

#include "plan.h"

const char OUT_OF_MEMORY[] = "out of memory";

bool scratch_reserve(Scratch *scratch, size_t bytes) {
    if (scratch->data && bytes <= scratch->bytes) return true;
    free(scratch->data);
    scratch->bytes = bytes / 128 * 128 + 128;
    scratch->data = aligned_alloc(128, scratch->bytes);
    if (scratch->data) memset(scratch->data, 0, scratch->bytes);
    return scratch->data != NULL;
}

Plan *plan_create(const Kernels *kernels, int threads) {
    Plan *plan = calloc(1, sizeof(Plan));
    if (!plan) return NULL;
    *plan = (Plan){.kernels = kernels, .pool = pool_create(threads), .vocab_size = MAX_WIDTH};
    if (plan->pool) return plan;
    free(plan);
    return NULL;
}

void plan_destroy(Plan *plan) {
    if (!plan) return;
    pool_destroy(plan->pool);
    for (int i = 0; i < plan->num_buffers; i++) free(plan->buffers[i].memory.data);
    free(plan->codes[0].data);
    free(plan->codes[1].data);
    free(plan->thread_memory.data);
    free(plan->attention_tasks.data);
    free(plan->split_partials.data);
    free(plan->ops);
    free(plan);
}

const char *plan_add_buffer(Plan *plan, int width, bool wanted_only) {
    if (width < 1 || width > MAX_WIDTH) return "a buffer's width is out of range";
    if (plan->num_buffers == MAX_BUFFERS) return "there are too many buffers";
    plan->buffers[plan->num_buffers++] = (Buffer){.width = width, .wanted_only = wanted_only};
    return NULL;
}

size_t packed_bytes(int outputs, int inputs, int bits) {
    if (outputs < 1 || outputs > MAX_WIDTH || inputs < 1 || inputs > MAX_WIDTH) return 0;
    if (bits != 4 && bits != 7 && bits != 8) return 0;
    return (size_t)ceil_div(outputs, PANEL) * ceil_div(inputs, GROUP) * tile_bytes(bits);
}

static bool holds_floats(Span span, int count) {
    return !span.data || span.bytes == sizeof(float) * count;
}

static bool is_matrix(const PackedMatrix *matrix, int inputs) {
    size_t bytes = packed_bytes(matrix->outputs, inputs, matrix->bits);
    return bytes && matrix->tiles.data && matrix->tiles.bytes == bytes &&
           holds_floats(matrix->bias, round_up(matrix->outputs, PANEL));
}

static const char *check_product(const Op *op, const Buffer *in, const Buffer *out) {
    if (in->wanted_only != out->wanted_only) return "the input and output differ in their rows";
    if (!holds_floats(op->norm.weight, round_up(in->width, GROUP)))
        return "the norm's size is wrong";
    if (!is_matrix(&op->matrix, in->width)) return "the matrix does not fit its input";
    if (op->kind == GATED_MLP &&
        (op->matrix.outputs % (2 * GROUP) || !is_matrix(&op->down, op->matrix.outputs / 2)))
        return "the two matrices do not fit each other";
    int outputs = op->kind == GATED_MLP ? op->down.outputs : op->matrix.outputs;
    return outputs == out->width ? NULL : "the matrix does not fit its output";
}

static const char *check_attention(const Plan *plan, const AttentionSettings *a, const Buffer *in,
                                   const Buffer *out) {
    if (a->head_size < 1 || a->head_size > MAX_HEAD) return "the head size is out of range";
    if (a->kv_heads < 1 || a->heads < 1 || a->heads > MAX_HEADS || a->heads % a->kv_heads)
        return "the numbers of heads are out of range";
    if (a->window < 0) return "the window is negative";
    if (in->wanted_only || out->wanted_only) return "attention needs every row";
    if (in->width != (a->heads + 2 * a->kv_heads) * a->head_size ||
        out->width != a->heads * a->head_size)
        return "the heads do not fit the buffers";
    int padded = padded_head(a->head_size);
    if (!holds_floats(a->query_norm.weight, padded) || !holds_floats(a->key_norm.weight, padded))
        return "a head norm's size is wrong";
    if (a->angles == NO_BUFFER) return NULL;
    if (a->angles < 0 || a->angles >= plan->num_buffers) return "there is no such buffer";
    const Buffer *angles = &plan->buffers[a->angles];
    if (angles == out || angles->wanted_only || angles->width > a->head_size)
        return "the angles do not fit the heads";
    return NULL;
}

static const char *check_op(const Plan *plan, const Op *op) {
    bool has_input = op->kind != EMBED && op->kind != ANGLES;
    if (op->output < 0 || op->output >= plan->num_buffers ||
        (has_input && (op->input < 0 || op->input >= plan->num_buffers)))
        return "there is no such buffer";
    const Buffer *out = &plan->buffers[op->output],
                 *in = has_input ? &plan->buffers[op->input] : NULL;
    switch (op->kind) {
    case EMBED:
        return !out->wanted_only && is_matrix(&op->matrix, out->width)
                   ? NULL
                   : "the table does not fit its output";
    case ANGLES:
        return !out->wanted_only && op->frequencies.data && out->width % 2 == 0 &&
                       holds_floats(op->frequencies, out->width / 2)
                   ? NULL
                   : "the frequencies do not fit their output";
    case LINEAR:
    case GATED_MLP: return check_product(op, in, out);
    case ATTENTION: return check_attention(plan, &op->attention, in, out);
    case GATHER:
        return !in->wanted_only && out->wanted_only && in->width == out->width
                   ? NULL
                   : "the buffers do not fit a gather";
    }
    return "there is no such operation";
}

const char *plan_add(Plan *plan, Op op) {
    const char *problem = check_op(plan, &op);
    if (problem) return problem;
    Op *ops = realloc(plan->ops, (plan->num_ops + 1) * sizeof(Op));
    if (!ops) return OUT_OF_MEMORY;
    if (op.kind == EMBED) plan->vocab_size = min_int(plan->vocab_size, op.matrix.outputs);
    if (op.kind == ATTENTION) {
        op.attention.cache_offset = plan->block_bytes;
        plan->block_bytes +=
            op.attention.kv_heads * page_bytes(padded_head(op.attention.head_size));
    }
    plan->ops = ops;
    plan->ops[plan->num_ops++] = op;
    return NULL;
}
