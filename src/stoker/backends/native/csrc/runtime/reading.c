/* One task of attention. Rows of different sequences read a tile together where they share its
 * blocks, and pages are fetched a little before they are read. */
#include <math.h>
#include <string.h>

#include "attending.h"

enum { PAGES_AHEAD = 4 };

/* A task's rows, and the keys that it covers. */
typedef struct {
    const Attention *a;
    const AttentionTask *task;
    const Member *members[TASK_ROWS];
    int positions[TASK_ROWS], last_keys[TASK_ROWS], heads[TASK_ROWS];
    int member_ends[TASK_ROWS];        /* the row after the last of the same member */
    const uint32_t *chosen[TASK_ROWS]; /* if attention is sparse */
    Range keys;
} Readers;

/* Some of those rows, and the blocks of one tile that they see. */
typedef struct {
    int first_key;
    Range rows, blocks;
} Reading;

static int token_of(const Readers *r, int row) {
    return r->members[row]->first_token + r->positions[row] - r->members[row]->past;
}

static bool is_sparse(const Run *run) { return run->op->is_sparse && run->plan->chosen_stride; }

static void list_readers(Readers *r) {
    const AttentionTask *task = r->task;
    const Member *member = task->member;
    int group_size = r->a->group_size;
    for (int row = 0, own = task->first_row; row < task->rows; member++, own = 0) {
        int end = min_int(task->rows, row + member_rows(r->a, member) - own);
        for (; row < end; row++, own++) {
            r->members[row] = member, r->member_ends[row] = end;
            r->positions[row] = member->past + own / group_size;
            r->last_keys[row] = r->positions[row] + lookahead(r->a->run, token_of(r, row));
            r->heads[row] = task->kv_head * group_size + own % group_size;
        }
    }
    const Plan *plan = r->a->run->plan;
    for (int row = 0; row < task->rows && is_sparse(r->a->run); row++)
        r->chosen[row] =
            (uint32_t *)plan->chosen_keys.data + token_of(r, row) * plan->chosen_stride;
    int first_span = task->first_span + task->span;
    r->keys = (Range){first_span * KEY_SPAN,
                      (first_span + (task->is_divided ? 1 : task->spans)) * KEY_SPAN};
}

/* Where a row's head is, among the queries and in the output alike. */
static float *head_of(const Readers *r, int row, const Rows *rows) {
    return row_at(rows, token_of(r, row)) + r->heads[row] * r->a->cache->head_size;
}

static bool share_tile(const Member *one, const Member *other, int first_key) {
    return min_int(one->past, other->past) >= first_key + KEY_TILE &&
           !memcmp(one->block_ids + first_key / BLOCK, other->block_ids + first_key / BLOCK,
                   TILE_BLOCKS * sizeof(int32_t));
}

/* Tile by tile, and then by rows. False after the last. */
static bool advance(const Readers *r, Reading *reading) {
    int rows = r->task->rows;
    for (int key = reading->first_key, first = reading->rows.end; key < r->keys.end;
         key += KEY_TILE, first = 0)
        for (int end; first < rows; first = end) {
            end = r->member_ends[first];
            while (end < rows && share_tile(r->members[first], r->members[end], key))
                end = r->member_ends[end];
            int earliest = max_int(first_visible(r->positions[first], r->a->cache->window), key);
            int latest = min_int(r->last_keys[end - 1], key + KEY_TILE - 1);
            if (earliest > latest) continue;
            *reading = (Reading){key, {first, end}, {earliest / BLOCK, latest / BLOCK + 1}};
            return true;
        }
    return false;
}

/* Goes through the pages that a task reads, and then the first of the next task's. */
typedef struct {
    Reading reading;
    const Member *member;
    const AttentionTask *task;
} Lookahead;

static const Page *next_page(const Readers *r, Lookahead *ahead) {
    const Attention *a = r->a;
    Range *blocks = &ahead->reading.blocks;
    if (blocks->first >= blocks->end) {
        if (ahead->task != r->task) return NULL;
        if (advance(r, &ahead->reading)) {
            ahead->member = r->members[ahead->reading.rows.first];
        } else if (++ahead->task < a->tasks + a->num_tasks) {
            const AttentionTask *task = ahead->task;
            ahead->member = task->member;
            int earliest = max_int(first_visible(task->member->past, a->cache->window),
                                   (task->first_span + task->span) * KEY_SPAN);
            *blocks = (Range){earliest / BLOCK, ceil_div(task->member->length, BLOCK)};
        }
        if (blocks->first >= blocks->end) return NULL;
    }
    return page_at(a, ahead->member, ahead->task->kv_head, blocks->first++);
}

