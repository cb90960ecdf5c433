/* Attention of some query rows over one span of a KV head.
 *
 * Keys are taken in tiles and spans at fixed positions, products are exact integers, and a key that
 * a row may not see adds an exact zero. So a row's result does not depend on the rows beside it. */
#pragma once

#include "heads.h"

enum { TILE_BLOCKS = KEY_TILE / BLOCK, BLOCK_VECS = BLOCK / LANES, PAGES_AHEAD = 2 };

/* A tile of keys, as up to TILE_ROWS query rows see it. */
typedef struct {
    const Page *pages[TILE_BLOCKS];
    const Page *upcoming[TILE_BLOCKS]; /* each is fetched while its page is read; or NULL */
    int first_block, end_block;        /* those that any of the rows sees */
    int first_key[TILE_ROWS], last_key[TILE_ROWS];  /* that each row sees, from the tile's start */
    _Alignas(64) float scores[TILE_ROWS][KEY_TILE]; /* then, their weights */
    _Alignas(64) int16_t weights[TILE_ROWS][KEY_TILE];
    float decay[TILE_ROWS], weight_scales[TILE_ROWS];
} KeyTile;

/* 2^n for a whole n <= 0, and 0 for NaN, which is what -inf minus -inf gives. */
INLINE float power_of_two(float n) {
    union {
        uint32_t bits;
        float value;
    } power = {n >= -60 ? (uint32_t)(127 + (int)n) << 23 : 0};
    return power.value;
}

INLINE void add_pair_products(int rows, vi sums[TILE_ROWS][TILE_VECS], const int16_t *left,
                              int left_stride, const int16_t *right, int right_stride, int pairs,
                              const int16_t *upcoming) {
    UNROLL_BY(2)
    for (int pair = 0; pair < pairs; pair++, right += right_stride) {
        if (upcoming)
            prefetch_bytes(upcoming, sizeof(int16_t) * pair * 2 * BLOCK,
                           sizeof(int16_t) * 2 * BLOCK);
        vi columns[TILE_VECS];
        UNROLLED_FOR (int v = 0; v < TILE_VECS; v++) columns[v] = load_i(right + 2 * v * LANES);
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            vi both = broadcast4(left + r * left_stride + 2 * pair);
            UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
                sums[r][v] = dot16(sums[r][v], columns[v], both);
        }
    }
}

INLINE void score_block(int rows, KeyTile *tile, int block, const int16_t *queries,
                        const float *query_scales, int padded) {
    const Page *page = tile->pages[block], *upcoming = tile->upcoming[block];
    if (upcoming) prefetch_bytes(upcoming, 0, sizeof(Page));
    for (int key = 0; key < BLOCK; key += TILE_VECS * LANES) {
        vi sums[TILE_ROWS][TILE_VECS];
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < TILE_VECS; v++) sums[r][v] = (vi){0};
        add_pair_products(rows, sums, queries, padded, page->data + 2 * key, 2 * BLOCK, padded / 2,
                          upcoming && !key ? upcoming->data : NULL);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < TILE_VECS; v++) {
                vf scales = load_f(page->key_scales + key + v * LANES) * query_scales[r];
                store_f(tile->scores[r] + block * BLOCK + key + v * LANES,
                        to_float(sums[r][v]) * scales);
            }
    }
}

INLINE vi is_visible(const KeyTile *tile, int row, int key) {
    vi keys = lane_index() + key;
    return (keys >= tile->first_key[row]) & (keys <= tile->last_key[row]);
}

/* From scores to integer weights, which carry the values' scales. Three loops over the rows, so
 * that one row's reductions overlap the next row's work. */
INLINE void weigh_keys(bool masked, int rows, KeyTile *tile, float *partials, int padded) {
    int first = masked ? tile->first_block * BLOCK : 0,
        end = masked ? tile->end_block * BLOCK : KEY_TILE;
    for (int r = 0; r < rows; r++) {
        vf highest = splat_f(-INF);
        UNROLLED_FOR (int key = first; key < end; key += LANES) {
            vf scores = load_f(tile->scores[r] + key);
            if (masked) scores = select_f(is_visible(tile, r, key), scores, splat_f(-INF));
            highest = vmax(highest, scores);
        }
        Partial *partial = partial_at(partials, r, padded);
        float before = partial->exponent, now = __builtin_rintf(highest_lane(highest)[0]);
        partial->exponent = now > before ? now : before;
        tile->decay[r] = power_of_two(before - partial->exponent);
    }
    for (int r = 0; r < rows; r++) {
        Partial *partial = partial_at(partials, r, padded);
        vf sums[SUM_VECS], largest = {0}, exponent = splat_f(partial->exponent);
        UNROLLED_FOR (int v = 0; v < SUM_VECS; v++)
            sums[v] = load_f(partial->lane_sums + v * LANES) * tile->decay[r];
        for (int start = first; start < end; start += BLOCK)
            UNROLLED_FOR (int v = 0; v < BLOCK_VECS; v++) {
                int key = start + v * LANES;
                vf weights = vexp2(load_f(tile->scores[r] + key) - exponent);
                vf scaled = weights * load_f(tile->pages[start / BLOCK]->value_scales + v * LANES);
                if (masked) { /* an unwritten slot may hold anything */
                    weights = select_f(is_visible(tile, r, key), weights, (vf){0});
                    scaled = select_f(is_visible(tile, r, key), scaled, (vf){0});
                }
                sums[v % SUM_VECS] += weights;
                largest = vmax(largest, scaled);
                store_f(tile->scores[r] + key, scaled);
            }
        UNROLLED_FOR (int v = 0; v < SUM_VECS; v++)
            store_f(partial->lane_sums + v * LANES, sums[v]);
        tile->weight_scales[r] = highest_lane(largest)[0];
    }
    for (int r = 0; r < rows; r++) {
        vf gain = splat_f(quantizer_gain(tile->weight_scales[r], VALUE_LIMIT));
        tile->weight_scales[r] *= 1 / VALUE_LIMIT;
        UNROLLED_FOR (int key = first; key < end; key += LANES)
            narrow16(tile->weights[r] + key, rounded_product(load_f(tile->scores[r] + key), gain));
    }
}

