/* The methods that add to a Plan. _kernels.pyi describes the tuples that they take. */
#include "plan_type.h"

#include <string.h>

static bool to_floats(PlanObject *self, PyObject *array, int access, Span *span) {
    return hold_array(&self->weights, array, FLOATS, access, span);
}

static bool to_matrix(PlanObject *self, PyObject *tuple, PackedMatrix *matrix) {
    PyObject *tiles, *bias, *balance = Py_None, *squares = Py_None;
    return is_tuple(tuple) &&
           PyArg_ParseTuple(tuple, "OOii|OO", &tiles, &bias, &matrix->outputs, &matrix->bits,
                            &balance, &squares) &&
           hold_array(&self->weights, tiles, BYTES, READ, &matrix->tiles) &&
           to_floats(self, bias, OPTIONAL, &matrix->bias) &&
           to_floats(self, balance, OPTIONAL, &matrix->balance) &&
           to_floats(self, squares, OPTIONAL | WRITE, &matrix->squares);
}

static bool to_norm(PlanObject *self, PyObject *tuple, NormWeights *norm) {
    PyObject *weight;
    return tuple == Py_None ||
           (is_tuple(tuple) && PyArg_ParseTuple(tuple, "Of", &weight, &norm->eps) &&
            to_floats(self, weight, READ, &norm->weight));
}

static bool to_next_input(PlanObject *self, PyObject *tuple, Op *op) {
    Operand *x = &op->inputs[op->num_inputs++];
    PyObject *norm;
    return is_tuple(tuple) &&
           PyArg_ParseTuple(tuple, "iiiiOi", &x->buffer, &x->start, &x->width, &x->head_size, &norm,
                            &x->angles) &&
           to_norm(self, norm, &x->norm);
}

/* The last of them may be None, or both. */
static bool to_later_inputs(PlanObject *self, PyObject *y, PyObject *z, Op *op) {
    if (y == Py_None && z == Py_None) return true;
    return to_next_input(self, y, op) && (z == Py_None || to_next_input(self, z, op));
}

static bool to_target(PyObject *tuple, Op *op) {
    int accumulate;
    if (!is_tuple(tuple) || !PyArg_ParseTuple(tuple, "ifp", &op->output, &op->scale, &accumulate))
        return false;
    op->accumulate = accumulate;
    return true;
}

static bool to_mlp(PlanObject *self, PyObject *tuple, Op *op) {
    PyObject *matrix, *down;
    Gating *g = &op->gating;
    return is_tuple(tuple) &&
           PyArg_ParseTuple(tuple, "OO(ffff)", &matrix, &down, &g->linear, &g->cubic, &g->limit,
                            &g->up_offset) &&
           to_matrix(self, matrix, &op->matrix) && to_matrix(self, down, &op->down);
}

static bool to_router(PlanObject *self, PyObject *tuple, Router *router) {
    PyObject *weights, *bias, *scales, *choice_bias = Py_None;
    int normalizes;
    if (!is_tuple(tuple) ||
        !PyArg_ParseTuple(tuple, "OOOiip|Ofii", &weights, &bias, &scales, &router->experts,
                          &router->top_k, &normalizes, &choice_bias, &router->eps, &router->groups,
                          &router->top_groups))
        return false;
    router->normalizes = normalizes;
    return to_floats(self, weights, READ, &router->weights) &&
           to_floats(self, bias, OPTIONAL, &router->bias) &&
           to_floats(self, choice_bias, OPTIONAL, &router->choice_bias) &&
           to_floats(self, scales, OPTIONAL, &router->scales);
}

static bool to_rule(PlanObject *self, PyObject *tuple, DeltaRule *rule) {
    PyObject *convolution, *rates, *biases, *convolution_bias = Py_None, *skips = Py_None;
    return is_tuple(tuple) &&
           PyArg_ParseTuple(tuple, "(iiiii)OOO|OO", &rule->key_heads, &rule->value_heads,
                            &rule->key_size, &rule->value_size, &rule->taps, &convolution, &rates,
                            &biases, &convolution_bias, &skips) &&
           to_floats(self, convolution_bias, OPTIONAL, &rule->convolution_bias) &&
           to_floats(self, skips, OPTIONAL, &rule->skips) &&
           to_floats(self, convolution, READ, &rule->convolution) &&
           to_floats(self, rates, OPTIONAL, &rule->decay_rates) &&
           to_floats(self, biases, OPTIONAL, &rule->decay_biases);
}

