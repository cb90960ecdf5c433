/* A mixture of experts. The rows' visits are sorted by expert, so each chosen expert is read once,
 * and all of them share two jobs: one for the hidden layers, and one for the outputs.
 *
 * A row's experts are added onto its output in the order of their numbers, whatever the batch. */
#include <math.h>
#include <string.h>

#include "products.h"

enum {
    ROUTE_ROWS = 24,     /* in one task of the router; whole register tiles */
    MAX_TASK_PANELS = 8, /* of the output, which share one pass over the hidden layers */
    TASKS_PER_THREAD = 4 /* are left, at least, when panels are joined into tasks */
};

typedef struct {
    int expert, visit;
    float weight;
} Choice;

/* Up to ROW_BLOCK consecutive visits, all to one expert. */
typedef struct {
    int expert, first, count;
} Party;

typedef struct {
    const Run *run;
    const Router *router;
    int rows, quantize_rows, score_stride, num_parties, task_panels;
    float *scores;   /* [rows][score_stride] */
    Choice *choices; /* [rows][top_k] */
    Visit *visits;   /* [rows * top_k], by expert and then by row */
    Party *parties;
    Matrix gate_up, down; /* the first expert's */
    Codes input, gated;   /* a row for each visit */
} Mixture;

static void score_rows(void *context, int task, int thread) {
    (void)thread;
    const Mixture *m = context;
    const Rows *x = &m->run->inputs[1];
    const float *weights = m->router->weights.data, *bias = m->router->bias.data;
    int panels = m->score_stride / ROUTER_PANEL;
    int row = task / panels * ROUTE_ROWS, expert = task % panels * ROUTER_PANEL;
    m->run->plan->kernels->multiply_floats(
        weights + (size_t)expert * x->width, bias ? bias + expert : NULL, row_at(x, row), x->stride,
        x->width, min_int(ROUTE_ROWS, m->rows - row),
        (Destination){m->scores + (size_t)row * m->score_stride + expert, m->score_stride});
}

/* Highest first, and the lower number on a tie. Even NaNs give `top_k` different experts. */
static void find_highest(const float *scores, int experts, int top_k, Choice *chosen) {
    for (int expert = 0; expert < experts; expert++) {
        int place = min_int(expert, top_k);
        for (; place && scores[expert] > chosen[place - 1].weight; place--)
            if (place < top_k) chosen[place] = chosen[place - 1];
        if (place < top_k) chosen[place] = (Choice){.expert = expert, .weight = scores[expert]};
    }
}

/* These two leave each expert's share in `scores`, and return what shares are divided by. */
static float choose_by_softmax(const Mixture *m, float *scores, Choice *chosen) {
    const Router *router = m->router;
    float total = 0;
    find_highest(scores, router->experts, router->top_k, chosen);
    m->run->plan->kernels->exponentiate(scores, router->experts, chosen[0].weight, 1);
    if (router->normalizes)
        for (int i = 0; i < router->top_k; i++) total += scores[chosen[i].expert];
    else
        for (int expert = 0; expert < router->experts; expert++) total += scores[expert];
    return total;
}

static void keep_best_groups(const Router *router, float *ranks) {
    int size = router->experts / router->groups;
    float totals[MAX_EXPERTS / 2];
    bool is_kept[MAX_EXPERTS / 2] = {false};
    Choice best[MAX_EXPERTS / 2];
    for (int group = 0; group < router->groups; group++) {
        find_highest(ranks + group * size, size, 2, best);
        totals[group] = best[0].weight + best[1].weight;
    }
    find_highest(totals, router->groups, router->top_groups, best);
    for (int i = 0; i < router->top_groups; i++) is_kept[best[i].expert] = true;
    for (int expert = 0; expert < router->experts; expert++)
        if (!is_kept[expert / size]) ranks[expert] = -INFINITY;
}

static float choose_by_sigmoid(const Mixture *m, float *scores, Choice *chosen) {
    const Router *router = m->router;
    const float *bias = router->choice_bias.data;
    float ranks[MAX_EXPERTS], total = 0;
    m->run->plan->kernels->activate(SIGMOID, 0, scores, router->experts, scores);
    for (int expert = 0; expert < router->experts; expert++)
        ranks[expert] = scores[expert] + bias[expert];
    if (router->top_groups < router->groups) keep_best_groups(router, ranks);
    find_highest(ranks, router->experts, router->top_k, chosen);
    for (int i = 0; i < router->top_k; i++) total += scores[chosen[i].expert];
    return router->normalizes ? total + router->eps : 1;
}

static void choose_experts(void *context, int task, int thread) {
    (void)thread;
    const Mixture *m = context;
    const Router *router = m->router;
    const float *scales = router->scales.data;
    for (int row = task * ROUTE_ROWS; row < min_int((task + 1) * ROUTE_ROWS, m->rows); row++) {
        float *scores = m->scores + (size_t)row * m->score_stride;
        Choice *chosen = m->choices + (size_t)row * router->top_k;
        float total =
            (router->choice_bias.data ? choose_by_sigmoid : choose_by_softmax)(m, scores, chosen);
        for (Choice *choice = chosen; choice < chosen + router->top_k; choice++)
            choice->weight = scores[choice->expert] / total * (scales ? scales[choice->expert] : 1);
    }
}

