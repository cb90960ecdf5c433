/* A matrix for each head. They are small, so a task takes a whole one, for a block of rows. */
#include <string.h>

#include "products.h"

typedef struct {
    const Run *run;
    Matrix first;
    Codes input; /* a block of rows for each thread */
    int heads, block_rows;
} HeadProducts;

static void multiply_head(void *context, int task, int thread) {
    const HeadProducts *p = context;
    const Run *run = p->run;
    int head = task % p->heads, first = task / p->heads * p->block_rows;
    int rows = min_int(p->block_rows, run->output.count - first), own = thread * p->block_rows;
    int inputs = run->op->inputs[0].head_size, outputs = run->op->matrix.outputs;
    Matrix matrix = matrix_in_stack(&p->first, head);
    Codes input = codes_in_stack(&p->input, matrix.groups, head);
    for (int row = 0; row < rows; row++)
        run->plan->kernels->quantize_row(row_at(&run->inputs[0], first + row) + head * inputs,
                                         inputs, NULL, 0, (Range){0, matrix.groups}, &input,
                                         own + row);
    _Alignas(64) float sums[ROW_BLOCK * PANEL];
    for (int panel = 0; panel < matrix.panels; panel++) {
        run->plan->kernels->multiply_panels(&matrix, (Range){panel, panel + 1}, &input,
                                            (Range){own, own + rows}, sums, (Destination){0});
        /* A whole panel could reach into the next head. */
        for (int row = 0; row < rows; row++)
            memcpy(row_at(&run->output, first + row) + head * outputs + panel * PANEL,
                   sums + row * PANEL, sizeof(float) * min_int(PANEL, outputs - panel * PANEL));
    }
}

bool run_head_products(const Run *run) {
    const Op *op = run->op;
    Pool *pool = run->plan->pool;
    int blocks = ceil_div(run->output.count, ROW_BLOCK);
    HeadProducts p = {.run = run,
                      .first = unpacked(&op->matrix, op->inputs[0].head_size),
                      .heads = op->inputs[0].width / op->inputs[0].head_size,
                      .block_rows = round_up(ceil_div(run->output.count, blocks), QUANTIZE_ROWS)};
    p.block_rows = min_int(p.block_rows, ROW_BLOCK);
    if (!reserve_codes(&run->plan->scratch[0], pool_size(pool) * p.block_rows, &op->matrix,
                       p.first.groups, &p.input))
        return false;
    pool_run(pool, multiply_head, &p, ceil_div(run->output.count, p.block_rows) * p.heads);
    return true;
}
