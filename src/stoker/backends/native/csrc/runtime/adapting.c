#include "adapting.h"

#include <stdlib.h>

static int slot_of(const Step *step, int token) {
    return step->adapter_slots.data[sequence_of(step, token)];
}

/* `tokens` gives each row's token; NULL if they are the same. */
static bool sort_rows(const Step *step, const int32_t *tokens, int count, AdaptedRows *sorted) {
    sorted->num_runs = sorted->num_tiles = 0;
    if (!step->adapter_slots.count) return true;
    if (!scratch_reserve(&sorted->memory, count * (sizeof(int) + sizeof(SlotRun)))) return false;
    sorted->tiles = sorted->memory.data;
    sorted->rows = (int *)(sorted->tiles + count);
    int next[MAX_SLOTS + 1] = {0}; /* each slot's number of rows, and then the place for its next */
    for (int row = 0; row < count; row++) next[slot_of(step, tokens ? tokens[row] : row)]++;
    for (int slot = 1, first = 0; slot <= MAX_SLOTS; slot++) {
        int end = first + next[slot];
        if (next[slot]) sorted->runs[sorted->num_runs++] = (SlotRun){slot, first, end};
        for (next[slot] = first; first < end; first = min_int(first + THIN_ROWS, end))
            sorted->tiles[sorted->num_tiles++] =
                (SlotRun){slot, first, min_int(first + THIN_ROWS, end)};
    }
    for (int row = 0, slot; row < count; row++)
        if ((slot = slot_of(step, tokens ? tokens[row] : row))) sorted->rows[next[slot]++] = row;
    return true;
}

bool list_adapted_rows(Plan *plan, const Step *step) {
    return sort_rows(step, NULL, (int)step->token_ids.count, &plan->adapted_rows[false]) &&
           sort_rows(step, step->wanted_rows.data, (int)step->wanted_rows.count,
                     &plan->adapted_rows[true]);
}

static void shrink_tile(void *context, int task, int thread) {
    (void)thread;
    const Adaptation *a = context;
    const SlotRun *tile = &a->rows->tiles[task / a->parts];
    const LowRank *change = &a->changes[tile->slot];
    Range strips = share_of(change->rank / THIN, task % a->parts, a->parts);
    size_t stride = (size_t)a->strips * THIN;
    if (strips.first < strips.end)
        a->kernels->shrink(change, strips, a->input, a->groups, a->rows->rows + tile->first,
                           tile->end - tile->first,
                           (Destination){a->shrunk + tile->first * stride, stride});
}

bool shrink_inputs(const Run *run, const PackedMatrix *matrix, const Codes *input, int groups,
                   Adaptation *a) {
    Plan *plan = run->plan;
    const AdaptedRows *rows = &plan->adapted_rows[plan->buffers[run->op->output].wanted_only];
    *a = (Adaptation){.kernels = plan->kernels, .rows = rows, .input = input, .groups = groups};
    for (int i = 0; matrix->changes && i < rows->num_runs; i++)
        a->strips = max_int(a->strips, matrix->changes[rows->runs[i].slot].rank / THIN);
    if (!a->strips) return true;
    size_t count = rows->runs[rows->num_runs - 1].end;
    if (!scratch_reserve(&plan->shrunk, sizeof(float) * count * a->strips * THIN)) return false;
    a->changes = matrix->changes;
    a->shrunk = plan->shrunk.data;
    a->parts = min_int(ceil_div(pool_size(plan->pool), rows->num_tiles), a->strips);
    pool_run(plan->pool, shrink_tile, a, rows->num_tiles * a->parts);
    return true;
}

/* The first place in the run whose row is not before `row`. */
static int find_row(const int *rows, SlotRun run, int row) {
    while (run.first < run.end) {
        int middle = (run.first + run.end) / 2;
        if (rows[middle] < row)
            run.first = middle + 1;
        else
            run.end = middle;
    }
    return run.first;
}

void add_changes(const Adaptation *a, Range panels, Range rows, float *sums) {
    if (!a || !a->changes) return;
    const int *sorted = a->rows->rows;
    size_t stride = (size_t)a->strips * THIN, panel_floats = (rows.end - rows.first) * PANEL;
    for (const SlotRun *run = a->rows->runs; run < a->rows->runs + a->rows->num_runs; run++) {
        const LowRank *change = &a->changes[run->slot];
        int first = find_row(sorted, *run, rows.first), end = find_row(sorted, *run, rows.end);
        for (int panel = panels.first; change->rank && panel < panels.end; panel++)
            a->kernels->expand(change, panel, a->shrunk + first * stride, stride, sorted + first,
                               end - first, rows.first,
                               sums + (panel - panels.first) * panel_floats);
    }
}

/* The matrices that an adapter may change are numbered twice for each operation. NULL for a number
 * that has none. */
static PackedMatrix *adaptable(Plan *plan, int number, int *inputs) {
    Op *op = &plan->ops[number / 2];
    *inputs = number % 2 ? op->matrix.outputs / 2 : op->inputs[0].width;
    if (op->kind == GATED_MLP) return number % 2 ? &op->down : &op->matrix;
    return op->kind == LINEAR && number % 2 == 0 ? &op->matrix : NULL;
}

static bool fits(const PackedLowRank *change, int outputs, int inputs) {
    size_t strips = round_up(outputs, PANEL) / THIN;
    if (change->rank < THIN || change->rank > MAX_RANK || change->rank % THIN || change->span < 2 ||
        change->span > change->rank || change->span % 2)
        return false;
    if (change->a.bytes != (size_t)2 * change->rank * round_up(inputs, GROUP) ||
        change->b.bytes != 2 * strips * THIN * change->span ||
        change->firsts.bytes != sizeof(int32_t) * strips)
        return false;
    for (const int32_t *first = change->firsts.data; strips--; first++)
        if (*first < 0 || *first > change->rank - change->span) return false;
    return true;
}

static void clear_slot(Plan *plan, int slot) {
    for (int number = 0, inputs; number < 2 * plan->num_ops; number++) {
        PackedMatrix *matrix = adaptable(plan, number, &inputs);
        if (matrix && matrix->changes) matrix->changes[slot] = (LowRank){0};
    }
}

static const char *add_change(Plan *plan, int slot, const PackedLowRank *change) {
    const char *problem = "no product of the plan has that matrix";
    for (int number = 0, inputs; number < 2 * plan->num_ops; number++) {
        PackedMatrix *matrix = adaptable(plan, number, &inputs);
        if (!matrix || matrix->tiles.data != change->tiles.data) continue;
        if (!fits(change, matrix->outputs, inputs)) return "a change does not fit its matrix";
        if (!matrix->changes && !(matrix->changes = calloc(MAX_SLOTS + 1, sizeof(LowRank))))
            return OUT_OF_MEMORY;
        matrix->changes[slot] = (LowRank){change->a.data, change->b.data, change->firsts.data,
                                          change->rank, change->span};
        problem = NULL;
    }
    return problem;
}

const char *plan_set_adapter(Plan *plan, int slot, const PackedLowRank *changes, size_t count) {
    if (slot < 1 || slot > MAX_SLOTS) return "the slot is out of range";
    const char *problem = NULL;
    clear_slot(plan, slot);
    for (size_t i = 0; i < count && !problem; i++) problem = add_change(plan, slot, &changes[i]);
    if (problem) clear_slot(plan, slot);
    return problem;
}
