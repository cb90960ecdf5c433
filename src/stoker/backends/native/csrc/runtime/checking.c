/* Every size and index of an operation is checked here, once, as it joins the plan. */
#include "plan.h"

/* What an operation can do to an input as it reads it. */
typedef enum { NOTHING, ROW_NORM, HEAD_NORM, NORM_AND_ROPE } Preparation;

static bool holds_floats(Span span, size_t count) {
    return span.data && span.bytes == sizeof(float) * count;
}

static bool is_absent_or_holds(Span span, size_t count) {
    return !span.data || holds_floats(span, count);
}

static bool is_within(int value, int low, int high) { return value >= low && value <= high; }

static bool is_buffer(const Plan *plan, int index) {
    return is_within(index, 0, plan->num_buffers - 1);
}

static bool are_matrices(const PackedMatrix *matrix, int inputs, size_t count, size_t num_inputs) {
    size_t bytes = packed_bytes(matrix->outputs, inputs, matrix->bits);
    return bytes && matrix->tiles.data && matrix->tiles.bytes == count * bytes &&
           is_absent_or_holds(matrix->bias, count * round_up(matrix->outputs, PANEL)) &&
           is_absent_or_holds(matrix->balance, num_inputs * round_up(inputs, GROUP)) &&
           is_absent_or_holds(matrix->squares, num_inputs * round_up(inputs, GROUP));
}

static bool has_its_inputs(const Op *op) {
    switch (op->kind) {
    case EMBED:
    case IMPORT:
    case POSITION_GAIN:
    case ANGLES: return op->num_inputs == 0;
    case EXPERTS:
    case INDEX:
    case MATCH:
    case MULTIPLY: return op->num_inputs == 2;
    case ATTENTION: return op->num_inputs == 1 || op->num_inputs == 3;
    case DELTA: return is_within(op->num_inputs, 1, 3);
    case FULL_ATTENTION: return op->num_inputs == 3;
    case JOIN: return is_within(op->num_inputs, 2, 3);
    default: return op->num_inputs == 1;
    }
}

static Preparation preparation(const Op *op, int input) {
    switch (op->kind) {
    case LINEAR:
    case GATED_MLP:
    case PLAIN_MLP:
    case EXPERTS: return input == 0 ? ROW_NORM : NOTHING;
    case FULL_ATTENTION:
    case ATTENTION: return input < 2 ? NORM_AND_ROPE : HEAD_NORM;
    case COPY: return op->accumulate ? HEAD_NORM : NORM_AND_ROPE;
    default: return NOTHING;
    }
}

static const char *check_input(const Plan *plan, const Op *op, int input) {
    const Operand *x = &op->inputs[input];
    if (!is_buffer(plan, x->buffer)) return "there is no such buffer";
    const Buffer *buffer = &plan->buffers[x->buffer];
    if (!is_within(x->width, 1, buffer->width) || !is_within(x->start, 0, buffer->width - x->width))
        return "an input's columns are outside its buffer";
    if (buffer->wanted_only != (op->kind != GATHER && plan->buffers[op->output].wanted_only))
        return "an input and the output differ in their rows";
    if (x->head_size < 1 || x->width % x->head_size) return "an input is not whole heads";
    if (!is_absent_or_holds(x->norm.weight, round_up(x->head_size, GROUP)))
        return "a norm's size is wrong";

    Preparation needed = x->angles != NO_BUFFER     ? NORM_AND_ROPE
                         : !x->norm.weight.data     ? NOTHING
                         : x->head_size == x->width ? ROW_NORM
                                                    : HEAD_NORM;
    if (needed > preparation(op, input)) return "the operation cannot apply that norm or rope";
    if (x->angles == NO_BUFFER) return NULL;
    if (!is_buffer(plan, x->angles)) return "there is no such buffer";
    const Buffer *angles = &plan->buffers[x->angles];
    if (x->angles == op->output || angles->wanted_only != buffer->wanted_only ||
        angles->width > x->head_size)
        return "the angles do not fit the heads";
    return NULL;
}

static const char *check_product(const Op *op, const Buffer *out, int count) {
    if (!are_matrices(&op->matrix, op->inputs[0].width, count, 1))
        return "the matrix does not fit its input";
    if (op->kind != LINEAR && (op->matrix.outputs % (op->kind == PLAIN_MLP ? GROUP : 2 * GROUP) ||
                               !are_matrices(&op->down, hidden_size(op), count, count)))
        return "the two matrices do not fit each other";
    int outputs = op->kind == LINEAR ? op->matrix.outputs : op->down.outputs;
    return outputs == out->width ? NULL : "the matrix does not fit its output";
}

