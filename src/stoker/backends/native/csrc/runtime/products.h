/* The parts of a product that experts and heads use too. */
#pragma once

#include "adapting.h"

enum {
    QUANTIZE_ROWS = 8,              /* in one task; their scales fill a cache line */
    PAIRED_ROWS = 8,                /* up to here, a product is fastest two panels at a time */
    GATE_PANELS = 2 * GROUP / PANEL /* that make one group of an MLP's hidden layer */
};

Matrix unpacked(const PackedMatrix *packed, int inputs);

/* One of an expert's or a head's. It is for multiplying, which asks of the balance only whether
 * there is one. */
static inline Matrix matrix_in_stack(const Matrix *first, int number) {
    Matrix matrix = *first;
    matrix.tiles = panel_tiles(first, number * first->panels);
    if (matrix.bias) matrix.bias += (size_t)number * first->panels * PANEL;
    return matrix;
}

/* The same memory, for the inputs of another matrix of the stack. */
static inline Codes codes_in_stack(const Codes *first, int groups, int number) {
    Codes codes = *first;
    if (codes.balance) codes.balance += (size_t)number * groups * GROUP;
    if (codes.squares) codes.squares += (size_t)number * groups * GROUP;
    return codes;
}

/* Room for `rows` inputs of the matrix. False if memory ran out. */
bool reserve_codes(Scratch *scratch, int rows, const PackedMatrix *packed, int groups,
                   Codes *codes);

/* Some groups of one row of the operation's first input, with its norm. */
void quantize_input(const Run *run, int row, Range groups, const Codes *codes, int code_row);

/* One group of an MLP's hidden layer, which is never stored as floats, for up to ROW_BLOCK rows. */
void compute_hidden_group(const Run *run, const Matrix *matrix, int group, const Codes *input,
                          int first_row, int rows, const Adaptation *adaptation,
                          const Codes *gated);
