/* Matrix products, divided among the threads by panel. */
#include "run.h"

enum {
    ROW_BLOCK = 132,  /* rows that share one pass over a panel; whole register tiles */
    QUANTIZE_ROWS = 8 /* in one task; their scales fill a cache line */
};

typedef struct {
    const Run *run;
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

static void multiply_to_output(void *context, int panel, int thread) {
    (void)thread;
    const Product *product = context;
    const Run *run = product->run;
    const Kernels *kernels = run->plan->kernels;
    _Alignas(64) float sums[ROW_BLOCK * PANEL];
    for (int first = 0; first < product->run->input.count; first += ROW_BLOCK) {
        int rows = min_int(ROW_BLOCK, product->run->input.count - first);
        kernels->multiply_panel(&product->matrix, panel, &product->input, first, rows, sums);
        kernels->store_panel(sums, rows, run->op->scale, run->op->accumulate,
                             row_at(&run->output, first) + panel * PANEL, run->output.stride);
    }
}

/* One group of the MLP's hidden layer, which is never stored as floats. */
static void multiply_and_gate(void *context, int group, int thread) {
    (void)thread;
    enum { PANELS = 2 * GROUP / PANEL };
    Product *product = context;
    const Kernels *kernels = product->run->plan->kernels;
    _Alignas(64) float sums[PANELS * ROW_BLOCK * PANEL];
    for (int first = 0; first < product->run->input.count; first += ROW_BLOCK) {
        int rows = min_int(ROW_BLOCK, product->run->input.count - first);
        for (int i = 0; i < PANELS; i++)
            kernels->multiply_panel(&product->matrix, group * PANELS + i, &product->input, first,
                                    rows, sums + i * rows * PANEL);
        kernels->gate_group(sums, first, rows, group, &product->gated);
    }
}

bool run_product(const Run *run) {
    Plan *plan = run->plan;
    int rows = run->input.count;
    Product product = {.run = run, .matrix = unpacked(&run->op->matrix, run->input.width)};
    if (!reserve_codes(&plan->codes[0], rows, &product.matrix, &product.input)) return false;
    pool_run(plan->pool, quantize_rows, &product, ceil_div(rows, QUANTIZE_ROWS));
    if (run->op->kind == GATED_MLP) {
        Matrix down = unpacked(&run->op->down, run->op->matrix.outputs / 2);
        if (!reserve_codes(&plan->codes[1], rows, &down, &product.gated)) return false;
        pool_run(plan->pool, multiply_and_gate, &product, down.groups);
        product.matrix = down;
        product.input = product.gated;
    }
    pool_run(plan->pool, multiply_to_output, &product, product.matrix.panels);
    return true;
}