static const char *check_float_product(const Op *op, const Buffer *out) {
    size_t padded = round_up(out->width, ROUTER_PANEL);
    return holds_floats(op->router.weights, padded * op->inputs[0].width) &&
                   is_absent_or_holds(op->router.bias, padded)
               ? NULL
               : "the matrix does not fit its input and its output";
}

static const char *check_experts(const Op *op, const Buffer *out) {
    const Router *router = &op->router;
    if (!is_within(router->experts, 1, MAX_EXPERTS) ||
        !is_within(router->top_k, 1, router->experts))
        return "the numbers of experts are out of range";
    size_t padded = round_up(router->experts, ROUTER_PANEL);
    if (!holds_floats(router->weights, padded * op->inputs[1].width) ||
        !is_absent_or_holds(router->bias, padded) ||
        !is_absent_or_holds(router->scales, router->experts))
        return "the router does not fit its input and its experts";
    if (router->choice_bias.data &&
        (!holds_floats(router->choice_bias, router->experts) ||
         !is_within(router->groups, 1, max_int(router->experts / 2, 1)) ||
         router->experts % router->groups || !is_within(router->top_groups, 1, router->groups)))
        return "the groups do not fit the experts";
    return check_product(op, out, router->experts);
}

static const char *check_head_product(const Op *op, const Buffer *out) {
    int size = op->inputs[0].head_size, heads = op->inputs[0].width / size;
    if (heads > MAX_HEADS || !are_matrices(&op->matrix, size, heads, heads))
        return "the matrices do not fit the heads";
    return (int64_t)heads * op->matrix.outputs == out->width
               ? NULL
               : "the matrices do not fit their output";
}

static const char *check_join(const Op *op, const Buffer *out) {
    int width = 0;
    for (const Operand *x = op->inputs; x < op->inputs + op->num_inputs; width += x++->width)
        if (x->width / x->head_size != op->inputs->width / op->inputs->head_size)
            return "the parts differ in their numbers of heads";
    return width == out->width ? NULL : "the parts do not fill their output";
}

static const char *check_attention(const Plan *plan, const Op *op, const Buffer *out) {
    if (!is_within(op->cache, 0, plan->num_caches - 1)) return "there is no such cache";
    if (out->wanted_only) return "attention needs every row";
    const Cache *cache = &plan->caches[op->cache];
    for (int i = 0; i < op->num_inputs; i++)
        if (op->inputs[i].head_size != cache->head_size ||
            op->inputs[i].width != (i ? cache->kv_heads * cache->head_size : out->width))
            return "the heads do not fit the buffers";
    int heads = out->width / cache->head_size;
    if (heads > MAX_HEADS || heads % cache->kv_heads)
        return "the numbers of heads are out of range";
    return is_absent_or_holds(op->sinks, heads) ? NULL : "there must be a sink for each head";
}

static const char *check_full_attention(const Op *op, const Buffer *out) {
    const Operand *q = op->inputs, *k = q + 1, *v = q + 2;
    if (out->wanted_only) return "attention needs every row";
    if (q->head_size > MAX_HEAD || q->width / q->head_size > MAX_HEADS)
        return "the heads are out of range";
    if (k->head_size != q->head_size || v->head_size != q->head_size || v->width != k->width ||
        q->width % k->width || out->width != q->width)
        return "the heads do not fit the buffers";
    if (!is_within(op->max_length, 1, MAX_STEP_TOKENS) ||
        !is_within(op->radius, 0, MAX_STEP_TOKENS))
        return "a length is out of range";
    return is_absent_or_holds(op->biases, q->width / q->head_size * bias_stride(op->max_length))
               ? NULL
               : "the biases do not fit the heads";
}

static const char *check_indexer(const Op *op, const Buffer *out) {
    const Indexer *indexer = &op->indexer;
    int size = op->inputs[1].width;
    if (out->wanted_only) return "an indexer needs every row";
    if (size > MAX_HEAD || op->inputs[0].width % size || op->inputs[0].width / size > MAX_HEADS)
        return "the indexer's heads are out of range";
    if (indexer->group < 1 || BLOCK % indexer->group || indexer->top < 1)
        return "the indexer's groups are out of range";
    return holds_floats(indexer->norm.weight, round_up(size, GROUP)) &&
                   indexer->frequencies.bytes <= sizeof(float) * (size / 2)
               ? NULL
               : "the indexer's weights do not fit its heads";
}

