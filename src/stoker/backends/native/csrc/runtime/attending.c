/* Paged attention, divided among the threads by sequence, KV head, query rows and span of keys. */
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "run.h"

enum {
    TASK_ROWS = 96,            /* query rows that share one pass over a KV head */
    TASKS_PER_THREAD = 8,      /* with fewer than this, long contexts are divided by span, */
    MAX_SPLIT_BYTES = 16 << 20 /* unless the partial results would take more than this */
};

/* Query rows of one sequence and KV head. They are numbered token by token, then head by head. */
typedef struct {
    int sequence, kv_head, first_row, rows, first_span, spans;
    /* When divided, each span is a task of its own, and whichever ends last merges them. */
    bool is_divided;
    int span;
    size_t first_partial;
    atomic_int unfinished; /* counted in the first span's task */
} AttentionTask;

typedef struct {
    const Run *run;
    const Cache *cache;
    const int32_t *block_ids; /* of the cache's kind */
    size_t block_bytes;
    Heads queries;
    int padded, group_size;
    size_t thread_bytes;
    AttentionTask *tasks;
    size_t num_tasks;
    float *split_partials;
} Attention;

static uint8_t *head_pages(const Attention *a, int kv_head) {
    return (uint8_t *)a->run->step->pools[cache_kind(a->cache)].data + a->cache->offset +
           kv_head * page_bytes(a->padded);
}

static void cache_sequence(void *context, int task, int thread) {
    (void)thread;
    const Attention *a = context;
    const Step *step = a->run->step;
    const Rows *keys = &a->run->inputs[1], *values = &a->run->inputs[2];
    Heads key_heads = heads_of(a->run, 1);
    HeadRecipe recipes[] = {key_heads.recipe, heads_of(a->run, 2).recipe};
    int sequence = task / a->cache->kv_heads, kv_head = task % a->cache->kv_heads;
    const int32_t *block_ids = a->block_ids + step->block_starts.data[sequence];
    int position = step->past_lens.data[sequence];
    for (int token = step->token_starts.data[sequence];
         token < step->token_starts.data[sequence + 1]; token++, position++) {
        const float *key = row_at(keys, token) + kv_head * a->cache->head_size;
        const float *value = row_at(values, token) + kv_head * a->cache->head_size;
        prefetch_floats(key, 4 * keys->stride, a->cache->head_size);
        prefetch_floats(value, 4 * values->stride, a->cache->head_size);
        Page *page =
            (Page *)(head_pages(a, kv_head) + block_ids[position / BLOCK] * a->block_bytes);
        a->run->plan->kernels->cache_token(recipes, key, value, angles_at(&key_heads, token), page,
                                           position % BLOCK);
    }
}

static int token_of(const Attention *a, const AttentionTask *task, int row) {
    return a->run->step->token_starts.data[task->sequence] +
           (task->first_row + row) / a->group_size;
}

static int head_number(const Attention *a, const AttentionTask *task, int row) {
    return task->kv_head * a->group_size + (task->first_row + row) % a->group_size;
}

/* Where a row's head is, among the queries and in the output alike. */
static float *head_of(const Attention *a, const AttentionTask *task, int row, const Rows *rows) {
    return row_at(rows, token_of(a, task, row)) + head_number(a, task, row) * a->cache->head_size;
}

/* From the start of a span to the last key that the task's rows see. */
static PageTable page_table(const Attention *a, const AttentionTask *task, int span) {
    const Step *step = a->run->step;
    int first = span * (KEY_SPAN / BLOCK);
    int last_key =
        step->past_lens.data[task->sequence] + (task->first_row + task->rows - 1) / a->group_size;
    const int32_t *block_ids = a->block_ids + step->block_starts.data[task->sequence];
    return (PageTable){head_pages(a, task->kv_head), block_ids + first,
                       last_key / BLOCK + 1 - first};
}

static QueryRows prepare_queries(const Attention *a, const AttentionTask *task, int16_t *codes,
                                 float *scales) {
    const Run *run = a->run;
    for (int row = 0; row < task->rows; row++) {
        const float *angles = angles_at(&a->queries, token_of(a, task, row));
        const float *head = head_of(a, task, row, &run->inputs[0]);
        prefetch_floats(head, 2 * run->inputs[0].stride, a->cache->head_size);
        prefetch_floats(head_of(a, task, row, &run->output), 0, a->cache->head_size);
        float scale = run->plan->kernels->prepare_query(&a->queries.recipe, head, angles,
                                                        codes + row * a->padded);
        scales[row] = scale * run->op->scale * 1.44269504f; /* log2(e) */
    }
    return (QueryRows){
        .queries = codes,
        .query_scales = scales,
        .rows = task->rows,
        .first_row = task->first_row,
        .group_size = a->group_size,
        .first_position = run->step->past_lens.data[task->sequence],
        .padded = a->padded,
        .window = a->cache->window,
        .pages = page_table(a, task, 0),
        .following = task + 1 < a->tasks + a->num_tasks
                         ? page_table(a, task + 1, task[1].first_span + task[1].span)
                         : (PageTable){0},
        .block_bytes = a->block_bytes,
    };
}

static void merge_rows(const Attention *a, int rows, float *into, float *next) {
    for (int row = 0; row < rows; row++)
        a->run->plan->kernels->merge_partial(partial_at(into, row, a->padded),
                                             partial_at(next, row, a->padded), a->padded);
}

