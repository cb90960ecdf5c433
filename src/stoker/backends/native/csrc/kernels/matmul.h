/* One panel of a matrix times some rows of quantised activations.
 *
 * Each group's dot product is an exact integer, and groups are added in order. So both paths below
 * give a row the same bits, wherever in a batch it is. */
#pragma once

enum {
    RUN = 8,              /* lines that are compressed together */
    DIRECT_ROWS = 2,      /* up to here, codes go from memory to the multiplier in registers */
    STRETCH_GROUPS = 8,   /* tiles that are expanded at a time; they stay in the L1 cache */
    PREFETCH_AHEAD = 4096 /* bytes; enough to cover the latency of memory */
};

/* One vector from each of a run's lines. */
INLINE void expand_run(const uint8_t *stored, int bits, vb lines[RUN]) {
    vb last = {0};
    UNROLLED_FOR (int i = 0; i < bits; i++) {
        vb bytes = (vb)load_i(stored + i * LINE);
        if (bits == 4) {
            lines[2 * i] = bytes & 0x0F;
            lines[2 * i + 1] = (vb)((vu)bytes >> 4) & 0x0F;
        } else if (bits == 7) {
            lines[i] = bytes & 0x7F;
            lines[RUN - 1] = last = halve_sum(last, bytes ^ lines[i]);
        } else {
#if defined(HAS_SIGNED_DOT)
            bytes ^= 0x80;
#endif
            lines[i] = bytes;
        }
    }
}

INLINE vi add_products(vi sum, vb codes, vi x, bool narrow) {
#if defined(HAS_NARROW_SUMS)
    if (narrow) return narrow_dot8(sum, codes, x);
#endif
    (void)narrow;
    return dot8(sum, codes, x);
}

INLINE vf add_group(vf total, vi sum, bool narrow, vf weight_scales, float input_scale) {
#if defined(HAS_NARROW_SUMS)
    if (narrow) sum = widen_sums(sum);
#endif
    (void)narrow;
    return vfma(to_float(sum), weight_scales * input_scale, total);
}

INLINE vf tile_scales(const uint8_t *tile, int vec) {
    return (vf)(widen16(tile + 2 * vec * LANES) << 16);
}

/* For decoding, which is bound by memory. */
INLINE void direct_tile(int rows, int bits, const uint8_t *tile, const int8_t *x,
                        const GroupScale *scales, float *totals) {
    for (int vec = 0; vec < PANEL_VECS; vec++) {
        vi sums[DIRECT_ROWS];
        UNROLLED_FOR (int r = 0; r < rows; r++) sums[r] = splat_i(scales[r].offset);
        UNROLLED_FOR (int run = 0; run < GROUP_LINES / RUN; run++) {
            vb lines[RUN];
            expand_run(tile + TILE_HEADER + run * bits * LINE + vec * sizeof(vb), bits, lines);
            UNROLLED_FOR (int i = 0; i < RUN; i++)
                UNROLLED_FOR (int r = 0; r < rows; r++) {
                    vi inputs = broadcast4(x + r * GROUP + 4 * (run * RUN + i));
                    sums[r] = add_products(sums[r], lines[i], inputs, bits == 4);
                }
        }
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            float *at = totals + r * PANEL + vec * LANES;
            store_f(at, add_group(load_f(at), sums[r], bits == 4, tile_scales(tile, vec),
                                  scales[r].scale));
        }
    }
}

/* A tile with a byte for each code, which is how 8-bit tiles are stored. */
typedef struct {
    uint8_t header[TILE_HEADER], lines[GROUP_LINES][LINE];
} Expanded;

INLINE bool needs_expanding(int bits) {
#if defined(HAS_SIGNED_DOT)
    if (bits == 8) return true;
#endif
    return bits != 8;
}

INLINE void expand_tile(const uint8_t *tile, int bits, Expanded *out) {
    __builtin_memcpy(out->header, tile, TILE_HEADER);
    for (int vec = 0; vec < PANEL_VECS; vec++) {
        UNROLLED_FOR (int run = 0; run < GROUP_LINES / RUN; run++) {
            vb lines[RUN];
            expand_run(tile + TILE_HEADER + run * bits * LINE + vec * sizeof(vb), bits, lines);
            UNROLLED_FOR (int i = 0; i < RUN; i++)
                store_i(out->lines[run * RUN + i] + vec * sizeof(vb), (vi)lines[i]);
        }
    }
}

/* What the rows of one register tile multiply, and where they are to fetch ahead. */
typedef struct {
    const Expanded *tiles;
    int groups;
    size_t group_stride; /* in rows */
    uintptr_t upcoming;  /* the weights that follow */
    int lines_to_fetch;  /* for each group of each register tile */
} Stretch;