static const char *check_delta(const Op *op, const Buffer *out) {
    const DeltaRule *rule = &op->rule;
    if (out->wanted_only) return "a recurrence needs every row";
    bool has_keys = op->num_inputs > 1;
    if (!is_within(rule->key_size, has_keys, has_keys * MAX_HEAD) ||
        !is_within(rule->value_size, 1, MAX_HEAD))
        return "the head size is out of range";
    if (!is_within(rule->value_heads, 1, MAX_HEADS) ||
        (has_keys ? rule->key_heads < 1 || rule->value_heads % rule->key_heads
                  : rule->key_heads != 0))
        return "the numbers of heads are out of range";
    if (!is_within(rule->taps, 1, MAX_TAPS)) return "the convolution's length is out of range";
    for (int i = 0; i < op->num_inputs; i++)
        if (op->inputs[i].width != (i ? rule->value_heads : delta_channels(rule)) ||
            out->width != rule->value_heads * rule->value_size)
            return "the heads do not fit the buffers";
    return holds_floats(rule->convolution, (size_t)rule->taps * delta_channels(rule)) &&
                   is_absent_or_holds(rule->convolution_bias, delta_channels(rule)) &&
                   is_absent_or_holds(rule->skips, rule->value_heads) &&
                   (!has_keys || (holds_floats(rule->decay_rates, rule->value_heads) &&
                                  holds_floats(rule->decay_biases, rule->value_heads)))
               ? NULL
               : "the recurrence's weights do not fit its heads";
}

static const char *check_elementwise(const Op *op, const Buffer *out) {
    if (op->kind == LAYER_NORM && !holds_floats(op->array, (size_t)2 * out->width))
        return "a norm's size is wrong";
    if (op->kind == GATHER && !out->wanted_only) return "a gather gives only the wanted rows";
    if (op->kind == GATHER && out->width % op->inputs[0].width == 0) return NULL;
    if (op->kind == MULTIPLY && op->inputs[1].width != 1 && op->inputs[1].width != out->width)
        return "the factors differ in their widths";
    return op->inputs[0].width == out->width ? NULL : "the input and output differ in their widths";
}

const char *check_op(const Plan *plan, const Op *op) {
    if (!is_buffer(plan, op->output)) return "there is no such buffer";
    if (!has_its_inputs(op)) return "the number of inputs is wrong";
    for (int input = 0; input < op->num_inputs; input++) {
        const char *problem = check_input(plan, op, input);
        if (problem) return problem;
    }
    if ((unsigned)op->activation >= ACTIVATIONS) return "there is no such activation";
    const Buffer *out = &plan->buffers[op->output];
    switch (op->kind) {
    case EMBED:
        return !out->wanted_only && are_matrices(&op->matrix, out->width, 1, 1)
                   ? NULL
                   : "the table does not fit its output";
    case ANGLES:
        return !out->wanted_only && out->width % 2 == 0 &&
                       holds_floats(op->frequencies, out->width / 2)
                   ? NULL
                   : "the frequencies do not fit their output";
    case LINEAR:
    case PLAIN_MLP:
    case GATED_MLP: return check_product(op, out, 1);
    case FLOAT_LINEAR: return check_float_product(op, out);
    case EXPERTS: return check_experts(op, out);
    case ATTENTION: return check_attention(plan, op, out);
    case DELTA: return check_delta(op, out);
    case HEAD_LINEAR: return check_head_product(op, out);
    case FULL_ATTENTION: return check_full_attention(op, out);
    case INDEX: return check_indexer(op, out);
    case MATCH:
        return op->inputs[0].width == op->inputs[1].width && op->inputs[0].width % out->width == 0
                   ? NULL
                   : "the heads do not fit the buffers";
    case JOIN: return check_join(op, out);
    case POSITION_GAIN:
        return !out->wanted_only && out->width == 1 && op->period > 0
                   ? NULL
                   : "a gain needs a period, and one column of every row";
    case IMPORT:
    case EXPORT: return op->array.data ? NULL : "there is no array";
    case COPY:
    case ACTIVATE:
    case MULTIPLY:
    case CLAMP:
    case LAYER_NORM:
    case GATHER: return check_elementwise(op, out);
    }
    return "there is no such operation";
}
