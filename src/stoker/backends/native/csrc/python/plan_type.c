/* The class Plan: converts arguments, and leaves the checking of sizes to the runtime. */
#include "plan_type.h"

#include <string.h>

#include "../runtime/sample.h"

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"instruction_set", "threads", NULL};
    const char *name;
    int threads;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "si", names, &name, &threads)) return NULL;
    if (threads < 1 || threads > MAX_THREADS)
        return none_or_raise("the number of threads is out of range");
    const Kernels *kernels = find_kernels(name);
    PlanObject *self = kernels ? (PlanObject *)PyType_GenericAlloc(type, 0) : NULL;
    if (self && !(self->plan = plan_create(kernels, threads))) {
        Py_DECREF(self);
        return PyErr_Format(PyExc_ValueError, "cannot start %d threads", threads);
    }
    return (PyObject *)self;
}

static void plan_dealloc(PlanObject *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    plan_destroy(self->plan);
    release_arrays(&self->weights);
    for (int slot = 1; slot <= MAX_SLOTS; slot++) release_arrays(&self->adapters[slot]);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *block_bytes(PlanObject *self, PyObject *Py_UNUSED(args)) {
    const size_t *bytes = self->plan->block_bytes;
    return Py_BuildValue("nnn", (Py_ssize_t)bytes[FULL], (Py_ssize_t)bytes[WINDOW],
                         (Py_ssize_t)bytes[STATE]);
}

static PyThreadState *begin_running(PlanObject *self) {
    self->is_running = true;
    return PyEval_SaveThread();
}

static void end_running(PlanObject *self, PyThreadState *state) {
    PyEval_RestoreThread(state);
    self->is_running = false;
}

/* A copy, so that no other thread can change an index once it is checked. None is empty. */
static bool copy_ints(Held **held, PyObject *array, Ints *ints) {
    Span span;
    if (!hold_array(held, array, INTS, OPTIONAL, &span)) return false;
    int32_t *copy = PyMem_Malloc(span.bytes);
    if (!copy) return PyErr_NoMemory();
    if (span.bytes) memcpy(copy, span.data, span.bytes);
    *ints = (Ints){copy, span.bytes / sizeof(int32_t)};
    return true;
}

static PyObject *run_released(PlanObject *self, const char *(*function)(Plan *, const Step *),
                              const Step *step) {
    if (!is_free(self)) return NULL;
    PyThreadState *state = begin_running(self);
    const char *problem = function(self->plan, step);
    end_running(self, state);
    return none_or_raise(problem);
}

/* `step` has its pools, if any, and `held` whatever they need. */
static PyObject *run_batch(PlanObject *self, PyObject *batch, PyObject *logits, Step *step,
                           Held **held) {
    enum { FIELDS = 12 };
    static const char *const names[FIELDS] = {"token_ids",    "positions",        "past_lens",
                                              "token_starts", "block_ids",        "block_starts",
                                              "wanted_rows",  "window_block_ids", "state_ids",
                                              "num_drafted",  "adapter_slots",    "lookaheads"};
    Ints *fields[FIELDS] = {&step->token_ids,    &step->positions,        &step->past_lens,
                            &step->token_starts, &step->block_ids,        &step->block_starts,
                            &step->wanted_rows,  &step->window_block_ids, &step->state_ids,
                            &step->num_drafted,  &step->adapter_slots,    &step->lookaheads};
    bool is_parsed = hold_array(held, logits, FLOATS, WRITE, &step->logits);
    for (int i = 0; i < FIELDS && is_parsed; i++) {
        PyObject *array = PyObject_GetAttrString(batch, names[i]);
        is_parsed = array && copy_ints(held, array, fields[i]);
        Py_XDECREF(array);
    }
    PyObject *result = is_parsed ? run_released(self, plan_run, step) : NULL;
    for (int i = 0; i < FIELDS; i++) PyMem_Free((void *)fields[i]->data);
    return result;
}

static PyObject *run(PlanObject *self, PyObject *args) {
    Step step = {0};
    PyObject *batch, *pools, *logits;
    Held *held = NULL;
    bool is_parsed = PyArg_ParseTuple(args, "OO!O", &batch, &PyTuple_Type, &pools, &logits);
    if (is_parsed && PyTuple_Size(pools) != KINDS)
        is_parsed = none_or_raise("there must be a pool for each kind of block");
    for (int kind = 0; kind < KINDS && is_parsed; kind++)
        is_parsed =
            hold_array(&held, PyTuple_GetItem(pools, kind), BYTES, WRITE, &step.pools[kind]);
    PyObject *result = is_parsed ? run_batch(self, batch, logits, &step, &held) : NULL;
    release_arrays(&held);
    return result;
}

static PyObject *run_slice(PlanObject *self, PyObject *args) {
    Slice slice;
    Step step = {.slice = &slice};
    PyObject *batch, *output;
    Held *held = NULL;
    if (!PyArg_ParseTuple(args, "OO(ii)(ii)(ii)", &batch, &output, &slice.ops.first, &slice.ops.end,
                          &slice.rows.first, &slice.rows.end, &slice.wanted_rows.first,
                          &slice.wanted_rows.end))
        return NULL;
    PyObject *result = run_batch(self, batch, output, &step, &held);
    release_arrays(&held);
    return result;
}

static PyObject *accept_drafts(PlanObject *self, PyObject *args) {
    enum { FIELDS = 3 };
    Step step = {0};
    Ints *fields[FIELDS] = {&step.token_ids, &step.token_starts, &step.state_ids};
    PyObject *arrays[FIELDS], *states;
    Held *held = NULL;
    bool is_parsed = PyArg_ParseTuple(args, "OOOO", &arrays[0], &arrays[1], &arrays[2], &states) &&
                     hold_array(&held, states, BYTES, WRITE, &step.pools[STATE]);
    for (int i = 0; i < FIELDS && is_parsed; i++)
        is_parsed = copy_ints(&held, arrays[i], fields[i]);
    PyObject *result = is_parsed ? run_released(self, plan_accept, &step) : NULL;
    for (int i = 0; i < FIELDS; i++) PyMem_Free((void *)fields[i]->data);
    release_arrays(&held);
    return result;
}

static PyObject *bind_thread(PlanObject *self, PyObject *args) {
    int thread;
    PyObject *array, *result = NULL;
    Held *held = NULL;
    Span cpus;
    if (PyArg_ParseTuple(args, "iO", &thread, &array) &&
        hold_array(&held, array, INTS, READ, &cpus))
        result = PyBool_FromLong(
            pool_bind(self->plan->pool, thread, cpus.data, cpus.bytes / sizeof(int)));
    release_arrays(&held);
    return result;
}

static PyObject *job_sizes(PlanObject *self, PyObject *Py_UNUSED(args)) {
    if (!is_free(self)) return NULL;
    const int *sizes;
    int count = pool_list_jobs(self->plan->pool, &sizes);
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *size = PyLong_FromLong(sizes[i]);
        if (!size || PyList_SetItem(list, i, size) < 0) Py_CLEAR(list);
    }
    return list;
}

