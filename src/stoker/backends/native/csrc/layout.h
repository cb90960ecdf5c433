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

typedef struct {
    int first, end;
} Range;

/* One of `parts` nearly equal runs of `count` items. */
static inline Range share_of(int count, int part, int parts) {
    return (Range){(int)((int64_t)count * part / parts),
                   (int)((int64_t)count * (part + 1) / parts)};
}

/* A matrix is its panels in order; a panel is one tile for each group; a tile is a header and
 * lines. A weight, after rotation, is (code - 2^(bits-1)) * scale. With fewer than 8 bits, each
 * run of 8 lines takes `bits` lines:
 *   4 bits: stored line i holds line 2i in its low nibbles and line 2i+1 in its high ones;
 *   otherwise stored line i holds line i in its low bits, and its top bits hold the rest:
 *   5 bits: the tops of 0 to 2 are bits 2 to 4 of lines 5 to 7; the top two bits of 3 and 4 are the
 *           low two of lines 5 and 6; and bit 5 of 3 and 4 are bits 0 and 1 of line 7;
 *   6 bits: the tops of 0 to 2 are line 6, and those of 3 to 5 line 7, lowest bits first;
 *   7 bits: the top of i is bit i of line 7. */
typedef struct {
    const uint8_t *tiles;
    const float *bias; /* [panels * PANEL], or NULL */
    /* [groups * GROUP], or NULL if it is not calibrated. Each column of the weights was divided by
     * its factor before rotation, and each input is multiplied by it. */
    const float *balance;
    int panels, groups, bits;
} Matrix;

static inline size_t tile_bytes(int bits) { return TILE_HEADER + (size_t)2 * bits * LINE; }

static inline const uint8_t *panel_tiles(const Matrix *matrix, int panel) {
    return matrix->tiles + (size_t)panel * matrix->groups * tile_bytes(matrix->bits);
}

/* Without VNNI, x86 multiplies bytes into 16-bit lanes, each of which takes one pair of every four
 * inputs, and widening them costs a second multiply. Activations are quantised so that the products
 * of this many consecutive lines can be added first. */
static inline int narrow_lines(int bits, bool is_calibrated) {
    return bits <= 6 ? GROUP_LINES : bits == 7 && is_calibrated ? 4 : 1;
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
    const float *balance; /* the matrix's */
    /* NULL, unless calibrating: [groups * GROUP], each input's sum of squares so far. */
    float *squares;
} Codes;

/* One group's part of one row's sums, for a product whose groups are divided among threads. */
typedef struct {
    float sums[PANEL], scales[PANEL];
} Term;

enum {
    MAX_TERM_ROWS = 4,
    SPARE_ROWS = 15 /* of codes, past the last, which a product may read and ignore */
};

/* As stoker.models.ops.Gating. */
typedef struct {
    float linear, cubic, limit, up_offset;
} Gating;

/* A LoRA adapter's change to a matrix. Each half is strips of THIN outputs, and a strip is
 * [inputs / 2][THIN] pairs of bfloat16, the earlier input in the low bits. */
enum { THIN = 16, THIN_ROWS = 2 };

typedef struct {
    const uint32_t *a;     /* `rank` outputs. It takes the matrix's own rotated inputs */
    const uint32_t *b;     /* the matrix's outputs; a strip reads `span` of `a`'s, */
    const int32_t *firsts; /* from this one on */
    int rank, span;        /* a rank of 0 is no change */
} LowRank;

/* A router's weights stay floats: [experts / ROUTER_PANEL][inputs][ROUTER_PANEL]. */
enum { ROUTER_PANEL = 16 };

/* One row's visit to one of its experts. */
typedef struct {
    int row;
    float weight;
} Visit;

enum {
    BLOCK = 32,     /* tokens in a KV block */
    KEY_TILE = 128, /* keys whose products are summed as integers */
    TILE_BLOCKS = KEY_TILE / BLOCK,
    KEY_SPAN = 512,    /* keys that one thread attends to alone */
    MAX_HEAD = 640,    /* elements */
    PARTIAL_EXTRA = 32 /* floats after a partial result's values: see Partial */
};

/* A KV pool is [blocks][layers][KV heads] of pages. With head_size rounded up to `padded`, a page
 * is its scales, keys[padded / 2][BLOCK][2] and values[BLOCK / 2][padded][2], so that the pairs
 * which a 16-bit dot product sums are adjacent. An element is a signed integer of 2 bytes, or of 1
 * in a head that was rotated first. */
typedef struct {
    float key_scales[BLOCK], value_scales[BLOCK];
    uint8_t data[];
} Page;

static inline int padded_head(int head_size) { return round_up(head_size, 32); }

static inline size_t page_bytes(int padded, int element_bytes) {
    return sizeof(Page) + (size_t)2 * BLOCK * padded * element_bytes;
}

/* What is done to a head before it is quantised. */
typedef struct {
    int size;
    const float *norm; /* [padded size], or NULL */
    float eps;
    int rotary_half; /* 0: no rope */
} HeadRecipe;

static inline int first_visible(int position, int window) {
    return window ? max_int(position - window + 1, 0) : 0;
}

/* Query rows, of one sequence or several, and a tile of keys that they share. */
typedef struct {
    const int16_t *queries;        /* [rows][padded] */
    const float *query_scales;     /* [rows]; they include the softmax scale, in base 2 */
    const int *positions;          /* [rows] */
    const int *last_keys;          /* [rows]: the last that each sees */
    const uint32_t *const *chosen; /* [rows][blocks]: a bit for each key. NULL: all are chosen */
    const float *const *biases;    /* [rows][keys], added to the scores; in base 2. NULL for none */
    int rows, padded, element_bytes, window;
    int first_key;
    const Page *pages[TILE_BLOCKS];    /* NULL where no row reaches */
    const Page *upcoming[TILE_BLOCKS]; /* what the thread is likely to read next; or NULL */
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

/* One head's part of a convolution. */
typedef struct {
    const float *weights, *bias; /* [taps][stride]; and [size], or NULL */
    size_t stride;
    int taps, size;
    bool has_silu;
    float length; /* that the result is brought to, unless it is 0 */
} HeadFilter;

typedef struct {
    float decay, strength;
} DeltaGates;

/* One sequence's new tokens, as one strip sees them. */
typedef struct {
    const float *queries, *keys; /* [count][padded key size] */
    const float *values;         /* [count][value_stride], from the strip's first column */
    const DeltaGates *gates;     /* [count] */
    int count, key_size, value_stride;
    int columns;  /* of the strip, without its padding */
    bool is_scan; /* the state takes each value as it is, and not its error */
    float skip;   /* of the value, which a scan adds to its output */
} DeltaTokens;
