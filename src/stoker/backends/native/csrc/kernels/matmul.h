/* Panels of a matrix times some rows of quantised activations.
 *
 * Each group's dot product is an exact integer, and groups are added in order. So every path gives
 * a row the same bits, wherever in a batch it is. */
#pragma once

#include "tiles.h"

enum {
    STRETCH_GROUPS = 8, /* tiles that are expanded at a time; they stay in the L1 cache */
    FEW_ROWS = 32       /* these take half as many, since the memory idles during the expanding */
};

/* One vector of outputs' dot products over a group. `depth` is the matrix's `narrow_lines`. */
typedef struct {
    vi wide, narrow;
} Dot;

INLINE Dot start_dot(int32_t offset) { return (Dot){splat_i(offset), splat_i(offset)}; }

INLINE void add_line(Dot *dot, int depth, int line, vb codes, vi x) {
#if defined(HAS_NARROW_SUMS)
    bool restarts = depth < GROUP_LINES && line % depth == 0;
    dot->narrow = restarts ? pair_products(codes, x) : narrow_dot8(dot->narrow, codes, x);
    if (depth < GROUP_LINES && (line + 1) % depth == 0)
        dot->wide = add_widened(dot->wide, dot->narrow);
#else
    (void)depth, (void)line;
    dot->wide = dot8(dot->wide, codes, x);
#endif
}

INLINE vf end_dot(Dot dot, int depth) {
#if defined(HAS_NARROW_SUMS)
    if (depth == GROUP_LINES) return to_float(widen_sums(dot.narrow));
#endif
    (void)depth;
    return to_float(dot.wide);
}

INLINE int depth_of(const Matrix *matrix) {
#if defined(HAS_NARROW_SUMS)
    return narrow_lines(matrix->bits, matrix->balance != NULL);
#else
    (void)matrix;
    return 1;
#endif
}

/* Some groups of a panel or two, and the rows that multiply them. */
typedef struct {
    const uint8_t *tiles;
    int groups, panels;
    size_t panel_bytes;
    const int8_t *codes;
    const GroupScale *scales;
    size_t stride; /* in rows, from one group's codes and scales to the next's */
    float *totals; /* [panels][rows][PANEL] */
    Term *terms;   /* if given, they are written in place of the totals */
} Factors;

/* For decoding and drafts, which are bound by memory: codes go straight to the multiplier.
 *
 * A core reads two streams faster than one, so two panels take turns. Each run fetches a little of
 * one stream: a burst of prefetches would hold up the loads behind it, and then leave the memory
 * idle. Past their end, the fetching goes on to the next two panels. */
INLINE void multiply_directly(int rows, int bits, int depth, Factors f) {
    enum { RUNS = GROUP_LINES / RUN };
    const int tiles_ahead = bits <= 5 ? 2 : 1;
    const size_t fetch_bytes = tile_bytes(bits) / (RUNS * PANEL_VECS);
    size_t apart = f.panels == 2 ? f.panel_bytes : tile_bytes(bits) / RUNS;
    for (; f.groups--; f.tiles += tile_bytes(bits), f.codes += f.stride * GROUP) {
        uintptr_t upcoming = (uintptr_t)f.tiles + tiles_ahead * tile_bytes(bits);
        if (f.panels == 2 && f.groups < tiles_ahead) upcoming += f.panel_bytes;
        UNROLL_BY(1)
        for (size_t at = 0; at < (size_t)f.panels * PANEL_VECS; at++, upcoming += fetch_bytes) {
            size_t panel = at / PANEL_VECS, vec = at % PANEL_VECS;
            const uint8_t *tile = f.tiles + panel * f.panel_bytes;
            const int8_t *x = opaque(f.codes);
            Dot dots[DIRECT_ROWS];
            UNROLLED_FOR (int r = 0; r < rows; r++) dots[r] = start_dot(f.scales[r].offset);
            UNROLLED_FOR (int run = 0; run < RUNS; run++) {
                vb lines[RUN];
                prefetch_bytes((const void *)upcoming, run * apart, fetch_bytes);
                expand_run(bits, stored_run(tile, bits, run, vec), SIGNED_CODES, lines);
                UNROLLED_FOR (int line = run * RUN; line < (run + 1) * RUN; line++)
                    UNROLLED_FOR (int r = 0; r < rows; r++)
                        add_line(&dots[r], depth, line, lines[line % RUN],
                                 broadcast4(x + r * GROUP + 4 * line));
            }
            UNROLLED_FOR (int r = 0; r < rows; r++) {
                vf sum = end_dot(dots[r], depth);
                vf scale = tile_scales(tile, vec) * f.scales[r].scale;
                if (rows <= MAX_TERM_ROWS && __builtin_expect(f.terms != NULL, 0)) {
                    store_f(f.terms[r].sums + vec * LANES, sum);
                    store_f(f.terms[r].scales + vec * LANES, scale);
                } else {
                    float *total = f.totals + (panel * rows + r) * PANEL + vec * LANES;
                    store_f(total, vfma(sum, scale, load_f(total)));
                }
            }
        }
        f.scales += f.stride;
        if (f.terms) f.terms += rows;
    }
}

