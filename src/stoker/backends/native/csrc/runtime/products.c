/* Matrix products, divided among the threads by panel. */
#include "products.h"

typedef struct {
    const Run *run;
    int block_rows;
    Matrix matrix;
    Codes input;
    Codes gated; /* for a gated MLP: what its second matrix multiplies */
} Product;

Matrix unpacked(const PackedMatrix *packed, int inputs) {
    return (Matrix){packed->tiles.data, packed->bias.data, ceil_div(packed->outputs, PANEL),
                    ceil_div(inputs, GROUP), packed->bits};
}

bool reserve_codes(Scratch *scratch, int rows, const Matrix *matrix, Codes *codes) {
    /* Tasks that quantise write whole cache lines, and groups fall in different cache sets. */
    int stride = (ceil_div(rows, QUANTIZE_ROWS) | 1) * QUANTIZE_ROWS;
    size_t count = (size_t)stride * matrix->groups;
    if (!scratch_reserve(scratch, count * (GROUP + sizeof(GroupScale)))) return false;
    int8_t *memory = scratch->data;
    *codes = (Codes){memory, (GroupScale *)(memory + count * GROUP), stride, matrix->bits};
    return true;
}

void quantize_input(const Run *run, int row, Codes *codes, int code_row) {
    const NormWeights *norm = &run->op->inputs[0].norm;
    run->plan->kernels->quantize_row(row_at(&run->inputs[0], row), run->inputs[0].width,
                                     norm->weight.data, norm->eps, codes, code_row);
}

static void quantize_rows(void *context, int task, int thread) {
    (void)thread;
    Product *product = context;
    const Run *run = product->run;
    for (int row = task * QUANTIZE_ROWS;
         row < min_int((task + 1) * QUANTIZE_ROWS, run->inputs[0].count); row++)
        quantize_input(run, row, &product->input, row);
}

/* Tasks go by block of rows first. A thread's tasks are consecutive, so in prefill it keeps to the
 * same rows from one operation to the next, and they stay in its cache. */
typedef struct {
    int column, first_row, rows;
} Share;

static Share share_of(const Product *product, int task, int columns) {
    int first_row = task / columns * product->block_rows;
    return (Share){task % columns, first_row,
                   min_int(product->block_rows, product->run->inputs[0].count - first_row)};
}

static void multiply_to_output(void *context, int task, int thread) {
    (void)thread;
    const Product *product = context;
    const Run *run = product->run;
    const Kernels *kernels = run->plan->kernels;
    Share share = share_of(product, task, product->matrix.panels);
    _Alignas(64) float sums[ROW_BLOCK * PANEL];
    Destination out = {row_at(&run->output, share.first_row) + share.column * PANEL,
                       run->output.stride};
    kernels->multiply_panel(&product->matrix, share.column, &product->input, share.first_row,
                            share.rows, sums, out);
    kernels->store_panel(sums, share.rows, run->op->scale, run->op->accumulate, out);
}

void compute_hidden_group(const Run *run, const Matrix *matrix, int group, const Codes *input,
                          int first_row, int rows, Codes *gated) {
    enum { PANELS = 2 * GROUP / PANEL };
    const Kernels *kernels = run->plan->kernels;
    _Alignas(64) float sums[PANELS * ROW_BLOCK * PANEL];
    for (int i = 0; i < PANELS; i++)
        kernels->multiply_panel(matrix, group * PANELS + i, input, first_row, rows,
                                sums + i * rows * PANEL, (Destination){0});
    kernels->gate_group(&run->op->gating, sums, first_row, rows, group, gated);
}

static void multiply_and_gate(void *context, int task, int thread) {
    (void)thread;
    Product *product = context;
    Share share = share_of(product, task, product->run->op->matrix.outputs / (2 * GROUP));
    compute_hidden_group(product->run, &product->matrix, share.column, &product->input,
                         share.first_row, share.rows, &product->gated);
}

bool run_product(const Run *run) {
    Plan *plan = run->plan;
    int rows = run->inputs[0].count, blocks = ceil_div(rows, ROW_BLOCK);
    Product product = {.run = run,
                       .block_rows = ceil_div(rows, blocks),
                       .matrix = unpacked(&run->op->matrix, run->inputs[0].width)};
    if (!reserve_codes(&plan->scratch[0], rows, &product.matrix, &product.input)) return false;
    pool_run(plan->pool, quantize_rows, &product, ceil_div(rows, QUANTIZE_ROWS));
    if (run->op->kind == GATED_MLP) {
        Matrix down = unpacked(&run->op->down, run->op->matrix.outputs / 2);
        if (!reserve_codes(&plan->scratch[1], rows, &down, &product.gated)) return false;
        pool_run(plan->pool, multiply_and_gate, &product, blocks * down.groups);
        product.matrix = down;
        product.input = product.gated;
    }
    pool_run(plan->pool, multiply_to_output, &product, blocks * product.matrix.panels);
    return true;
}
