/* Matrix products, divided among the threads by panel and by block of rows. Where that leaves
 * threads idle, few rows are divided by groups of inputs too. */
#include "products.h"

#include <stdatomic.h>

enum {
    LEAST_QUANTIZED = 16, /* groups, over all of a task's rows: less is not worth handing over */
    LEAST_GROUPS = 4,     /* of a panel, in one task */
    LEAST_ROWS = 8,       /* in a block that was made smaller for the sake of more tasks */
    FLOAT_ROWS = 96,      /* that share one pass over a panel of floats */
    TASKS_PER_THREAD = 2
};

typedef struct {
    const Run *run;
    Matrix matrix;
    Codes input;
    Adaptation adaptation;
    const Codes *gated; /* where an MLP's first matrix leaves its result; NULL for the output */
    int rows, block_rows;
    int columns, column_panels; /* a column is the panels that are finished together */
    int parts;                  /* that the groups are divided into */
    Term *terms;                /* [panels][groups][rows] */
    atomic_int *unfinished;     /* [columns] */
} Product;

Matrix unpacked(const PackedMatrix *packed, int inputs) {
    return (Matrix){packed->tiles.data,      packed->bias.data,
                    packed->balance.data,    ceil_div(packed->outputs, PANEL),
                    ceil_div(inputs, GROUP), packed->bits};
}

bool reserve_codes(Scratch *scratch, int rows, const PackedMatrix *packed, int groups,
                   Codes *codes) {
    /* Tasks that quantise write whole cache lines, and groups fall in different cache sets. */
    int stride = (ceil_div(rows, QUANTIZE_ROWS) | 1) * QUANTIZE_ROWS;
    size_t count = (size_t)stride * groups;
    if (!scratch_reserve(scratch, count * (GROUP + sizeof(GroupScale)) + SPARE_ROWS * GROUP))
        return false;
    int8_t *memory = scratch->data;
    *codes = (Codes){memory,
                     (GroupScale *)(memory + count * GROUP),
                     stride,
                     packed->bits,
                     packed->balance.data,
                     packed->squares.data};
    return true;
}

void quantize_input(const Run *run, int row, Range groups, const Codes *codes, int code_row) {
    const NormWeights *norm = &run->op->inputs[0].norm;
    run->plan->kernels->quantize_row(row_at(&run->inputs[0], row), run->inputs[0].width,
                                     norm->weight.data, norm->eps, groups, codes, code_row);
}

static void quantize_rows(void *context, int task, int thread) {
    (void)thread;
    const Product *p = context;
    Range groups = share_of(p->matrix.groups, task % p->parts, p->parts);
    int first = task / p->parts * p->block_rows;
    for (int row = first; row < min_int(first + p->block_rows, p->rows); row++)
        quantize_input(p->run, row, groups, &p->input, row);
}

static void quantize(Product *p) {
    Pool *pool = p->run->plan->pool;
    /* A sum of squares has one task, which takes the rows in order. */
    p->block_rows = p->input.squares ? p->rows : min_int(p->rows, QUANTIZE_ROWS);
    int blocks = ceil_div(p->rows, p->block_rows);
    int most = min_int(p->matrix.groups, p->matrix.groups * p->block_rows / LEAST_QUANTIZED);
    p->parts = max_int(min_int(pool_size(pool) / blocks, most), 1);
    pool_run(pool, quantize_rows, p, blocks * p->parts);
}

/* The panels that make one group of an MLP's hidden layer. */
static int hidden_panels(const Op *op) {
    return op->kind == PLAIN_MLP ? GROUP / PANEL : GATE_PANELS;
}

static void finish_hidden_group(const Run *run, const float *sums, int first_row, int rows,
                                int group, const Codes *out) {
    const Op *op = run->op;
    if (op->kind == PLAIN_MLP)
        run->plan->kernels->activate_group(op->activation, sums, first_row, rows, group, out);
    else
        run->plan->kernels->gate_group(&op->gating, sums, first_row, rows, group, out);
}

void compute_hidden_group(const Run *run, const Matrix *matrix, int group, const Codes *input,
                          int first_row, int rows, const Adaptation *adaptation,
                          const Codes *gated) {
    const Kernels *kernels = run->plan->kernels;
    _Alignas(64) float sums[GATE_PANELS * ROW_BLOCK * PANEL];
    Range panels = {group * hidden_panels(run->op), (group + 1) * hidden_panels(run->op)},
          own = {first_row, first_row + rows};
    kernels->multiply_panels(matrix, panels, input, own, sums, (Destination){0});
    add_changes(adaptation, panels, own, sums);
    finish_hidden_group(run, sums, first_row, rows, group, gated);
}

static Destination output_at(const Run *run, int row, int panel) {
    return (Destination){row_at(&run->output, row) + panel * PANEL, run->output.stride};
}

/* Tasks go by block of rows first. A thread's tasks are consecutive, so in prefill it keeps to the
 * same rows from one operation to the next, and they stay in its cache. */
static void multiply_column(void *context, int task, int thread) {
    (void)thread;
    const Product *p = context;
    const Run *run = p->run;
    int column = task % p->columns, first = task / p->columns * p->block_rows;
    int rows = min_int(p->block_rows, p->rows - first);
    if (p->gated) {
        compute_hidden_group(run, &p->matrix, column, &p->input, first, rows, &p->adaptation,
                             p->gated);
        return;
    }
    _Alignas(64) float sums[ROW_BLOCK * PANEL];
    int panel = column * p->column_panels,
        end = min_int(panel + p->column_panels, p->matrix.panels);
    run->plan->kernels->multiply_panels(&p->matrix, (Range){panel, end}, &p->input,
                                        (Range){first, first + rows}, sums,
                                        output_at(run, first, panel));
    add_changes(&p->adaptation, (Range){panel, end}, (Range){first, first + rows}, sums);
    for (const float *own = sums; panel < end; panel++, own += rows * PANEL)
        run->plan->kernels->store_panel(own, rows, run->op->scale, run->op->accumulate,
                                        output_at(run, first, panel));
}