/* ACTIVATIONS if there is no such name. */
static Activation find_activation(const char *name) {
    static const char *const names[ACTIVATIONS] = {"gelu", "gelu_tanh", "relu",
                                                   "silu", "sigmoid",   "soft_cap"};
    Activation found = 0;
    while (found < ACTIVATIONS && strcmp(names[found], name)) found++;
    return found;
}

static PyObject *add(PlanObject *self, bool is_parsed, const Op *op) {
    return is_parsed && is_free(self) ? none_or_raise(plan_add(self->plan, *op)) : NULL;
}

PyObject *add_buffer(PlanObject *self, PyObject *args) {
    int width, wanted_only;
    if (!PyArg_ParseTuple(args, "ip", &width, &wanted_only) || !is_free(self)) return NULL;
    const char *problem = plan_add_buffer(self->plan, width, wanted_only);
    return problem ? none_or_raise(problem) : PyLong_FromLong(self->plan->num_buffers - 1);
}

PyObject *add_cache(PlanObject *self, PyObject *args) {
    int kv_heads, head_size, window, element_bytes = 2;
    if (!PyArg_ParseTuple(args, "iii|i", &kv_heads, &head_size, &window, &element_bytes) ||
        !is_free(self))
        return NULL;
    const char *problem = plan_add_cache(self->plan, kv_heads, head_size, window, element_bytes);
    return problem ? none_or_raise(problem) : PyLong_FromLong(self->plan->num_caches - 1);
}

PyObject *add_embed(PlanObject *self, PyObject *args) {
    Op op = {.kind = EMBED};
    PyObject *table;
    return add(self,
               PyArg_ParseTuple(args, "Ofi", &table, &op.scale, &op.output) &&
                   to_matrix(self, table, &op.matrix),
               &op);
}

PyObject *add_angles(PlanObject *self, PyObject *args) {
    Op op = {.kind = ANGLES};
    PyObject *frequencies;
    return add(self,
               PyArg_ParseTuple(args, "Ofi", &frequencies, &op.scale, &op.output) &&
                   to_floats(self, frequencies, READ, &op.frequencies),
               &op);
}

PyObject *add_linear(PlanObject *self, PyObject *args) {
    Op op = {.kind = LINEAR};
    PyObject *x, *matrix, *target;
    return add(self,
               PyArg_ParseTuple(args, "OOO", &x, &matrix, &target) && to_next_input(self, x, &op) &&
                   to_matrix(self, matrix, &op.matrix) && to_target(target, &op),
               &op);
}

PyObject *add_mlp(PlanObject *self, PyObject *args) {
    Op op = {.kind = GATED_MLP};
    PyObject *x, *mlp, *target;
    return add(self,
               PyArg_ParseTuple(args, "OOO", &x, &mlp, &target) && to_next_input(self, x, &op) &&
                   to_mlp(self, mlp, &op) && to_target(target, &op),
               &op);
}

PyObject *add_plain_mlp(PlanObject *self, PyObject *args) {
    Op op = {.kind = PLAIN_MLP};
    PyObject *x, *up, *down, *target;
    const char *name;
    if (!PyArg_ParseTuple(args, "OOsOO", &x, &up, &name, &down, &target)) return NULL;
    op.activation = find_activation(name);
    return add(self,
               to_next_input(self, x, &op) && to_matrix(self, up, &op.matrix) &&
                   to_matrix(self, down, &op.down) && to_target(target, &op),
               &op);
}

PyObject *add_layer_norm(PlanObject *self, PyObject *args) {
    Op op = {.kind = LAYER_NORM};
    PyObject *x, *weights;
    return add(self,
               PyArg_ParseTuple(args, "OOfi", &x, &weights, &op.scale, &op.output) &&
                   to_next_input(self, x, &op) && to_floats(self, weights, READ, &op.array),
               &op);
}

