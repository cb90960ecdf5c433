/* Paged attention, divided among the threads by sequences, KV head, query rows and span of keys. */
#include "attending.h"

#include <stdlib.h>
#include <string.h>

enum {
    TASKS_PER_THREAD = 8,       /* with fewer than this, long contexts are divided by span, */
    MAX_SPLIT_BYTES = 16 << 20, /* unless the partial results would take more than this */
    LEAST_SHARED = 4            /* sequences go together if they share one in so many keys */
};

/* Some of one member's new blocks, in one KV head. */
static void write_cache(void *context, int task, int thread) {
    (void)thread;
    const Attention *a = context;
    const Rows *keys = &a->run->inputs[1], *values = &a->run->inputs[2];
    Heads key_heads = heads_of(a->run, 1);
    HeadRecipe recipes[] = {key_heads.recipe, heads_of(a->run, 2).recipe};
    int part = task % a->write_parts, kv_head = task / a->write_parts % a->cache->kv_heads;
    const Member *member = &a->members[task / a->write_parts / a->cache->kv_heads];
    int first_block = member->past / BLOCK, size = a->cache->head_size;
    Range blocks = share_of(ceil_div(member->length, BLOCK) - first_block, part, a->write_parts);
    int end = min_int((first_block + blocks.end) * BLOCK, member->length);
    for (int at = max_int((first_block + blocks.first) * BLOCK, member->past); at < end; at++) {
        int token = member->first_token + at - member->past;
        const float *key = row_at(keys, token) + kv_head * size;
        const float *value = row_at(values, token) + kv_head * size;
        prefetch_floats(key, 4 * keys->stride, size);
        prefetch_floats(value, 4 * values->stride, size);
        a->run->plan->kernels->cache_token(recipes, key, value, angles_at(&key_heads, token),
                                           a->cache->element_bytes,
                                           page_at(a, member, kv_head, at / BLOCK), at % BLOCK);
    }
}

static int common_blocks(const Member *one, const Member *other) {
    int count = 0, most = min_int(one->past, other->past) / BLOCK;
    while (count < most && one->block_ids[count] == other->block_ids[count]) count++;
    return count;
}

static int compare_blocks(const void *left, const void *right) {
    const Member *one = left, *other = right;
    int at = common_blocks(one, other);
    /* A table that has ended comes first. */
    int32_t own = at < one->past / BLOCK ? one->block_ids[at] : -1;
    int32_t others = at < other->past / BLOCK ? other->block_ids[at] : -1;
    return own != others ? (own > others) - (own < others) : one->first_token - other->first_token;
}

static void list_members(Attention *a) {
    const Step *step = a->run->step;
    const int32_t *block_ids = (a->cache->window ? step->window_block_ids : step->block_ids).data;
    for (int i = 0; i < a->num_members; i++) {
        const int32_t *starts = step->token_starts.data + i;
        int past = step->past_lens.data[i];
        a->members[i] = (Member){block_ids + step->block_starts.data[i], starts[0], past,
                                 past + starts[1] - starts[0]};
    }
    if (!a->cache->window) qsort(a->members, a->num_members, sizeof(Member), compare_blocks);
}

static bool go_together(const Attention *a, const Member *one, const Member *next) {
    int shared = a->cache->window ? 0 : common_blocks(one, next) * BLOCK;
    return shared >= KEY_TILE && shared >= max_int(one->length, next->length) / LEAST_SHARED;
}

typedef struct {
    int task_rows;
    bool by_span;
} Division;

typedef struct {
    size_t tasks, partials;
} TaskCount;

/* Gives the task the rows that follow its first, up to `end`. Returns where the next one starts. */
static AttentionTask take_rows(const Attention *a, AttentionTask *task, const Member *end,
                               int most) {
    AttentionTask next = {
        .member = task->member, .kv_head = task->kv_head, .first_row = task->first_row};
    int position = task->member->past + task->first_row / a->group_size, last_key = 0;
    while (next.member < end && task->rows < most) {
        int count = min_int(member_rows(a, next.member) - next.first_row, most - task->rows);
        task->rows += count, next.first_row += count;
        int last = (next.first_row - 1) / a->group_size;
        last += lookahead(a->run, next.member->first_token + last);
        last_key = max_int(last_key, next.member->past + last);
        if (next.first_row == member_rows(a, next.member)) next.member++, next.first_row = 0;
    }
    task->first_span = first_visible(position, a->cache->window) / KEY_SPAN;
    task->spans = last_key / KEY_SPAN - task->first_span + 1;
    return next;
}