INLINE void multiply_rows(int bits, int depth, int rows, const Factors *f) {
#if defined(HAS_NARROW_SUMS)
    if (bits == 7 && depth > 1) {
        WITH_CONSTANT_ROWS(rows, DIRECT_ROWS, multiply_directly, bits, narrow_lines(7, true), *f)
        return;
    }
#endif
    (void)depth;
    WITH_CONSTANT_ROWS(rows, DIRECT_ROWS, multiply_directly, bits, narrow_lines(bits, false), *f)
}

static void multiply_few(const Matrix *matrix, int rows, const Factors *f) {
    WITH_CONSTANT_BITS(matrix->bits, multiply_rows, depth_of(matrix), rows, f)
}

/* What the rows of one register tile multiply, and where they are to fetch ahead. */
typedef struct {
    const Expanded *tiles;
    int groups;
    size_t group_stride; /* in rows */
    uintptr_t upcoming;  /* the weights that follow */
    int fetch_bytes;     /* for each group of each register tile */
} Stretch;

INLINE void register_tile(int rows, int depth, Stretch *stretch, const int8_t *codes,
                          const GroupScale *first_scales, float *out) {
    uintptr_t upcoming = stretch->upcoming;
    UNROLL_BY(1)
    for (int first = 0; first < PANEL_VECS; first += TILE_VECS) {
        vf totals[PRODUCT_ROWS][TILE_VECS];
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
                totals[r][v] = load_f(out + r * PANEL + (first + v) * LANES);
        for (int group = 0; group < stretch->groups; group++) {
            const Expanded *tile = &stretch->tiles[group];
            const int8_t *x = codes + group * stretch->group_stride * GROUP;
            const GroupScale *scales = first_scales + group * stretch->group_stride;
            for (int i = 0; i < stretch->fetch_bytes; i += 64)
                __builtin_prefetch((const void *)(upcoming + i));
            upcoming += stretch->fetch_bytes;
            /* And the next register tile's inputs. */
            prefetch_bytes(x, rows * GROUP, rows * GROUP);
            prefetch_bytes(scales, 2 * rows * sizeof(GroupScale), 1);
            Dot dots[PRODUCT_ROWS][TILE_VECS];
            UNROLLED_FOR (int r = 0; r < rows; r++)
                UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
                    dots[r][v] = start_dot(scales[r].offset);
            UNROLLED_FOR (int line = 0; line < GROUP_LINES; line++)
                UNROLLED_FOR (int r = 0; r < rows; r++) {
                    vi inputs = broadcast4(x + r * GROUP + 4 * line);
                    UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
                        add_line(&dots[r][v], depth, line,
                                 (vb)load_i(tile->lines[line] + (first + v) * sizeof(vb)), inputs);
                }
            UNROLLED_FOR (int r = 0; r < rows; r++)
                UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
                    totals[r][v] =
                        vfma(end_dot(dots[r][v], depth),
                             tile_scales(tile->header, first + v) * scales[r].scale, totals[r][v]);
        }
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
                store_f(out + r * PANEL + (first + v) * LANES, totals[r][v]);
    }
    stretch->upcoming = upcoming;
}