PyObject *add_full_attention(PlanObject *self, PyObject *args) {
    Op op = {.kind = FULL_ATTENTION};
    PyObject *q, *k, *v, *biases;
    return add(self,
               PyArg_ParseTuple(args, "OOOfiiOi", &q, &k, &v, &op.scale, &op.radius, &op.max_length,
                                &biases, &op.output) &&
                   to_next_input(self, q, &op) && to_later_inputs(self, k, v, &op) &&
                   to_floats(self, biases, OPTIONAL, &op.biases),
               &op);
}

PyObject *add_experts(PlanObject *self, PyObject *args) {
    Op op = {.kind = EXPERTS};
    PyObject *x, *routed, *router, *mlps, *target;
    return add(self,
               PyArg_ParseTuple(args, "OOOOO", &x, &routed, &router, &mlps, &target) &&
                   to_next_input(self, x, &op) && to_next_input(self, routed, &op) &&
                   to_router(self, router, &op.router) && to_mlp(self, mlps, &op) &&
                   to_target(target, &op),
               &op);
}

PyObject *add_attention(PlanObject *self, PyObject *args) {
    Op op = {.kind = ATTENTION};
    PyObject *q, *k, *v, *sinks;
    int is_sparse = false, looks_ahead = false;
    bool is_parsed = PyArg_ParseTuple(args, "OOOiOfi|pp", &q, &k, &v, &op.cache, &sinks, &op.scale,
                                      &op.output, &is_sparse, &looks_ahead);
    op.is_sparse = is_sparse, op.looks_ahead = looks_ahead;
    return add(self,
               is_parsed && to_next_input(self, q, &op) && to_later_inputs(self, k, v, &op) &&
                   to_floats(self, sinks, OPTIONAL, &op.sinks),
               &op);
}

PyObject *add_index(PlanObject *self, PyObject *args) {
    Op op = {.kind = INDEX};
    Indexer *indexer = &op.indexer;
    PyObject *q, *k, *norm, *frequencies;
    bool is_parsed = PyArg_ParseTuple(args, "OOOOfii", &q, &k, &norm, &frequencies, &op.scale,
                                      &indexer->group, &indexer->top) &&
                     to_next_input(self, q, &op) && to_next_input(self, k, &op) &&
                     to_norm(self, norm, &indexer->norm) &&
                     to_floats(self, frequencies, READ, &indexer->frequencies);
    op.output = op.inputs[0].buffer;
    return add(self, is_parsed, &op);
}

PyObject *add_delta(PlanObject *self, PyObject *args) {
    Op op = {.kind = DELTA};
    PyObject *qkv, *decay, *strength, *rule;
    return add(self,
               PyArg_ParseTuple(args, "OOOOi", &qkv, &decay, &strength, &rule, &op.output) &&
                   to_next_input(self, qkv, &op) && to_later_inputs(self, decay, strength, &op) &&
                   to_rule(self, rule, &op.rule),
               &op);
}

PyObject *add_copy(PlanObject *self, PyObject *args) {
    Op op = {.kind = COPY};
    PyObject *x, *target;
    return add(self,
               PyArg_ParseTuple(args, "OO", &x, &target) && to_next_input(self, x, &op) &&
                   to_target(target, &op),
               &op);
}

PyObject *add_activation(PlanObject *self, PyObject *args) {
    Op op = {.kind = ACTIVATE};
    PyObject *x;
    const char *name;
    if (!PyArg_ParseTuple(args, "Osfi", &x, &name, &op.scale, &op.output)) return NULL;
    op.activation = find_activation(name);
    return add(self, to_next_input(self, x, &op), &op);
}

static PyObject *add_of_two(PlanObject *self, PyObject *args, OpKind kind) {
    Op op = {.kind = kind};
    PyObject *x, *y;
    return add(self,
               PyArg_ParseTuple(args, "OOi", &x, &y, &op.output) && to_next_input(self, x, &op) &&
                   to_next_input(self, y, &op),
               &op);
}

PyObject *add_multiply(PlanObject *self, PyObject *args) {
    return add_of_two(self, args, MULTIPLY);
}

PyObject *add_match(PlanObject *self, PyObject *args) { return add_of_two(self, args, MATCH); }

