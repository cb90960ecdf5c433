/* LoRA: each row of a product also takes the low-rank change of its sequence's adapter. */
#pragma once

#include "run.h"

/* One product's inputs, multiplied by the first half of their adapters' changes. */
typedef struct {
    const Kernels *kernels;
    const LowRank *changes; /* by slot; NULL if no row has one */
    const AdaptedRows *rows;
    const Codes *input;
    int groups, strips, parts; /* a row's strips are divided into parts, for the sake of tasks */
    float *shrunk;             /* [adapted rows][strips * THIN] */
} Adaptation;

/* Sorts the step's rows by adapter. False if memory ran out. */
bool list_adapted_rows(Plan *plan, const Step *step);

/* False if memory ran out. */
bool shrink_inputs(const Run *run, const PackedMatrix *matrix, const Codes *input, int groups,
                   Adaptation *adaptation);

/* Onto `sums`, which is [panels][rows][PANEL]. */
void add_changes(const Adaptation *adaptation, Range panels, Range rows, float *sums);
