/* What the operations of a running step share. */
#pragma once

#include "plan.h"

typedef struct {
    float *data;
    size_t stride;
    int count, width;
} Rows;

static inline float *row_at(const Rows *rows, size_t row) {
    return rows->data + row * rows->stride;
}

typedef struct {
    Plan *plan;
    const Step *step;
    const Op *op;
    Rows input, output;
} Run;

Rows buffer_rows(const Plan *plan, const Step *step, int buffer);

/* Each is false if memory ran out. */
bool run_product(const Run *run);   /* products.c: LINEAR and GATED_MLP */
bool run_attention(const Run *run); /* attending.c */