PyObject *add_head_linear(PlanObject *self, PyObject *args) {
    Op op = {.kind = HEAD_LINEAR};
    PyObject *x, *matrices;
    return add(self,
               PyArg_ParseTuple(args, "OOi", &x, &matrices, &op.output) &&
                   to_next_input(self, x, &op) && to_matrix(self, matrices, &op.matrix),
               &op);
}

PyObject *add_join(PlanObject *self, PyObject *args) {
    Op op = {.kind = JOIN};
    PyObject *x, *y, *z;
    return add(self,
               PyArg_ParseTuple(args, "OOOi", &x, &y, &z, &op.output) &&
                   to_next_input(self, x, &op) && to_later_inputs(self, y, z, &op),
               &op);
}

PyObject *add_position_gain(PlanObject *self, PyObject *args) {
    Op op = {.kind = POSITION_GAIN};
    return add(self, PyArg_ParseTuple(args, "fii", &op.scale, &op.period, &op.output), &op);
}

PyObject *add_float_linear(PlanObject *self, PyObject *args) {
    Op op = {.kind = FLOAT_LINEAR};
    PyObject *x, *weights, *bias;
    return add(self,
               PyArg_ParseTuple(args, "OOOi", &x, &weights, &bias, &op.output) &&
                   to_next_input(self, x, &op) &&
                   to_floats(self, weights, READ, &op.router.weights) &&
                   to_floats(self, bias, OPTIONAL, &op.router.bias),
               &op);
}

PyObject *add_clamp(PlanObject *self, PyObject *args) {
    Op op = {.kind = CLAMP};
    PyObject *x;
    return add(self,
               PyArg_ParseTuple(args, "Offi", &x, &op.low, &op.high, &op.output) &&
                   to_next_input(self, x, &op),
               &op);
}

PyObject *add_gather(PlanObject *self, PyObject *args) {
    Op op = {.kind = GATHER};
    PyObject *x;
    return add(self, PyArg_ParseTuple(args, "Oi", &x, &op.output) && to_next_input(self, x, &op),
               &op);
}

PyObject *add_import(PlanObject *self, PyObject *args) {
    Op op = {.kind = IMPORT};
    PyObject *array;
    return add(self,
               PyArg_ParseTuple(args, "Oi", &array, &op.output) &&
                   to_floats(self, array, READ, &op.array),
               &op);
}

PyObject *add_export(PlanObject *self, PyObject *args) {
    Op op = {.kind = EXPORT};
    PyObject *x, *array;
    bool is_parsed = PyArg_ParseTuple(args, "OO", &x, &array) && to_next_input(self, x, &op) &&
                     to_floats(self, array, WRITE, &op.array);
    op.output = op.inputs[0].buffer;
    return add(self, is_parsed, &op);
}

static bool to_change(Held **held, PyObject *tuple, PackedLowRank *change) {
    PyObject *tiles, *a, *b, *firsts;
    return is_tuple(tuple) &&
           PyArg_ParseTuple(tuple, "OOOOii", &tiles, &a, &b, &firsts, &change->rank,
                            &change->span) &&
           hold_array(held, tiles, BYTES, READ, &change->tiles) &&
           hold_array(held, a, BYTES, READ, &change->a) &&
           hold_array(held, b, BYTES, READ, &change->b) &&
           hold_array(held, firsts, INTS, READ, &change->firsts);
}

PyObject *set_adapter(PlanObject *self, PyObject *args) {
    int slot;
    PyObject *tuple, *result = NULL;
    if (!PyArg_ParseTuple(args, "iO!", &slot, &PyTuple_Type, &tuple)) return NULL;
    Py_ssize_t count = PyTuple_Size(tuple);
    PackedLowRank *changes = PyMem_Calloc(count, sizeof(PackedLowRank));
    if (!changes) return PyErr_NoMemory();
    Held *held = NULL;
    bool is_parsed = true;
    for (Py_ssize_t i = 0; i < count && is_parsed; i++)
        is_parsed = to_change(&held, PyTuple_GetItem(tuple, i), &changes[i]);
    if (is_parsed && is_free(self))
        result = none_or_raise(plan_set_adapter(self->plan, slot, changes, count));
    if (result) {
        Held *earlier = self->adapters[slot];
        self->adapters[slot] = held;
        held = earlier;
    }
    release_arrays(&held);
    PyMem_Free(changes);
    return result;
}