INLINE void add_values(int rows, const KeyTile *tile, int element, float *partials, int padded) {
    vi sums[TILE_ROWS][TILE_VECS];
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < TILE_VECS; v++) sums[r][v] = (vi){0};
    for (int block = tile->first_block; block < tile->end_block; block++) {
        const int16_t *values = tile->pages[block]->data + BLOCK * padded + 2 * element;
        const Page *upcoming = element % 32 ? NULL : tile->upcoming[block];
        add_pair_products(rows, sums, tile->weights[0] + block * BLOCK, KEY_TILE, values,
                          2 * padded, BLOCK / 2,
                          upcoming ? upcoming->data + BLOCK * (padded + element) : NULL);
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < TILE_VECS; v++) {
            float *at = partial_at(partials, r, padded)->values + element + v * LANES;
            vf added = to_float(sums[r][v]) * tile->weight_scales[r];
            store_f(at, vfma(load_f(at), splat_f(tile->decay[r]), added));
        }
}

INLINE int last_visible(const QueryRows *q, int row) {
    return q->first_position + (q->first_row + row) / q->group_size;
}

INLINE int first_visible(const QueryRows *q, int position) {
    return q->window ? max_int(position - q->window + 1, 0) : 0;
}

/* Past the rows' own pages come the following ones, and then NULL. */
INLINE const Page *page_of(const QueryRows *q, int block) {
    const PageTable *table = &q->pages;
    if (block >= table->count) block -= table->count, table = &q->following;
    if (block >= table->count) return NULL;
    return (const Page *)(table->base + table->block_ids[block] * q->block_bytes);
}

static void attend_tile(const QueryRows *q, int first_row, int rows, int first_key,
                        float *partials) {
    KeyTile tile;
    int padded = q->padded, position = last_visible(q, first_row);
    int within = (q->first_row + first_row) % q->group_size;
    for (int r = 0; r < rows; r++) {
        tile.first_key[r] = first_visible(q, position) - first_key;
        tile.last_key[r] = position - first_key;
        if (++within == q->group_size) within = 0, position++;
    }
    if (tile.last_key[rows - 1] < 0 || tile.first_key[0] >= KEY_TILE) return;
    tile.first_block = max_int(tile.first_key[0], 0) / BLOCK;
    tile.end_block = min_int(tile.last_key[rows - 1] / BLOCK + 1, TILE_BLOCKS);

    for (int block = tile.first_block; block < tile.end_block; block++) {
        tile.pages[block] = page_of(q, first_key / BLOCK + block);
        tile.upcoming[block] =
            first_row ? NULL : page_of(q, first_key / BLOCK + block + PAGES_AHEAD);
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, score_block, &tile, block,
                           q->queries + first_row * padded, q->query_scales + first_row, padded)
    }
    if (tile.first_key[rows - 1] <= 0 && tile.last_key[0] >= KEY_TILE - 1)
        weigh_keys(false, rows, &tile, partials, padded);
    else
        weigh_keys(true, rows, &tile, partials, padded);
    for (int element = 0; element < padded; element += TILE_VECS * LANES)
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, add_values, &tile, element, partials, padded)
}

static void attend_span(const QueryRows *q, int span, float *partials) {
    for (int row = 0; row < q->rows; row++) {
        Partial *partial = partial_at(partials, row, q->padded);
        for (int i = 0; i < PARTIAL_EXTRA + q->padded; i += LANES)
            store_f((float *)partial + i, (vf){0});
        partial->exponent = -INF;
    }
    int end = min_int((span + 1) * KEY_SPAN, last_visible(q, q->rows - 1) + 1);
    for (int key = span * KEY_SPAN; key < end; key += KEY_TILE)
        for (int row = 0; row < q->rows; row += TILE_ROWS) {
            attend_tile(q, row, min_int(q->rows - row, TILE_ROWS), key,
                        (float *)partial_at(partials, row, q->padded));
        }
}

static void merge_partial(Partial *into, const Partial *next, int padded) {
    float exponent = next->exponent > into->exponent ? next->exponent : into->exponent;
    float own = power_of_two(into->exponent - exponent),
          other = power_of_two(next->exponent - exponent);
    for (int i = 0; i < 16; i += LANES)
        store_f(into->lane_sums + i,
                load_f(into->lane_sums + i) * own + load_f(next->lane_sums + i) * other);
    for (int i = 0; i < padded; i += LANES)
        store_f(into->values + i,
                load_f(into->values + i) * own + load_f(next->values + i) * other);
    into->exponent = exponent;
}

static void finish_partial(const Partial *partial, float sink, int head_size, float *out) {
    vf sums[SUM_VECS];
    UNROLLED_FOR (int v = 0; v < SUM_VECS; v++) sums[v] = load_f(partial->lane_sums + v * LANES);
    float total = fold_sums(sums), excess = sink * LOG2_E - partial->exponent;
    /* Past 60, the sink leaves nothing anyway. */
    if (sink > -INF) total += vexp2(splat_f(excess > 60 ? 60 : excess))[0];
    float inverse = 1 / total;
    int i = 0;
    for (; i + LANES <= head_size; i += LANES)
        store_f(out + i, load_f(partial->values + i) * inverse);
    for (; i < head_size; i++) out[i] = partial->values[i] * inverse;
}
