/* How weights, quantised activations and the KV cache lie in memory, on every instruction set. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    GROUP = 64,              /* inputs that are rotated together and share a scale */
    PANEL = 32,              /* outputs that are stored and computed together */
    LINE = 4 * PANEL,        /* bytes: four inputs' codes for each output of a panel */
    GROUP_LINES = GROUP / 4, /* lines in a tile, before they are compressed */
    TILE_HEADER = 2 * PANEL, /* bytes: a bfloat16 scale for each output */
};

static inline int min_int(int a, int b) { return a < b ? a : b; }
static inline int max_int(int a, int b) { return a > b ? a : b; }
static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline int round_up(int a, int b) { return ceil_div(a, b) * b; }

/* A matrix is its panels in order; a panel is one tile for each group; a tile is a header and
 * lines. A weight, after rotation, is (code - 2^(bits-1)) * scale. With fewer than 8 bits, each
 * run of 8 lines takes `bits` lines:
 *   4 bits: stored line i holds line 2i in its low nibbles and line 2i+1 in its high ones;
 *   7 bits: stored line i holds line i, and in its top bits, bit i of line 7. */
typedef struct {
    const uint8_t *tiles;
    const float *bias; /* [panels * PANEL], or NULL */
    int panels, groups, bits;
} Matrix;

static inline size_t tile_bytes(int bits) { return TILE_HEADER + (size_t)2 * bits * LINE; }

static inline const uint8_t *panel_tiles(const Matrix *matrix, int panel) {
    return matrix->tiles + (size_t)panel * matrix->groups * tile_bytes(matrix->bits);
}

typedef struct {
    float scale;
    int32_t offset; /* starts a dot product; cancels the 2^(bits-1) in the weights' codes */
} GroupScale;

/* Rotated activations, quantised for a matrix of `bits`. */
typedef struct {
    int8_t *codes;      /* [groups][stride][GROUP] */
    GroupScale *scales; /* [groups][stride] */
    int stride, bits;
} Codes;

/* As stoker.models.ops.Gating. */
typedef struct {
    float linear, cubic, limit, up_offset;
} Gating;

/* A router's weights stay floats: [experts / ROUTER_PANEL][inputs][ROUTER_PANEL]. */
enum { ROUTER_PANEL = 16 };

/* One row's visit to one of its experts. */
typedef struct {
    int row;
    float weight;
} Visit;

enum {
    BLOCK = 32,        /* tokens in a KV block */
    KEY_TILE = 128,    /* keys whose products are summed as integers */
    KEY_SPAN = 512,    /* keys that one thread attends to alone */
    MAX_HEAD = 512,    /* elements */
    PARTIAL_EXTRA = 32 /* floats after a partial result's values: see Partial */
};

/* A KV pool is [blocks][layers][KV heads] of pages. With head_size rounded up to `padded`, a page
 * is float key_scales[BLOCK], value_scales[BLOCK]; int16 keys[padded / 2][BLOCK][2], values[BLOCK /
 * 2][padded][2]; so that the pairs which a 16-bit dot product sums are adjacent. */
typedef struct {
    float key_scales[BLOCK], value_scales[BLOCK];
    int16_t data[];
} Page;

static inline int padded_head(int head_size) { return round_up(head_size, 32); }
static inline size_t page_bytes(int padded) { return sizeof(Page) + (size_t)4 * BLOCK * padded; }

/* What is done to a head before it is quantised. */
typedef struct {
    int size;
    const float *norm; /* [padded size], or NULL */
    float eps;
    int rotary_half; /* 0: no rope */
} HeadRecipe;

/* One KV head's pages for one sequence. */
typedef struct {
    const uint8_t *base; /* the head's page in block 0 */
    const int32_t *block_ids;
    int count;
} PageTable;

/* Query rows of one sequence that share a KV head. Row r is at position
 * first_position + (first_row + r) / group_size. */
typedef struct {
    const int16_t *queries;    /* [rows][padded] */
    const float *query_scales; /* [rows]; they include the softmax scale, in base 2 */
    int rows, first_row, group_size, first_position;
    int padded, window;
    size_t block_bytes;
    PageTable pages;
    PageTable following; /* what the thread is likely to read next, which is fetched ahead */
} QueryRows;

/* One row's attention over some of the keys: softmax weights are 2^(score - exponent). */
typedef struct {
    float lane_sums[16]; /* the weights, by key position modulo 16 */
    float exponent;      /* a whole number, so that rescaling is exact; -inf before any key */
    float unused[PARTIAL_EXTRA - 17];
    float values[]; /* [padded] */
} Partial;

static inline Partial *partial_at(float *partials, size_t row, int padded) {
    return (Partial *)(partials + row * (PARTIAL_EXTRA + padded));
}

/* The columns of a recurrent state do not affect each other, so a head's state is stored and
 * updated as strips of [key size][STRIP] floats, each of which fits the L1 cache. */
enum { STRIP = 32, MAX_TAPS = 16 };

typedef struct {
    float decay, strength;
} DeltaGates;

/* One sequence's new tokens, as one strip sees them. */
typedef struct {
    const float *queries, *keys; /* [count][padded key size] */
    const float *values;         /* [count][value_stride], from the strip's first column */
    const DeltaGates *gates;     /* [count] */
    int count, key_size, value_stride;
    int columns; /* of the strip, without its padding */
} DeltaTokens;
