/* The parts of a product that experts use too. */
#pragma once

#include "run.h"

enum {
    ROW_BLOCK = 132,  /* rows that share one pass over a panel; whole register tiles */
    QUANTIZE_ROWS = 8 /* in one task; their scales fill a cache line */
};

Matrix unpacked(const PackedMatrix *packed, int inputs);

/* Room for `rows` inputs of the matrix. False if memory ran out. */
bool reserve_codes(Scratch *scratch, int rows, const Matrix *matrix, Codes *codes);

/* One row of the operation's first input, with its norm. */
void quantize_input(const Run *run, int row, Codes *codes, int code_row);

/* One group of an MLP's hidden layer, which is never stored as floats, for up to ROW_BLOCK rows. */
void compute_hidden_group(const Run *run, const Matrix *matrix, int group, const Codes *input,
                          int first_row, int rows, Codes *gated);
