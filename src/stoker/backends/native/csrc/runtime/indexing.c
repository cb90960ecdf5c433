/* Sparse attention's indexer: caches each token's key, and chooses the keys that each token sees.
 *
 * A group's key is always made from the cached ones, so it does not depend on where a step ends,
 * and one that a rejected draft completed is made again. */
#include <string.h>

#include "run.h"

typedef struct {
    const Run *run;
    const Indexer *indexer;
    int size, heads; /* the heads are padded to whole ROUTER_PANELs */
    size_t thread_floats;
} Indexing;

static uint8_t *block_at(const Indexing *x, int sequence, int position) {
    const Step *step = x->run->step;
    size_t block = step->block_ids.data[step->block_starts.data[sequence] + position / BLOCK];
    return (uint8_t *)step->pools[FULL].data + block * x->run->plan->block_bytes[FULL] +
           x->indexer->offset;
}

static uint16_t *token_key(const Indexing *x, int sequence, int position) {
    return (uint16_t *)block_at(x, sequence, position) + position % BLOCK * x->size;
}

static float *group_key(const Indexing *x, int sequence, int position) {
    float *keys = (float *)(block_at(x, sequence, position) + sizeof(uint16_t) * BLOCK * x->size);
    return keys + position % BLOCK / x->indexer->group * x->size;
}

typedef union {
    float value;
    uint32_t bits;
} Float;

static void pool_group(const Indexing *x, int sequence, int first) {
    const Indexer *indexer = x->indexer;
    int half = (int)(indexer->frequencies.bytes / sizeof(float));
    float mean[MAX_HEAD] = {0}, angles[MAX_HEAD];
    for (int position = first; position < first + indexer->group; position++) {
        const uint16_t *key = token_key(x, sequence, position);
        for (int i = 0; i < x->size; i++)
            mean[i] += (Float){.bits = (uint32_t)key[i] << 16}.value / (float)indexer->group;
    }
    compute_angles(first, indexer->frequencies.data, half, x->run->op->scale, angles);
    HeadRecipe recipe = {x->size, indexer->norm.weight.data, indexer->norm.eps, half};
    x->run->plan->kernels->copy_head(&recipe, mean, angles, 1, false,
                                     group_key(x, sequence, first));
}

static void cache_keys(void *context, int sequence, int thread) {
    (void)thread;
    const Indexing *x = context;
    const int32_t *starts = x->run->step->token_starts.data + sequence;
    int position = x->run->step->past_lens.data[sequence], group = x->indexer->group;
    for (int token = starts[0]; token < starts[1]; token++, position++) {
        const float *key = row_at(&x->run->inputs[1], token);
        uint16_t *cached = token_key(x, sequence, position);
        for (int i = 0; i < x->size; i++) cached[i] = ((Float){key[i]}.bits + 0x8000) >> 16;
        if ((position + 1) % group == 0) pool_group(x, sequence, position + 1 - group);
    }
}

/* The queries stand in for a router's weights. No score is negative, so bits order them. */
static void score_groups(const Indexing *x, int sequence, int token, int count, float *panels,
                         Float *scores) {
    const float *query = row_at(&x->run->inputs[0], token);
    int group = x->indexer->group, size = x->size;
    memset(panels, 0, sizeof(float) * x->heads * size);
    for (int head = 0; head < x->run->inputs[0].width / size; head++)
        for (int i = 0; i < size; i++)
            panels[(head / ROUTER_PANEL * size + i) * ROUTER_PANEL + head % ROUTER_PANEL] =
                *query++;
    memset(scores, 0, sizeof *scores * count);
    for (int first = 0; first < count; first += BLOCK / group)
        for (int head = 0; head < x->heads; head += ROUTER_PANEL) {
            float products[BLOCK * ROUTER_PANEL];
            int rows = min_int(BLOCK / group, count - first);
            x->run->plan->kernels->multiply_floats(
                panels + head * size, NULL, group_key(x, sequence, first * group), size, size, rows,
                (Destination){products, ROUTER_PANEL});
            for (int i = 0; i < rows * ROUTER_PANEL; i++)
                scores[first + i / ROUTER_PANEL].value += products[i] > 0 ? products[i] : 0;
        }
}

static int count_above(const Float *scores, int count, uint32_t bits) {
    int total = 0;
    for (int i = 0; i < count; i++) total += scores[i].bits > bits;
    return total;
}

static void choose_keys(void *context, int token, int thread) {
    const Indexing *x = context;
    const Plan *plan = x->run->plan;
    const Step *step = x->run->step;
    int sequence = sequence_of(step, token), group = x->indexer->group, top = x->indexer->top;
    int count =
        (step->past_lens.data[sequence] + token - step->token_starts.data[sequence] + 1) / group;
    uint32_t *chosen = (uint32_t *)plan->chosen_keys.data + token * plan->chosen_stride;
    memset(chosen, 0xFF, sizeof(uint32_t) * plan->chosen_stride);
    if (count <= top) return;

    float *panels = (float *)plan->thread_memory.data + thread * x->thread_floats;
    Float *scores = (Float *)panels + x->heads * x->size;
    score_groups(x, sequence, token, count, panels, scores);
    uint32_t least = 0; /* of the chosen scores */
    for (uint32_t bit = 1u << 30; bit; bit >>= 1)
        if (count_above(scores, count, (least | bit) - 1) >= top) least |= bit;
    /* The earliest win a tie. */
    for (int i = 0, ties = top - count_above(scores, count, least); i < count; i++)
        if (scores[i].bits < least || (scores[i].bits == least && ties-- <= 0))
            chosen[i * group / BLOCK] &= ~(0xFFFFFFFFu >> (BLOCK - group) << i * group % BLOCK);
}

bool run_indexer(const Run *run) {
    Plan *plan = run->plan;
    const Step *step = run->step;
    int size = run->inputs[1].width, longest = 0, sequences = (int)step->past_lens.count;
    for (int i = 0; i < sequences; i++)
        longest = max_int(longest, step->past_lens.data[i] + step->token_starts.data[i + 1] -
                                       step->token_starts.data[i]);
    Indexing x = {run, &run->op->indexer, size, round_up(run->inputs[0].width / size, ROUTER_PANEL),
                  0};
    x.thread_floats = round_up(x.heads * size + longest / x.indexer->group, 16);
    pool_run(plan->pool, cache_keys, &x, sequences);
    plan->chosen_stride = 0;
    if (longest / x.indexer->group <= x.indexer->top) return true;

    size_t stride = ceil_div(longest, KEY_TILE) * TILE_BLOCKS;
    if (!scratch_reserve(&plan->chosen_keys, sizeof(uint32_t) * stride * run->output.count) ||
        !scratch_reserve(&plan->thread_memory,
                         sizeof(float) * x.thread_floats * pool_size(plan->pool)))
        return false;
    plan->chosen_stride = stride;
    pool_run(plan->pool, choose_keys, &x, run->output.count);
    return true;
}