/* Only counts, if `tasks` is NULL. */
static TaskCount list_tasks(const Attention *a, Division division, AttentionTask *tasks) {
    TaskCount count = {0, 0};
    const Member *last = a->members + a->num_members - 1;
    for (const Member *first = a->members, *end; first <= last; first = end) {
        for (end = first + 1; end <= last && go_together(a, end - 1, end);) end++;
        for (int kv_head = 0; kv_head < a->cache->kv_heads; kv_head++)
            for (AttentionTask task = {.member = first, .kv_head = kv_head}; task.member < end;) {
                AttentionTask next = take_rows(a, &task, end, division.task_rows);
                task.is_divided = division.by_span && task.spans > 1;
                task.first_partial = count.partials;
                atomic_init(&task.unfinished, task.spans);
                for (; task.span < (task.is_divided ? task.spans : 1); task.span++, count.tasks++)
                    if (tasks) memcpy(&tasks[count.tasks], &task, sizeof task);
                if (task.is_divided) count.partials += (size_t)task.spans * task.rows;
                memcpy(&task, &next, sizeof task);
            }
    }
    return count;
}

/* By span if that is needed, and then into fewer rows, until every thread has a task. */
static Division choose_division(const Attention *a, size_t threads, size_t partial_bytes) {
    Division division = {TASK_ROWS, false};
    if (threads == 1 || list_tasks(a, division, NULL).tasks >= TASKS_PER_THREAD * threads)
        return division;
    division.by_span = list_tasks(a, (Division){TASK_ROWS, true}, NULL).partials * partial_bytes <=
                       MAX_SPLIT_BYTES;
    while (division.task_rows > 1 && list_tasks(a, division, NULL).tasks < threads)
        division.task_rows /= 2;
    return division;
}

bool run_attention(const Run *run) {
    Plan *plan = run->plan;
    const Cache *cache = &plan->caches[run->op->cache];
    Attention a = {.run = run,
                   .cache = cache,
                   .block_bytes = plan->block_bytes[cache_kind(cache)],
                   .queries = heads_of(run, 0),
                   .padded = padded_head(cache->head_size),
                   .group_size = run->output.width / cache->head_size / cache->kv_heads,
                   .num_members = (int)run->step->past_lens.count};
    if (!scratch_reserve(&plan->scratch[2], a.num_members * sizeof(Member))) return false;
    a.members = plan->scratch[2].data;
    list_members(&a);

    int threads = pool_size(plan->pool), heads = a.num_members * cache->kv_heads;
    size_t partial_bytes = sizeof(float) * (PARTIAL_EXTRA + a.padded);
    a.thread_bytes = TASK_ROWS * (2 * partial_bytes + sizeof(int16_t) * a.padded);
    Division division = choose_division(&a, threads, partial_bytes);
    TaskCount count = list_tasks(&a, division, NULL);
    if (count.tasks > INT32_MAX ||
        !scratch_reserve(&plan->thread_memory, threads * a.thread_bytes) ||
        !scratch_reserve(&plan->scratch[0], count.tasks * sizeof(AttentionTask)) ||
        !scratch_reserve(&plan->scratch[1], count.partials * partial_bytes))
        return false;
    a.tasks = plan->scratch[0].data;
    a.split_partials = plan->scratch[1].data;
    a.num_tasks = list_tasks(&a, division, a.tasks).tasks;

    a.write_parts = min_int(ceil_div(2 * threads, heads), ceil_div(run->output.count, BLOCK));
    if (run->op->num_inputs > 1) pool_run(plan->pool, write_cache, &a, heads * a.write_parts);
    pool_run(plan->pool, attend, &a, (int)count.tasks);
    return true;
}