static Term *terms_of(const Product *p, int panel) {
    return p->terms + (size_t)panel * p->matrix.groups * p->rows;
}

/* Whichever part of a column ends last adds up all of its terms, in order. */
static void multiply_part(void *context, int task, int thread) {
    (void)thread;
    const Product *p = context;
    const Op *op = p->run->op;
    const Kernels *kernels = p->run->plan->kernels;
    int panel = task / p->parts, column = panel / p->column_panels;
    kernels->list_terms(&p->matrix, panel, share_of(p->matrix.groups, task % p->parts, p->parts),
                        &p->input, p->rows, terms_of(p, panel));
    if (atomic_fetch_sub(&p->unfinished[column], 1) > 1) return;
    _Alignas(64) float sums[GATE_PANELS * MAX_TERM_ROWS * PANEL];
    for (int i = 0; i < p->column_panels; i++) {
        panel = column * p->column_panels + i;
        kernels->add_terms(&p->matrix, panel, terms_of(p, panel), p->rows,
                           sums + i * p->rows * PANEL);
    }
    add_changes(&p->adaptation, (Range){column * p->column_panels, panel + 1}, (Range){0, p->rows},
                sums);
    if (p->gated)
        finish_hidden_group(p->run, sums, 0, p->rows, column, p->gated);
    else
        kernels->store_panel(sums, p->rows, op->scale, op->accumulate,
                             output_at(p->run, 0, column));
}

static bool multiply_in_parts(Product *p) {
    Plan *plan = p->run->plan;
    size_t term_bytes = sizeof(Term) * p->matrix.panels * p->matrix.groups * p->rows;
    if (!scratch_reserve(&plan->scratch[2], term_bytes + p->columns * sizeof(atomic_int)))
        return false;
    p->terms = plan->scratch[2].data;
    p->unfinished = (atomic_int *)((uint8_t *)p->terms + term_bytes);
    for (int column = 0; column < p->columns; column++)
        atomic_init(&p->unfinished[column], p->column_panels * p->parts);
    pool_run(plan->pool, multiply_part, p, p->matrix.panels * p->parts);
    return true;
}

static bool multiply(Product *p, const PackedMatrix *packed) {
    if (!shrink_inputs(p->run, packed, &p->input, p->matrix.groups, &p->adaptation)) return false;
    Pool *pool = p->run->plan->pool;
    int wanted = pool_size(pool) > 1 ? TASKS_PER_THREAD * pool_size(pool) : 1;
    bool is_paired = p->rows <= PAIRED_ROWS && p->matrix.panels >= 2 * wanted;
    p->column_panels = p->gated ? hidden_panels(p->run->op) : is_paired ? 2 : 1;
    p->columns = ceil_div(p->matrix.panels, p->column_panels);
    if (p->rows <= MAX_TERM_ROWS && p->columns < wanted) {
        p->parts =
            min_int(ceil_div(wanted, p->matrix.panels), ceil_div(p->matrix.groups, LEAST_GROUPS));
        if (p->parts * p->column_panels > 1) return multiply_in_parts(p);
    }
    int blocks = ceil_div(p->rows, ROW_BLOCK);
    if (!(p->gated && p->gated->squares))
        blocks = max_int(blocks, min_int(ceil_div(wanted, p->columns), p->rows / LEAST_ROWS));
    p->block_rows = ceil_div(p->rows, blocks);
    pool_run(pool, multiply_column, p, ceil_div(p->rows, p->block_rows) * p->columns);
    return true;
}

bool run_product(const Run *run) {
    const Op *op = run->op;
    Scratch *scratch = run->plan->scratch;
    Product p = {.run = run,
                 .matrix = unpacked(&op->matrix, run->inputs[0].width),
                 .rows = run->inputs[0].count};
    if (!reserve_codes(&scratch[0], p.rows, &op->matrix, p.matrix.groups, &p.input)) return false;
    quantize(&p);
    if (op->kind != LINEAR) {
        Matrix down = unpacked(&op->down, hidden_size(op));
        Codes gated;
        p.gated = &gated;
        if (!reserve_codes(&scratch[1], p.rows, &op->down, down.groups, &gated) ||
            !multiply(&p, &op->matrix))
            return false;
        p = (Product){.run = run, .matrix = down, .input = gated, .rows = p.rows};
    }
    return multiply(&p, op->kind == LINEAR ? &op->matrix : &op->down);
}

static void multiply_float_panel(void *context, int task, int thread) {
    (void)thread;
    const Run *run = context;
    const Rows *x = run->inputs;
    const float *weights = run->op->router.weights.data, *bias = run->op->router.bias.data;
    int panels = ceil_div(run->output.width, ROUTER_PANEL);
    int row = task / panels * FLOAT_ROWS, first = task % panels * ROUTER_PANEL;
    run->plan->kernels->multiply_floats(
        weights + (size_t)first * x->width, bias ? bias + first : NULL, row_at(x, row), x->stride,
        x->width, min_int(FLOAT_ROWS, x->count - row),
        (Destination){row_at(&run->output, row) + first, run->output.stride});
}

void run_float_product(const Run *run) {
    int tasks = ceil_div(run->output.count, FLOAT_ROWS) * ceil_div(run->output.width, ROUTER_PANEL);
    pool_run(run->plan->pool, multiply_float_panel, (void *)run, tasks);
}