/* Spans are merged in order whether or not the task is divided, so the bits are the same. */
static void attend(void *context, int index, int thread) {
    const Attention *a = context;
    const Plan *plan = a->run->plan;
    AttentionTask *task = &a->tasks[index];
    float *total = (float *)((uint8_t *)plan->thread_memory.data + thread * a->thread_bytes);
    float *next = (float *)partial_at(total, TASK_ROWS, a->padded), scales[TASK_ROWS];
    QueryRows queries =
        prepare_queries(a, task, (int16_t *)partial_at(next, TASK_ROWS, a->padded), scales);

    if (task->is_divided) {
        total = (float *)partial_at(a->split_partials, task->first_partial, a->padded);
        next = (float *)partial_at(total, (size_t)task->span * task->rows, a->padded);
        plan->kernels->attend_span(&queries, task->first_span + task->span, next);
        if (atomic_fetch_sub(&(task - task->span)->unfinished, 1) > 1) return;
        for (int span = 1; span < task->spans; span++)
            merge_rows(a, task->rows, total,
                       (float *)partial_at(total, (size_t)span * task->rows, a->padded));
    } else {
        for (int span = 0; span < task->spans; span++) {
            plan->kernels->attend_span(&queries, task->first_span + span, span ? next : total);
            if (span) merge_rows(a, task->rows, total, next);
        }
    }
    const float *sinks = a->run->op->sinks.data;
    for (int row = 0; row < task->rows; row++)
        plan->kernels->finish_partial(partial_at(total, row, a->padded),
                                      sinks ? sinks[head_number(a, task, row)] : -INFINITY,
                                      a->cache->head_size, head_of(a, task, row, &a->run->output));
}

typedef struct {
    size_t tasks, partials;
} TaskCount;

/* Only counts, if `tasks` is NULL. */
static TaskCount list_tasks(const Attention *a, bool divide, AttentionTask *tasks) {
    const Step *step = a->run->step;
    TaskCount count = {0, 0};
    for (int sequence = 0; sequence < (int)step->past_lens.count; sequence++) {
        int past = step->past_lens.data[sequence], window = a->cache->window;
        int rows = (step->token_starts.data[sequence + 1] - step->token_starts.data[sequence]) *
                   a->group_size;
        for (int kv_head = 0; kv_head < a->cache->kv_heads; kv_head++)
            for (int first = 0; first < rows; first += TASK_ROWS) {
                AttentionTask task = {.sequence = sequence,
                                      .kv_head = kv_head,
                                      .first_row = first,
                                      .rows = min_int(TASK_ROWS, rows - first),
                                      .first_partial = count.partials};
                int first_key = window ? max_int(past + first / a->group_size - window + 1, 0) : 0;
                int last_key = past + (first + task.rows - 1) / a->group_size;
                task.first_span = first_key / KEY_SPAN;
                task.spans = last_key / KEY_SPAN - task.first_span + 1;
                task.is_divided = divide && task.spans > 1;
                atomic_init(&task.unfinished, task.spans);
                for (; task.span < (task.is_divided ? task.spans : 1); task.span++, count.tasks++)
                    if (tasks) memcpy(&tasks[count.tasks], &task, sizeof task);
                if (task.is_divided) count.partials += (size_t)task.spans * task.rows;
            }
    }
    return count;
}

bool run_attention(const Run *run) {
    Plan *plan = run->plan;
    const Cache *cache = &plan->caches[run->op->cache];
    Attention a = {.run = run,
                   .cache = cache,
                   .block_ids =
                       (cache->window ? run->step->window_block_ids : run->step->block_ids).data,
                   .block_bytes = plan->block_bytes[cache_kind(cache)],
                   .queries = heads_of(run, 0),
                   .padded = padded_head(cache->head_size),
                   .group_size = run->output.width / cache->head_size / cache->kv_heads};
    size_t partial_bytes = sizeof(float) * (PARTIAL_EXTRA + a.padded),
           threads = pool_size(plan->pool);
    a.thread_bytes = TASK_ROWS * (2 * partial_bytes + sizeof(int16_t) * a.padded);

    bool divide = threads > 1 && list_tasks(&a, false, NULL).tasks < TASKS_PER_THREAD * threads;
    divide = divide && list_tasks(&a, true, NULL).partials * partial_bytes <= MAX_SPLIT_BYTES;
    TaskCount count = list_tasks(&a, divide, NULL);
    if (count.tasks > INT32_MAX ||
        !scratch_reserve(&plan->thread_memory, threads * a.thread_bytes) ||
        !scratch_reserve(&plan->scratch[0], count.tasks * sizeof(AttentionTask)) ||
        !scratch_reserve(&plan->scratch[1], count.partials * partial_bytes))
        return false;
    a.tasks = plan->scratch[0].data;
    a.split_partials = plan->scratch[1].data;
    a.num_tasks = list_tasks(&a, divide, a.tasks).tasks;

    if (run->op->num_inputs > 1)
        pool_run(plan->pool, cache_sequence, &a, (int)run->step->past_lens.count * cache->kv_heads);
    pool_run(plan->pool, attend, &a, (int)count.tasks);
    return true;
}
