/* Paged attention, divided among the threads by sequence, KV head, query rows and span of keys. */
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
    const AttentionSettings *settings;
    HeadRecipe query, key;
    Rows angles;
    int padded, group_size;
    size_t thread_bytes;
    AttentionTask *tasks;
    size_t num_tasks;
} Attention;

static uint8_t *head_pages(const Attention *a, int kv_head) {
    return (uint8_t *)a->run->step->cache.data + a->settings->cache_offset +
           kv_head * page_bytes(a->padded);
}

static const float *angles_of(const Attention *a, int token) {
    return a->key.rotary_half ? row_at(&a->angles, token) : NULL;
}

/* Rows are too far apart for the CPU to see the next coming. */
static void prefetch_head(const Attention *a, const float *head, int tokens_ahead) {
    uintptr_t ahead = (uintptr_t)head + sizeof(float) * tokens_ahead * a->run->input.stride;
    for (int i = 0; i < a->settings->head_size; i += 16)
        __builtin_prefetch((const float *)ahead + i);
}

static void cache_sequence(void *context, int task, int thread) {
    (void)thread;
    const Attention *a = context;
    const Step *step = a->run->step;
    const AttentionSettings *s = a->settings;
    int sequence = task / s->kv_heads, kv_head = task % s->kv_heads;
    const int32_t *block_ids = step->block_ids.data + step->block_starts.data[sequence];
    int position = step->past_lens.data[sequence];
    for (int token = step->token_starts.data[sequence];
         token < step->token_starts.data[sequence + 1]; token++, position++) {
        const float *key = row_at(&a->run->input, token) + (s->heads + kv_head) * s->head_size;
        const float *value = key + s->kv_heads * s->head_size;
        prefetch_head(a, key, 4);
        prefetch_head(a, value, 4);
        Page *page = (Page *)(head_pages(a, kv_head) +
                              block_ids[position / BLOCK] * a->run->plan->block_bytes);
        a->run->plan->kernels->cache_token(&a->key, key, value, angles_of(a, token), page,
                                           position % BLOCK);
    }
}

static int token_of(const Attention *a, const AttentionTask *task, int row) {
    return a->run->step->token_starts.data[task->sequence] +
           (task->first_row + row) / a->group_size;
}

/* Where a row's head is, among the queries and in the output alike. */
static float *head_of(const Attention *a, const AttentionTask *task, int row, const Rows *rows) {
    int head = task->kv_head * a->group_size + (task->first_row + row) % a->group_size;
    return row_at(rows, token_of(a, task, row)) + head * a->settings->head_size;
}

/* From the start of a span to the last key that the task's rows see. */
static PageTable page_table(const Attention *a, const AttentionTask *task, int span) {
    const Step *step = a->run->step;
    int first = span * (KEY_SPAN / BLOCK);
    int last_key =
        step->past_lens.data[task->sequence] + (task->first_row + task->rows - 1) / a->group_size;
    const int32_t *block_ids = step->block_ids.data + step->block_starts.data[task->sequence];
    return (PageTable){head_pages(a, task->kv_head), block_ids + first,
                       last_key / BLOCK + 1 - first};
}

static QueryRows prepare_queries(const Attention *a, const AttentionTask *task, int16_t *codes,
                                 float *scales) {
    const Run *run = a->run;
    for (int row = 0; row < task->rows; row++) {
        const float *angles = angles_of(a, token_of(a, task, row));
        const float *head = head_of(a, task, row, &run->input);
        prefetch_head(a, head, 2);
        prefetch_head(a, head_of(a, task, row, &run->output), 0);
        float scale =
            run->plan->kernels->prepare_query(&a->query, head, angles, codes + row * a->padded);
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
        .window = a->settings->window,
        .pages = page_table(a, task, 0),
        .following = task + 1 < a->tasks + a->num_tasks
                         ? page_table(a, task + 1, task[1].first_span + task[1].span)
                         : (PageTable){0},
        .block_bytes = run->plan->block_bytes,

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
        total = (float *)partial_at(plan->split_partials.data, task->first_partial, a->padded);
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
    for (int row = 0; row < task->rows; row++)
        plan->kernels->finish_partial(partial_at(total, row, a->padded), a->settings->head_size,
                                      head_of(a, task, row, &a->run->output));
}

typedef struct {
    size_t tasks, partials;
} TaskCount;

/* Only counts, if `tasks` is NULL. */
static TaskCount list_tasks(const Attention *a, bool divide, AttentionTask *tasks) {
    const Step *step = a->run->step;
    TaskCount count = {0, 0};
    for (int sequence = 0; sequence < (int)step->past_lens.count; sequence++) {
        int past = step->past_lens.data[sequence], window = a->settings->window;
        int rows = (step->token_starts.data[sequence + 1] - step->token_starts.data[sequence]) *
                   a->group_size;
        for (int kv_head = 0; kv_head < a->settings->kv_heads; kv_head++)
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
    const AttentionSettings *s = &run->op->attention;
    Attention a = {.run = run,
                   .settings = s,
                   .padded = padded_head(s->head_size),
                   .group_size = s->heads / s->kv_heads};
    if (s->angles != NO_BUFFER) a.angles = buffer_rows(plan, run->step, s->angles);
    a.query = (HeadRecipe){s->head_size, s->query_norm.weight.data, s->query_norm.eps,
                           a.angles.width / 2};
    a.key =
        (HeadRecipe){s->head_size, s->key_norm.weight.data, s->key_norm.eps, a.angles.width / 2};
    size_t partial_bytes = sizeof(float) * (PARTIAL_EXTRA + a.padded),
           threads = pool_size(plan->pool);
    a.thread_bytes = TASK_ROWS * (2 * partial_bytes + sizeof(int16_t) * a.padded);

    bool divide = threads > 1 && list_tasks(&a, false, NULL).tasks < TASKS_PER_THREAD * threads;
    divide = divide && list_tasks(&a, true, NULL).partials * partial_bytes <= MAX_SPLIT_BYTES;
    TaskCount count = list_tasks(&a, divide, NULL);
    if (count.tasks > INT32_MAX ||
        !scratch_reserve(&plan->thread_memory, threads * a.thread_bytes) ||
        !scratch_reserve(&plan->attention_tasks, count.tasks * sizeof(AttentionTask)) ||
        !scratch_reserve(&plan->split_partials, count.partials * partial_bytes))
        return false;
    a.tasks = plan->attention_tasks.data;
    a.num_tasks = list_tasks(&a, divide, a.tasks).tasks;

    pool_run(plan->pool, cache_sequence, &a, (int)run->step->past_lens.count * s->kv_heads);
    pool_run(plan->pool, attend, &a, (int)count.tasks);
    return true;
}