static void prepare_queries(const Readers *r, int16_t *codes, float *scales) {
    const Attention *a = r->a;
    const Run *run = a->run;
    for (int row = 0; row < r->task->rows; row++) {
        const float *head = head_of(r, row, &run->inputs[0]);
        prefetch_floats(head, 2 * run->inputs[0].stride, a->cache->head_size);
        prefetch_floats(head_of(r, row, &run->output), 0, a->cache->head_size);
        float scale = run->plan->kernels->prepare_query(
            &a->queries.recipe, head, angles_at(&a->queries, token_of(r, row)),
            a->cache->element_bytes, codes + row * a->padded);
        scales[row] = scale * run->op->scale * 1.44269504f; /* log2(e) */
    }
}

static void read_tile(const Readers *r, const Reading *reading, Lookahead *ahead,
                      const int16_t *codes, const float *scales, float *partials) {
    const Attention *a = r->a;
    int first = reading->rows.first;
    QueryRows queries = {.queries = codes + first * a->padded,
                         .query_scales = scales + first,
                         .positions = r->positions + first,
                         .last_keys = r->last_keys + first,
                         .chosen = is_sparse(a->run) ? r->chosen + first : NULL,
                         .rows = reading->rows.end - first,
                         .padded = a->padded,
                         .element_bytes = a->cache->element_bytes,
                         .window = a->cache->window,
                         .first_key = reading->first_key};
    for (int block = reading->blocks.first; block < reading->blocks.end; block++) {
        queries.pages[block % TILE_BLOCKS] = page_at(a, r->members[first], r->task->kv_head, block);
        queries.upcoming[block % TILE_BLOCKS] = next_page(r, ahead);
    }
    a->run->plan->kernels->attend_tile(&queries, (float *)partial_at(partials, first, a->padded));
}

static void clear_rows(const Attention *a, int rows, float *partials) {
    memset(partials, 0, sizeof(float) * rows * (PARTIAL_EXTRA + a->padded));
    for (int row = 0; row < rows; row++) partial_at(partials, row, a->padded)->exponent = -INFINITY;
}

static void merge_rows(const Attention *a, int rows, float *into, float *next) {
    for (int row = 0; row < rows; row++)
        a->run->plan->kernels->merge_partial(partial_at(into, row, a->padded),
                                             partial_at(next, row, a->padded), a->padded);
}

/* Spans are merged in order whether or not the task is divided, so the bits are the same. */
void attend(void *context, int index, int thread) {
    const Attention *a = context;
    const Plan *plan = a->run->plan;
    AttentionTask *task = &a->tasks[index];
    int rows = task->rows;
    float *total = (float *)((uint8_t *)plan->thread_memory.data + thread * a->thread_bytes);
    float *next = (float *)partial_at(total, TASK_ROWS, a->padded), scales[TASK_ROWS];
    int16_t *codes = (int16_t *)partial_at(next, TASK_ROWS, a->padded);
    if (task->is_divided)
        total = (float *)partial_at(a->split_partials,
                                    task->first_partial + (size_t)task->span * rows, a->padded);
    Readers r;
    r.a = a, r.task = task;
    list_readers(&r);
    prepare_queries(&r, codes, scales);

    Reading reading = {.first_key = r.keys.first};
    Lookahead ahead = {reading, NULL, task};
    for (int page = 0; page < PAGES_AHEAD; page++) next_page(&r, &ahead);
    bool has_more = advance(&r, &reading);
    for (int key = r.keys.first; key < r.keys.end; key += KEY_SPAN) {
        float *partials = key == r.keys.first ? total : next;
        clear_rows(a, rows, partials);
        for (; has_more && reading.first_key < key + KEY_SPAN; has_more = advance(&r, &reading))
            read_tile(&r, &reading, &ahead, codes, scales, partials);
        if (partials == next) merge_rows(a, rows, total, next);
    }
    if (task->is_divided) {
        if (atomic_fetch_sub(&(task - task->span)->unfinished, 1) > 1) return;
        total = (float *)partial_at(a->split_partials, task->first_partial, a->padded);
        for (int span = 1; span < task->spans; span++)
            merge_rows(a, rows, total, (float *)partial_at(total, (size_t)span * rows, a->padded));
    }
    const float *sinks = a->run->op->sinks.data;
    for (int row = 0; row < rows; row++)
        plan->kernels->finish_partial(partial_at(total, row, a->padded),
                                      sinks ? sinks[r.heads[row]] : -INFINITY, a->cache->head_size,
                                      a->cache->element_bytes, head_of(&r, row, &a->run->output));
}