static void sort_visits(Mixture *m) {
    int experts = m->router->experts, top_k = m->router->top_k;
    int next[MAX_EXPERTS]; /* each expert's number of visits, and then the place for its next */
    memset(next, 0, sizeof(int) * experts);
    for (int i = 0; i < m->rows * top_k; i++) next[m->choices[i].expert]++;
    for (int expert = 0, first = 0; expert < experts; expert++) {
        int left = next[expert];
        next[expert] = first;
        for (int parties = ceil_div(left, ROW_BLOCK); parties; parties--) {
            int count = ceil_div(left, parties);
            m->parties[m->num_parties++] = (Party){expert, first, count};
            first += count, left -= count;
        }
    }
    for (int row = 0; row < m->rows; row++)
        for (int i = 0; i < top_k; i++) {
            Choice *choice = &m->choices[row * top_k + i];
            choice->visit = next[choice->expert]++;
            m->visits[choice->visit] = (Visit){row, choice->weight * m->run->op->scale};
        }
}

/* A row is quantised once, and copied to its other visits. */
static void quantize_visits(void *context, int task, int thread) {
    (void)thread;
    Mixture *m = context;
    Codes *x = &m->input;
    for (int row = task * m->quantize_rows; row < min_int((task + 1) * m->quantize_rows, m->rows);
         row++) {
        const Choice *chosen = m->choices + (size_t)row * m->router->top_k;
        quantize_input(m->run, row, (Range){0, m->gate_up.groups}, x, chosen[0].visit);
        for (size_t group = 0; group < (size_t)m->gate_up.groups; group++)
            for (int i = 1; i < m->router->top_k; i++) {
                size_t from = group * x->stride + chosen[0].visit,
                       to = group * x->stride + chosen[i].visit;
                memcpy(x->codes + to * GROUP, x->codes + from * GROUP, GROUP);
                x->scales[to] = x->scales[from];
            }
    }
}

static void compute_hidden(void *context, int task, int thread) {
    (void)thread;
    Mixture *m = context;
    const Party *party = &m->parties[task / m->down.groups];
    Matrix matrix = matrix_in_stack(&m->gate_up, party->expert);
    Codes gated = codes_in_stack(&m->gated, m->down.groups, party->expert);
    compute_hidden_group(m->run, &matrix, task % m->down.groups, &m->input, party->first,
                         party->count, NULL, &gated);
}

/* A task has some columns of the output to itself, and takes every expert in turn. */
static void add_outputs(void *context, int task, int thread) {
    (void)thread;
    const Mixture *m = context;
    const Kernels *kernels = m->run->plan->kernels;
    const Rows *out = &m->run->output;
    int first = task * m->task_panels, end = min_int(first + m->task_panels, m->down.panels);
    for (int row = 0; row < m->rows && !m->run->op->accumulate; row++)
        memset(row_at(out, row) + first * PANEL, 0, sizeof(float) * (end - first) * PANEL);
    _Alignas(64) float sums[ROW_BLOCK * PANEL];
    for (const Party *party = m->parties; party < m->parties + m->num_parties; party++) {
        Matrix matrix = matrix_in_stack(&m->down, party->expert);
        Range visits = {party->first, party->first + party->count};
        for (int panel = first; panel < end;) {
            Range panels = {panel, min_int(panel + (party->count <= PAIRED_ROWS ? 2 : 1), end)};
            kernels->multiply_panels(&matrix, panels, &m->gated, visits, sums, (Destination){0});
            for (const float *own = sums; panel < panels.end; panel++, own += party->count * PANEL)
                kernels->add_visits(own, m->visits + party->first, party->count,
                                    (Destination){out->data + panel * PANEL, out->stride});
        }
    }
}

static bool reserve_memory(Mixture *m) {
    Scratch *scratch = m->run->plan->scratch;
    int visits = m->rows * m->router->top_k;
    size_t scores = (size_t)m->rows * m->score_stride,
           parties = m->router->experts + visits / ROW_BLOCK;
    if (parties * m->down.groups > INT32_MAX ||
        !reserve_codes(&scratch[0], visits, &m->run->op->matrix, m->gate_up.groups, &m->input) ||
        !reserve_codes(&scratch[1], visits, &m->run->op->down, m->down.groups, &m->gated) ||
        !scratch_reserve(&scratch[2], scores * sizeof(float) +
                                          visits * (sizeof(Choice) + sizeof(Visit)) +
                                          parties * sizeof(Party)))
        return false;
    m->scores = scratch[2].data;
    m->choices = (Choice *)(m->scores + scores);
    m->visits = (Visit *)(m->choices + visits);
    m->parties = (Party *)(m->visits + visits);
    return true;
}

bool run_experts(const Run *run) {
    const Op *op = run->op;
    Pool *pool = run->plan->pool;
    Mixture m = {.run = run,
                 .router = &op->router,
                 .rows = run->output.count,
                 .score_stride = round_up(op->router.experts, ROUTER_PANEL),
                 .gate_up = unpacked(&op->matrix, run->inputs[0].width),
                 .down = unpacked(&op->down, op->matrix.outputs / 2)};
    if (!reserve_memory(&m)) return false;
    int row_tasks = ceil_div(m.rows, ROUTE_ROWS);
    pool_run(pool, score_rows, &m, row_tasks * (m.score_stride / ROUTER_PANEL));
    pool_run(pool, choose_experts, &m, row_tasks);
    sort_visits(&m);
    /* A sum of squares has one task, which takes the rows in order. */
    m.quantize_rows =
        m.input.squares ? m.rows : min_int(ceil_div(m.rows, pool_size(pool)), QUANTIZE_ROWS);
    pool_run(pool, quantize_visits, &m, ceil_div(m.rows, m.quantize_rows));
    pool_run(pool, compute_hidden, &m, m.num_parties * m.down.groups);

    /* Few rows' hidden layers stay in the cache anyway, and small tasks end more evenly. */
    int most = min_int(min_int(2 * m.rows, MAX_TASK_PANELS),
                       m.down.panels / (TASKS_PER_THREAD * pool_size(pool)));
    m.task_panels = max_int(most, 1);
    pool_run(pool, add_outputs, &m, ceil_div(m.down.panels, m.task_panels));
    return true;
}
