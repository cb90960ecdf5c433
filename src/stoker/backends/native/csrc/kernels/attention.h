/* Attention of some query rows over one tile of a KV head.
 *
 * Keys are taken in tiles and spans at fixed positions, products are exact integers, and a key that
 * a row may not see adds an exact zero. So a row's result does not depend on the rows beside it. */
#pragma once

#include "heads.h"

enum { BLOCK_VECS = BLOCK / LANES, KEY_LANES = KEY_VECS * LANES, PAIR_RUN = 4 };

/* A core reads two streams faster than one. So while a page is read, halves of two are fetched. */
typedef struct {
    const uint8_t *first; /* NULL for none */
    ptrdiff_t apart;
} Fetch;

/* A tile of keys, as up to TILE_ROWS query rows see it. */
typedef struct {
    const Page *const *pages;
    const Page *upcoming[TILE_BLOCKS];             /* or NULL */
    Fetch fetches[TILE_BLOCKS];                    /* for those pages' keys */
    int first_block, end_block;                    /* those that any of the rows sees */
    int first_key[TILE_ROWS], last_key[TILE_ROWS]; /* that each row sees, from the tile's start */
    uint32_t chosen[TILE_ROWS][TILE_BLOCKS];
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

INLINE Fetch moved(Fetch fetch, int bytes) {
    return (Fetch){fetch.first ? fetch.first + bytes : NULL, fetch.apart};
}

/* Fetches as many bytes of `upcoming` as it reads of `right`, which keeps the memory busy. */
INLINE void add_pair_products(int rows, int element_bytes, PairSums sums[TILE_ROWS][KEY_VECS],
                              const int16_t *left, size_t left_stride, const uint8_t *right,
                              size_t right_stride, size_t pairs, Fetch upcoming) {
    size_t vec_bytes = 2 * LANES * element_bytes, run_bytes = PAIR_RUN * KEY_VECS * vec_bytes;
    UNROLL_BY(1)
    for (const int16_t *end = left + 2 * pairs; left < end; left += 2 * PAIR_RUN) {
        left = opaque(left), right = opaque(right);
        if (upcoming.first) {
            prefetch_far(upcoming.first, 0, run_bytes / 2);
            prefetch_far(upcoming.first, upcoming.apart, run_bytes / 2);
            upcoming.first += run_bytes / 2;
        }
        UNROLLED_FOR (size_t pair = 0; pair < PAIR_RUN;
                      pair++, right += right_stride * element_bytes) {
            vi columns[KEY_VECS];
            UNROLLED_FOR (int v = 0; v < KEY_VECS; v++)
                columns[v] = element_bytes == 1 ? widen_pairs(right + v * vec_bytes)
                                                : load_i(right + v * vec_bytes);
            UNROLLED_FOR (int r = 0; r < rows; r++) {
                vi both = broadcast4(left + r * left_stride + 2 * pair);
                UNROLLED_FOR (int v = 0; v < KEY_VECS; v++)
                    sums[r][v] = dot16(sums[r][v], columns[v], both);
            }
        }
    }
}

INLINE void score_block(int rows, int element_bytes, KeyTile *tile, int block,
                        const int16_t *queries, const float *query_scales, int padded) {
    const Page *page = tile->pages[block], *upcoming = tile->upcoming[block];
    if (upcoming) prefetch_far(upcoming, 0, sizeof(Page));
    UNROLL_BY(1)
    for (int key = 0; key < BLOCK; key += KEY_LANES) {
        PairSums sums[TILE_ROWS][KEY_VECS];
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < KEY_VECS; v++) sums[r][v] = (PairSums){0};
        add_pair_products(rows, element_bytes, sums, queries, padded,
                          page->data + 2 * key * element_bytes, 2 * BLOCK, padded / 2,
                          moved(tile->fetches[block], key * padded * element_bytes / 2));
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < KEY_VECS; v++) {
                vf scales = load_f(page->key_scales + key + v * LANES) * query_scales[r];
                store_f(tile->scores[r] + block * BLOCK + key + v * LANES,
                        to_float(total_of(sums[r][v])) * scales);
            }
    }
}

INLINE vi is_visible(const KeyTile *tile, int row, int key) {
    vi keys = lane_index() + key;
    vi is_chosen =
        (splat_i((int32_t)tile->chosen[row][key / BLOCK]) >> (keys & (BLOCK - 1)) & 1) != 0;
    return (keys >= tile->first_key[row]) & (keys <= tile->last_key[row]) & is_chosen;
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

INLINE void add_values(int rows, int element_bytes, const KeyTile *tile, int element,
                       float *partials, int padded) {
    PairSums sums[TILE_ROWS][KEY_VECS];
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < KEY_VECS; v++) sums[r][v] = (PairSums){0};
    for (int block = tile->first_block; block < tile->end_block; block++) {
        add_pair_products(
            rows, element_bytes, sums, tile->weights[0] + block * BLOCK, KEY_TILE,
            tile->pages[block]->data + (BLOCK * padded + 2 * element) * element_bytes, 2 * padded,
            BLOCK / 2, moved(tile->fetches[block], BLOCK * (padded + element / 2) * element_bytes));
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < KEY_VECS; v++) {
            float *at = partial_at(partials, r, padded)->values + element + v * LANES;
            vf added = to_float(total_of(sums[r][v])) * tile->weight_scales[r];
            store_f(at, vfma(load_f(at), splat_f(tile->decay[r]), added));
        }
}

