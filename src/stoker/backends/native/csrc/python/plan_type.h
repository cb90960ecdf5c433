/* What the two halves of the class Plan share. */
#pragma once

#include "arrays.h"

typedef struct {
    PyObject_HEAD
    Plan *plan;
    Held *weights, *adapters[MAX_SLOTS + 1];
    bool is_running; /* guarded by the GIL */
} PlanObject;

/* Checked after the arguments are converted, since converting can let other threads run. */
static inline bool is_free(const PlanObject *self) {
    if (self->is_running)
        PyErr_SetString(PyExc_RuntimeError, "the plan is running on another thread");
    return !self->is_running;
}

static inline bool is_tuple(PyObject *object) {
    if (!PyTuple_Check(object)) PyErr_SetString(PyExc_TypeError, "expected a tuple");
    return PyTuple_Check(object);
}

/* adding.c */
typedef PyObject *PlanMethod(PlanObject *self, PyObject *args);
PlanMethod add_buffer, add_cache, add_embed, add_angles, add_linear, add_mlp, add_experts,
    add_attention, add_delta, add_copy, add_activation, add_multiply, add_clamp, add_float_linear,
    add_gather, add_import, add_export, add_head_linear, add_join, add_position_gain, add_index,
    add_match, add_plain_mlp, add_layer_norm, add_full_attention, set_adapter;
