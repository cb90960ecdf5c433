/* Matrix products, divided among the threads by panel. */
#include "run.h"

enum {
    ROW_BLOCK = 132,  /* rows that share one pass over a panel; whole register tiles */
    QUANTIZE_ROWS = 8 /* in one task; their scales fill a cache line */
};

typedef struct {
    const Run *run;
    int block_rows;
    Matrix matrix;
    Codes input;
    Codes gated; /* for a gated MLP: what its second matrix multiplies */
} Product;

static Matrix unpacked(const PackedMatrix *packed, int inputs) {
    return (Matrix){packed->tiles.data, packed->bias.data, ceil_div(packed->outputs, PANEL),
                    ceil_div(inputs, GROUP), packed->bits};
}

static bool reserve_codes(Scratch *scratch, int rows, const Matrix *matrix, Codes *codes) {
    /* Tasks that quantise write whole cache lines, and groups fall in different cache sets. */
    int stride = (ceil_div(rows, QUANTIZE_ROWS) | 1) * QUANTIZE_ROWS;
    size_t count = (size_t)stride * matrix->groups;
    if (!scratch_reserve(scratch, count * (GROUP + sizeof(GroupScale)))) return false;
    int8_t *memory = scratch->data;
    *codes = (Codes){memory, (GroupScale *)(memory + count * GROUP), stride, matrix->bits};
    return true;
}

static void quantize_rows(void *context, int task, int thread) {
    (void)thread;
    Product *product = context;
    const Run *run = product->run;
    for (int row = task * QUANTIZE_ROWS;
         row < min_int((task + 1) * QUANTIZE_ROWS, run->input.count); row++)
        run->plan->kernels->quantize_row(row_at(&run->input, row), run->input.width,
                                         run->op->norm.weight.data, run->op->norm.eps,
                                         &product->input, row);
}

/* Tasks go by block of rows first. A thread's tasks are consecutive, so in prefill it keeps to the
 * same rows from one operation to the next, and they stay in its cache. */
typedef struct {
    int column, first_row, rows;
} Share;

static Share share_of(const Product *product, int task, int columns) {
    int first_row = task / columns * product->block_rows;
    return (Share){task % columns, first_row,
                   min_int(product->block_rows, product->run->input.count - first_row)};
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

/* One group of the MLP's hidden layer, which is never stored as floats. */
static void multiply_and_gate(void *context, int task, int thread) {
    (void)thread;
    enum { PANELS = 2 * GROUP / PANEL };
    Product *product = context;
    const Kernels *kernels = product->run->plan->kernels;
    Share share = share_of(product, task, product->matrix.panels / PANELS);
    _Alignas(64) float sums[PANELS * ROW_BLOCK * PANEL];
    for (int i = 0; i < PANELS; i++)
        kernels->multiply_panel(&product->matrix, share.column * PANELS + i, &product->input,
                                share.first_row, share.rows, sums + i * share.rows * PANEL,
                                (Destination){0});
    kernels->gate_group(sums, share.first_row, share.rows, share.column, &product->gated);
}

bool run_product(const Run *run) {
    Plan *plan = run->plan;
    int rows = run->input.count, blocks = ceil_div(rows, ROW_BLOCK);
    Product product = {.run = run,
                       .block_rows = ceil_div(rows, blocks),
                       .matrix = unpacked(&run->op->matrix, run->input.width)};
    if (!reserve_codes(&plan->codes[0], rows, &product.matrix, &product.input)) return false;
    pool_run(plan->pool, quantize_rows, &product, ceil_div(rows, QUANTIZE_ROWS));
    if (run->op->kind == GATED_MLP) {
        Matrix down = unpacked(&run->op->down, run->op->matrix.outputs / 2);
        if (!reserve_codes(&plan->codes[1], rows, &down, &product.gated)) return false;
        pool_run(plan->pool, multiply_and_gate, &product, blocks * down.groups);
        product.matrix = down;
        product.input = product.gated;
    }
    pool_run(plan->pool, multiply_to_output, &product, blocks * product.matrix.panels);
    return true;
}