/* Two blocks share their two pages, or else one takes both halves of its own. */
INLINE Fetch plan_fetch(const Page *const upcoming[TILE_BLOCKS], int block, int key_bytes) {
    const Page *even = upcoming[block & ~1], *odd = upcoming[block | 1];
    if (even && odd) return (Fetch){even->data + block % 2 * key_bytes / 2, odd->data - even->data};
    return (Fetch){upcoming[block] ? upcoming[block]->data : NULL, key_bytes / 2};
}

INLINE void attend_rows(int element_bytes, const QueryRows *q, int first_row, int rows,
                        float *partials) {
    KeyTile tile;
    int padded = q->padded, earliest = KEY_TILE, latest = -1;
    bool is_masked = q->chosen != NULL;
    for (int r = 0; r < rows; r++) {
        int position = q->positions[first_row + r];
        tile.first_key[r] = first_visible(position, q->window) - q->first_key;
        tile.last_key[r] = q->last_keys[first_row + r] - q->first_key;
        earliest = min_int(earliest, tile.first_key[r]), latest = max_int(latest, tile.last_key[r]);
        is_masked |= tile.first_key[r] > 0 || tile.last_key[r] < KEY_TILE - 1;
    }
    if (latest < 0 || earliest >= KEY_TILE) return;
    for (int r = 0; r < rows && is_masked; r++)
        for (int block = 0; block < TILE_BLOCKS; block++)
            tile.chosen[r][block] =
                q->chosen ? q->chosen[first_row + r][q->first_key / BLOCK + block] : ~0u;
    tile.pages = q->pages;
    tile.first_block = max_int(earliest, 0) / BLOCK;
    tile.end_block = min_int(latest / BLOCK + 1, TILE_BLOCKS);

    /* Many rows take several passes, which each fetch some of the upcoming pages. */
    int pass = first_row / TILE_ROWS, passes = ceil_div(q->rows, TILE_ROWS);
    for (int block = 0; block < TILE_BLOCKS; block++)
        tile.upcoming[block] = block * passes / TILE_BLOCKS == pass ? q->upcoming[block] : NULL;
    for (int block = tile.first_block; block < tile.end_block; block++) {
        tile.fetches[block] = plan_fetch(tile.upcoming, block, BLOCK * padded * element_bytes);
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, score_block, element_bytes, &tile, block,
                           q->queries + first_row * padded, q->query_scales + first_row, padded)
    }
    for (int r = 0; r < rows && q->biases; r++)
        for (int key = tile.first_block * BLOCK; key < tile.end_block * BLOCK; key += LANES)
            store_f(tile.scores[r] + key,
                    load_f(tile.scores[r] + key) +
                        load_f(q->biases[first_row + r] + q->first_key + key));
    if (is_masked)
        weigh_keys(true, rows, &tile, partials, padded);
    else
        weigh_keys(false, rows, &tile, partials, padded);
    for (int element = 0; element < padded; element += KEY_LANES)
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, add_values, element_bytes, &tile, element, partials,
                           padded)
}

static void attend_tile(const QueryRows *q, float *partials) {
    for (int row = 0; row < q->rows; row += TILE_ROWS) {
        int rows = min_int(q->rows - row, TILE_ROWS);
        float *own = (float *)partial_at(partials, row, q->padded);
        if (q->element_bytes == 1)
            attend_rows(1, q, row, rows, own);
        else
            attend_rows(2, q, row, rows, own);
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

static void finish_partial(const Partial *partial, float sink, int head_size, int element_bytes,
                           float *out) {
    vf sums[SUM_VECS];
    UNROLLED_FOR (int v = 0; v < SUM_VECS; v++) sums[v] = load_f(partial->lane_sums + v * LANES);
    float total = fold_sums(sums), excess = sink * LOG2_E - partial->exponent;
    /* Past 60, the sink leaves nothing anyway. */
    if (sink > -INF) total += vexp2(splat_f(excess > 60 ? 60 : excess))[0];
    float inverse = 1 / total;
    _Alignas(64) float restored[MAX_HEAD];
    const float *values = partial->values;
    if (element_bytes == 1) {
        values = __builtin_memcpy(restored, values, sizeof(float) * padded_head(head_size));
        inverse /= (float)spread_head(restored, padded_head(head_size));
    }
    int i = 0;
    for (; i + LANES <= head_size; i += LANES) store_f(out + i, load_f(values + i) * inverse);
    for (; i < head_size; i++) out[i] = values[i] * inverse;
}
