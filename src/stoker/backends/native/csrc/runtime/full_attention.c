/* An encoder's attention. Sequences lie end to end with no padding, and nothing outlasts a task:
 * each makes its own pages of one KV head, and takes some of the query rows through them. */
#include <math.h>
#include <string.h>

#include "attending.h"

typedef struct {
    const Run *run;
    Heads heads[MAX_INPUTS];
    int size, padded, kv_heads, group_size, parts;
    size_t thread_bytes;
} FullAttention;

/* One sequence's KV head. Its query rows go token by token, then head by head. */
typedef struct {
    int first_token, length, kv_head;
    uint8_t *pages;
} Keys;

static Page *page_of(const FullAttention *a, const Keys *keys, int block) {
    return (Page *)(keys->pages + block * page_bytes(a->padded, sizeof(int16_t)));
}

/* The keys that the tokens at these positions see. */
static Range keys_seen(const Op *op, const Keys *keys, int first, int last) {
    return (Range){max_int(first - op->radius, 0), min_int(last + op->radius + 1, keys->length)};
}

static void write_pages(const FullAttention *a, const Keys *keys, Range seen) {
    const Run *run = a->run;
    HeadRecipe recipes[] = {a->heads[1].recipe, a->heads[2].recipe};
    for (int at = seen.first / 2 * 2; at < seen.end; at++) { /* slots are written in pairs */
        int token = keys->first_token + at;
        const float *key = row_at(&run->inputs[1], token) + keys->kv_head * a->size;
        const float *value = row_at(&run->inputs[2], token) + keys->kv_head * a->size;
        prefetch_floats(key, 4 * run->inputs[1].stride, a->size);
        prefetch_floats(value, 4 * run->inputs[2].stride, a->size);
        run->plan->kernels->cache_token(recipes, key, value, angles_at(&a->heads[1], token),
                                        sizeof(int16_t), page_of(a, keys, at / BLOCK), at % BLOCK);
    }
}

static void attend_rows(const FullAttention *a, const Keys *keys, Range rows, float *partials) {
    const Run *run = a->run;
    const Op *op = run->op;
    int count = rows.end - rows.first, positions[TASK_ROWS], last_keys[TASK_ROWS];
    size_t places[TASK_ROWS]; /* of each row's head, within its token's row */
    int16_t *codes = (int16_t *)partial_at(partials, TASK_ROWS, a->padded);
    float scales[TASK_ROWS];
    const float *biases[TASK_ROWS];
    memset(partials, 0, sizeof(float) * count * (PARTIAL_EXTRA + a->padded));
    for (int row = 0; row < count; row++) {
        int head = keys->kv_head * a->group_size + (rows.first + row) % a->group_size;
        int token = keys->first_token + (positions[row] = (rows.first + row) / a->group_size);
        const float *query = row_at(&run->inputs[0], token) + (places[row] = head * a->size);
        prefetch_floats(query, 4 * run->inputs[0].stride, a->size);
        prefetch_floats(row_at(&run->output, token), places[row], a->size);
        scales[row] = op->scale * 1.44269504f * /* log2(e) */
                      run->plan->kernels->prepare_query(&a->heads[0].recipe, query,
                                                        angles_at(&a->heads[0], token),
                                                        sizeof(int16_t), codes + row * a->padded);
        last_keys[row] = min_int(positions[row] + op->radius, keys->length - 1);
        partial_at(partials, row, a->padded)->exponent = -INFINITY;
        if (op->biases.data)
            biases[row] = (float *)op->biases.data + head * bias_stride(op->max_length) +
                          op->max_length - positions[row];
    }
    QueryRows queries = {.queries = codes,
                         .query_scales = scales,
                         .positions = positions,
                         .last_keys = last_keys,
                         .biases = op->biases.data ? biases : NULL,
                         .rows = count,
                         .padded = a->padded,
                         .element_bytes = sizeof(int16_t),
                         .window = op->radius + 1};
    Range seen = keys_seen(op, keys, positions[0], positions[count - 1]);
    for (int key = seen.first / KEY_TILE * KEY_TILE; key < seen.end; key += KEY_TILE) {
        queries.first_key = key;
        for (int block = 0; block < TILE_BLOCKS; block++)
            queries.pages[block] = page_of(a, keys, key / BLOCK + block);
        run->plan->kernels->attend_tile(&queries, partials);
    }
    for (int row = 0; row < count; row++)
        run->plan->kernels->finish_partial(
            partial_at(partials, row, a->padded), -INFINITY, a->size, sizeof(int16_t),
            row_at(&run->output, keys->first_token + positions[row]) + places[row]);
}

static size_t row_bytes(const FullAttention *a) {
    return sizeof(float) * (PARTIAL_EXTRA + a->padded) + sizeof(int16_t) * a->padded;
}

static void attend_part(void *context, int task, int thread) {
    const FullAttention *a = context;
    const int32_t *starts = a->run->step->token_starts.data + task / a->parts / a->kv_heads;
    uint8_t *memory = (uint8_t *)a->run->plan->thread_memory.data + thread * a->thread_bytes;
    Keys keys = {starts[0], starts[1] - starts[0], task / a->parts % a->kv_heads,
                 memory + TASK_ROWS * row_bytes(a)};
    const Slice *slice = a->run->step->slice;
    Range due = slice ? slice->rows : (Range){0, keys.length};
    int first = due.first * a->group_size, total = (due.end - due.first) * a->group_size;
    Range blocks = share_of(ceil_div(total, TASK_ROWS), task % a->parts, a->parts);
    Range rows = {first + blocks.first * TASK_ROWS, first + min_int(blocks.end * TASK_ROWS, total)};
    if (rows.first >= rows.end) return;
    write_pages(
        a, &keys,
        keys_seen(a->run->op, &keys, rows.first / a->group_size, (rows.end - 1) / a->group_size));
    for (int row = rows.first; row < rows.end; row += TASK_ROWS)
        attend_rows(a, &keys, (Range){row, min_int(row + TASK_ROWS, rows.end)}, (float *)memory);
}

bool run_full_attention(const Run *run) {
    Plan *plan = run->plan;
    int size = run->op->inputs[0].head_size, threads = pool_size(plan->pool);
    FullAttention a = {.run = run,
                       .heads = {heads_of(run, 0), heads_of(run, 1), heads_of(run, 2)},
                       .size = size,
                       .padded = padded_head(size),
                       .kv_heads = run->inputs[1].width / size,
                       .group_size = run->inputs[0].width / run->inputs[1].width};
    int heads = (int)run->step->past_lens.count * a.kv_heads;
    size_t pages = round_up(longest_chunk(run->step), KEY_TILE) / BLOCK;
    a.parts = ceil_div(2 * threads, heads);
    a.thread_bytes = TASK_ROWS * row_bytes(&a) + pages * page_bytes(a.padded, sizeof(int16_t));
    if (!scratch_reserve(&plan->thread_memory, threads * a.thread_bytes)) return false;
    pool_run(plan->pool, attend_part, &a, heads * a.parts);
    return true;
}