INLINE void register_tile(int rows, bool narrow, Stretch *stretch, const int8_t *codes,
                          const GroupScale *first_scales, float *out) {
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
            /* A little at a time: a burst of prefetches would hold up the loads behind it. */
            for (int i = 0; !first && i < stretch->lines_to_fetch; i++, stretch->upcoming += 64)
                __builtin_prefetch((const void *)stretch->upcoming);
            /* And the next register tile's inputs. */
            prefetch_bytes(x, rows * GROUP, rows * GROUP);
            prefetch_bytes(scales, 2 * rows * sizeof(GroupScale), 1);
            vi sums[PRODUCT_ROWS][TILE_VECS];
            UNROLLED_FOR (int r = 0; r < rows; r++)
                UNROLLED_FOR (int v = 0; v < TILE_VECS; v++) sums[r][v] = splat_i(scales[r].offset);
            UNROLLED_FOR (int line = 0; line < GROUP_LINES; line++)
                UNROLLED_FOR (int r = 0; r < rows; r++) {
                    vi inputs = broadcast4(x + r * GROUP + 4 * line);
                    UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
                        sums[r][v] = add_products(
                            sums[r][v], (vb)load_i(tile->lines[line] + (first + v) * sizeof(vb)),
                            inputs, narrow);
                }
            UNROLLED_FOR (int r = 0; r < rows; r++)
                UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
                    totals[r][v] = add_group(totals[r][v], sums[r][v], narrow,
                                             tile_scales(tile->header, first + v), scales[r].scale);
        }
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
                store_f(out + r * PANEL + (first + v) * LANES, totals[r][v]);
    }
}

INLINE void multiply_groups(int bits, const uint8_t *tile, int groups, const Codes *x,
                            int first_row, int rows, float *totals, Destination out) {
    const int8_t *codes = x->codes + (size_t)first_row * GROUP;
    const GroupScale *scales = x->scales + first_row;
    size_t stride = x->stride;
    if (rows <= DIRECT_ROWS) {
        for (; groups--; tile += tile_bytes(bits), codes += stride * GROUP, scales += stride) {
            prefetch_bytes(tile, PREFETCH_AHEAD, tile_bytes(bits));
            if (rows == 1)
                direct_tile(1, bits, tile, codes, scales, totals);
            else
                direct_tile(DIRECT_ROWS, bits, tile, codes, scales, totals);
        }
        return;
    }
    _Alignas(64) Expanded expanded[STRETCH_GROUPS];
    int lines_to_fetch = ceil_div((int)tile_bytes(bits) / 64, ceil_div(rows, PRODUCT_ROWS));
    for (int done = 0; done < groups; done += STRETCH_GROUPS) {
        int count = min_int(STRETCH_GROUPS, groups - done);
        const Expanded *tiles = needs_expanding(bits) ? expanded : (const Expanded *)tile;
        for (int i = 0; i < count; i++, tile += tile_bytes(bits))
            if (needs_expanding(bits)) expand_tile(tile, bits, &expanded[i]);
        /* The fetching ends past the next stretch, however short this one is. */
        uintptr_t upcoming =
            (uintptr_t)tile + (STRETCH_GROUPS - count) * tile_bytes(bits) + PREFETCH_AHEAD;
        Stretch stretch = {tiles, count, stride, upcoming, lines_to_fetch};
        for (int row = 0; row < rows; row += PRODUCT_ROWS) {
            if (out.first_row && done + count == groups)
                for (int r = row; r < min_int(row + PRODUCT_ROWS, rows); r++)
                    prefetch_bytes(out.first_row + r * out.stride, 0, sizeof(float) * PANEL);
            size_t index = done * stride + row;
            WITH_CONSTANT_ROWS(min_int(rows - row, PRODUCT_ROWS), PRODUCT_ROWS, register_tile,
                               bits == 4, &stretch, codes + index * GROUP, scales + index,
                               totals + row * PANEL)
        }
    }
}

static void multiply_panel(const Matrix *matrix, int panel, const Codes *x, int first_row, int rows,
                           float *sums, Destination out) {
    for (int vec = 0; vec < PANEL_VECS; vec++) {
        vf bias =
            matrix->bias ? load_f(matrix->bias + (size_t)panel * PANEL + vec * LANES) : (vf){0};
        for (int row = 0; row < rows; row++) store_f(sums + row * PANEL + vec * LANES, bias);
    }
    const uint8_t *tiles = panel_tiles(matrix, panel);
    switch (matrix->bits) {
    case 4: multiply_groups(4, tiles, matrix->groups, x, first_row, rows, sums, out); break;
    case 7: multiply_groups(7, tiles, matrix->groups, x, first_row, rows, sums, out); break;
    default: multiply_groups(8, tiles, matrix->groups, x, first_row, rows, sums, out);
    }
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