static bool to_sampling_input(PyObject *tuple, Span logits, size_t stride, int vocab_size,
                              SamplingInput *input) {
    int row;
    unsigned long long key;
    if (!is_tuple(tuple) || !PyArg_ParseTuple(tuple, "ididdK", &row, &input->temperature,
                                              &input->top_k, &input->top_p, &input->min_p, &key))
        return false;
    if (row < 0 || row * stride + vocab_size > logits.bytes / sizeof(float))
        return none_or_raise("a row is out of range");
    input->logits = (float *)logits.data + row * stride;
    input->key = key;
    return true;
}

static PyObject *sampled_tokens(PlanObject *self, SamplingInput *inputs, int count,
                                int vocab_size) {
    PyThreadState *state = begin_running(self);
    const char *problem = sample_tokens(self->plan, inputs, count, vocab_size);
    end_running(self, state);
    PyObject *tokens = problem ? none_or_raise(problem) : PyList_New(count);
    for (int i = 0; tokens && i < count; i++) {
        PyObject *token = PyLong_FromLong(inputs[i].token);
        if (!token || PyList_SetItem(tokens, i, token) < 0) Py_CLEAR(tokens);
    }
    return tokens;
}

static PyObject *sample(PlanObject *self, PyObject *args) {
    PyObject *array, *requests, *result = NULL;
    int stride, vocab_size;
    if (!PyArg_ParseTuple(args, "OiiO!", &array, &stride, &vocab_size, &PyTuple_Type, &requests))
        return NULL;
    Py_ssize_t count = PyTuple_Size(requests);
    if (vocab_size < 1 || stride < vocab_size || count > MAX_STEP_TOKENS)
        return none_or_raise("a size is out of range");
    SamplingInput *inputs = PyMem_Calloc(count, sizeof(SamplingInput));
    if (!inputs) return PyErr_NoMemory();
    Held *held = NULL;
    Span logits;
    bool is_parsed = hold_array(&held, array, FLOATS, READ, &logits);
    for (Py_ssize_t i = 0; i < count && is_parsed; i++)
        is_parsed =
            to_sampling_input(PyTuple_GetItem(requests, i), logits, stride, vocab_size, &inputs[i]);
    if (is_parsed && is_free(self)) result = sampled_tokens(self, inputs, (int)count, vocab_size);
    release_arrays(&held);
    PyMem_Free(inputs);
    return result;
}

#define METHOD(name) {#name, (PyCFunction)name, METH_VARARGS, NULL}
static PyMethodDef methods[] = {
    METHOD(add_buffer),        METHOD(add_cache),
    METHOD(add_embed),         METHOD(add_angles),
    METHOD(add_linear),        METHOD(add_mlp),
    METHOD(add_experts),       METHOD(add_attention),
    METHOD(add_delta),         METHOD(add_copy),
    METHOD(add_activation),    METHOD(add_multiply),
    METHOD(add_gather),        METHOD(add_import),
    METHOD(add_export),        METHOD(accept_drafts),
    METHOD(bind_thread),       METHOD(job_sizes),
    METHOD(block_bytes),       METHOD(run),
    METHOD(run_slice),         METHOD(add_clamp),
    METHOD(add_float_linear),  METHOD(sample),
    METHOD(set_adapter),       METHOD(add_head_linear),
    METHOD(add_join),          METHOD(add_index),
    METHOD(add_match),         METHOD(add_plain_mlp),
    METHOD(add_layer_norm),    METHOD(add_full_attention),
    METHOD(add_position_gain), {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, plan_new}, {Py_tp_dealloc, plan_dealloc}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec plan_spec = {"stoker.backends.native._kernels.Plan", sizeof(PlanObject), 0,
                         Py_TPFLAGS_DEFAULT, slots};