/* For prompts and batches, which are bound by arithmetic: a tile is expanded once for all rows. */
INLINE void multiply_many(int depth, int bits, int rows, Factors f, Destination out) {
    _Alignas(64) Expanded buffer[STRETCH_GROUPS];
    /* Sums that are narrow for only some lines need a second register each. */
    const int most = depth > 1 && depth < GROUP_LINES && LANES == 8 ? 3 : PRODUCT_ROWS;
    int row_tiles = ceil_div(rows, most), passes = row_tiles * (PANEL_VECS / TILE_VECS);
    int stretch_groups = rows <= FEW_ROWS && LANES < 16 ? STRETCH_GROUPS / 2 : STRETCH_GROUPS;
    int least = rows / row_tiles, num_larger = rows % row_tiles;
    int fetch_bytes = ceil_div((int)tile_bytes(bits), passes);
    for (int done = 0; done < f.groups; done += stretch_groups) {
        int count = min_int(stretch_groups, f.groups - done);
        const uint8_t *tiles = f.tiles + done * tile_bytes(bits);
        /* The fetching ends past the next stretch, however short this one is. */
        uintptr_t upcoming = (uintptr_t)tiles + stretch_groups * tile_bytes(bits) + PREFETCH_AHEAD;
        Stretch stretch = {expand_tiles(tiles, bits, count, buffer), count, f.stride, upcoming,
                           fetch_bytes};
        for (int at = 0, row = 0, own; at < row_tiles; at++, row += own) {
            own = least + (at < num_larger);
            if (out.first_row && done + count == f.groups)
                for (int r = row; r < row + own; r++)
                    prefetch_bytes(out.first_row + r * out.stride, 0, sizeof(float) * PANEL);
            size_t index = done * f.stride + row;
            WITH_CONSTANT_ROWS(own, most, register_tile, depth, &stretch, f.codes + index * GROUP,
                               f.scales + index, f.totals + row * PANEL)
        }
    }
}

INLINE Factors factors_of(const Matrix *matrix, int panel, Range groups, const Codes *x,
                          int first_row) {
    size_t index = (size_t)groups.first * x->stride + first_row;
    return (Factors){.tiles = panel_tiles(matrix, panel) + groups.first * tile_bytes(matrix->bits),
                     .groups = groups.end - groups.first,
                     .panels = 1,
                     .panel_bytes = matrix->groups * tile_bytes(matrix->bits),
                     .codes = x->codes + index * GROUP,
                     .scales = x->scales + index,
                     .stride = x->stride};
}

static void multiply_panels(const Matrix *matrix, Range panels, const Codes *x, Range row_range,
                            float *sums, Destination out) {
    int rows = row_range.end - row_range.first, depth = depth_of(matrix);
    for (int panel = panels.first; panel < panels.end;) {
        Factors f = factors_of(matrix, panel, (Range){0, matrix->groups}, x, row_range.first);
        f.totals = sums;
        if (rows <= DIRECT_ROWS) f.panels = min_int(panels.end - panel, 2);
        for (int i = 0; i < f.panels; i++, sums += rows * PANEL)
            start_sums(matrix, panel++, rows, sums);
        if (rows <= DIRECT_ROWS)
            multiply_few(matrix, rows, &f);
        else if (depth == 1)
            multiply_many(1, matrix->bits, rows, f, out);
        else if (depth == GROUP_LINES)
            multiply_many(GROUP_LINES, matrix->bits, rows, f, out);
        else
            multiply_many(narrow_lines(7, true), 7, rows, f, out);
    }
}

static void list_terms(const Matrix *matrix, int panel, Range groups, const Codes *x, int rows,
                       Term *terms) {
    Factors f = factors_of(matrix, panel, groups, x, 0);
    f.terms = terms + (size_t)groups.first * rows;
    multiply_few(matrix, rows, &f);
}

static void add_terms(const Matrix *matrix, int panel, const Term *terms, int rows, float *sums) {
    start_sums(matrix, panel, rows, sums);
    for (int group = 0; group < matrix->groups; group++)
        for (float *row = sums; row < sums + rows * PANEL; row += PANEL, terms++)
            UNROLLED_FOR (int i = 0; i < PANEL; i += LANES)
                store_f(row + i,
                        vfma(load_f(terms->sums + i), load_f(terms->scales + i), load_f(row + i)));
}

static void store_panel(const float *sums, int rows, float scale, bool accumulate,
                        Destination destination) {
    float *out = destination.first_row;
    for (int row = 0; row < rows; row++, out += destination.stride, sums += PANEL)
        UNROLLED_FOR (int i = 0; i < PANEL; i += LANES) {
            vf product = load_f(sums + i) * scale;
            store_f(out + i, accumulate ? load_f(out + i) + product : product);
        }
}
