/* Between float weights and packed tiles. Each lane works on one output. */
#pragma once

enum { SCALE_CANDIDATES = 16 };

/* Three stages of the inverse of `hadamard`, across 8 vectors that are `step` apart. */
INLINE void rotate_eight(vf *first, int step) {
    vf x[8];
    UNROLLED_FOR (int i = 0; i < 8; i++) x[i] = first[i * step];
    UNROLLED_FOR (int stride = 1; stride < 8; stride *= 2)
        UNROLLED_FOR (int i = 0; i < 8; i++)
            if (!(i & stride)) {
                vf low = x[i], high = x[i + stride];
                x[i] = (low + high) * 0.5f;
                x[i + stride] = (low - high) * 0.5f;
            }
    UNROLLED_FOR (int i = 0; i < 8; i++) first[i * step] = x[i];
}

INLINE void rotate_weights(vf x[GROUP]) {
    for (int i = 0; i < GROUP; i += 8) rotate_eight(x + i, 1);
    for (int i = 0; i < 8; i++) rotate_eight(x + i, 8);
}

INLINE vf to_bfloat16(vf x) { return (vf)(((vu)x + 0x8000) & 0xFFFF0000); }
INLINE vf reciprocal(vf x) { return select_f(vabs(x) > 1e-35f, 1 / x, (vf){0}); }

/* The nearest whole number from -bias to bias - 1. */
INLINE vf nearest_level(vf x, float bias) {
    return (-vmax(-vmax(x, splat_f(-bias)), splat_f(1 - bias)) + ROUNDER) - ROUNDER;
}

/* Tries scales that put the largest weight near the lowest level, and keeps the most accurate. */
INLINE vf search_scale(const vf x[GROUP], int bits, bool is_rough) {
    float bias = (float)(1 << (bits - 1));
    /* At 4 bits clipping pays; with more, the gain is in finding a grid that happens to fit. */
    float lowest = bits == 4 ? 6.8f : bias * (bits == 5 ? 0.87f : 0.91f);
    float highest = bits == 4 ? 9.4f : bias + 1;
    vf extreme = x[0];
    for (int i = 1; i < GROUP; i++) extreme = select_f(vabs(x[i]) > vabs(extreme), x[i], extreme);
    if (is_rough) return to_bfloat16(extreme / -bias);

    vf best = {0}, least_error = splat_f(INF);
    for (int candidate = 0; candidate < SCALE_CANDIDATES; candidate++) {
        float level = lowest + (highest - lowest) * (float)candidate / (SCALE_CANDIDATES - 1);
        vf scale = to_bfloat16(extreme / -level), gain = reciprocal(scale), errors[4] = {{0}};
        for (int i = 0; i < GROUP; i += 4)
            UNROLLED_FOR (int j = 0; j < 4; j++) {
                vf miss = vfma(nearest_level(x[i + j] * gain, bias), -scale, x[i + j]);
                errors[j] = vfma(miss, miss, errors[j]);
            }
        vf error = (errors[0] + errors[1]) + (errors[2] + errors[3]);
        best = select_f(error < least_error, scale, best);
        least_error = select_f(error < least_error, error, least_error);
    }
    return best;
}

/* The inverse of `expand_run`. */
INLINE void compress_run(const vu lines[RUN], int bits, uint8_t *stored) {
    for (int i = 0; i < bits; i++) {
        vu line = lines[i];
        if (bits == 4) line = lines[2 * i] | lines[2 * i + 1] << 4;
        if (bits == 5 && i < 3) line |= lines[5 + i] << 3 & 0xE0E0E0E0;
        if (bits == 5 && i >= 3)
            line |= (lines[2 + i] << 6 & 0xC0C0C0C0) | (lines[7] << (8 - i) & 0x20202020);
        if (bits == 6) line |= lines[6 + i / 3] << (6 - i % 3 * 2) & 0xC0C0C0C0;
        if (bits == 7) line |= (lines[RUN - 1] << (7 - i)) & 0x80808080;
        store_i(stored + i * LINE, (vi)line);
    }
}

static bool pack_panel(const float *values, int rows, int width, int bits, bool is_rough,
                       uint8_t *tile) {
    vi is_finite = splat_i(-1);
    float bias = (float)(1 << (bits - 1));
    for (int start = 0; start < width; start += GROUP, tile += tile_bytes(bits))
        for (int vec = 0; vec < PANEL_VECS; vec++) {
            union {
                vf vectors[GROUP];
                float lanes[GROUP][LANES];
            } x = {{{0}}};
            for (int lane = 0; lane < min_int(LANES, rows - vec * LANES); lane++) {
                const float *row = values + (size_t)(vec * LANES + lane) * width + start;
                prefetch_bytes(row, 2 * sizeof(float) * GROUP, sizeof(float) * GROUP);
                UNROLL_BY(8)
                for (int i = 0; i < min_int(GROUP, width - start); i++) x.lanes[i][lane] = row[i];
            }
            rotate_weights(x.vectors);
            is_finite &= vabs(x.vectors[0]) < INF; /* it is the mean of them all */

            vf scale = search_scale(x.vectors, bits, is_rough), gain = reciprocal(scale);
            narrow16(tile + 2 * vec * LANES, (vi)scale >> 16);
            vu lines[GROUP_LINES] = {{0}};
            for (int i = 0; i < GROUP; i++) {
                vf code = nearest_level(x.vectors[i] * gain, bias) + bias;
                lines[i / 4] |= (vu)rounded_product(code, splat_f(1)) << 8 * (i % 4);
            }
            for (int run = 0; run < GROUP_LINES / RUN; run++)
                compress_run(lines + run * RUN, bits,
                             tile + TILE_HEADER + run * bits * LINE + vec * sizeof(vu));
        }
    for (int lane = 0; lane < LANES; lane++)
        if (!is_finite[lane]) return false;
    return true;
}

static void unpack_row(const Matrix *matrix, int row, float scale, float *out) {
    int bits = matrix->bits, vec = row % PANEL / LANES, lane = row % LANES;
    const uint8_t *tile = panel_tiles(matrix, row / PANEL);
    for (int group = 0; group < matrix->groups; group++, tile += tile_bytes(bits), out += GROUP) {
        for (int run = 0; run < GROUP_LINES / RUN; run++) {
            const uint8_t *stored = tile + TILE_HEADER + run * bits * LINE + vec * sizeof(vb);
            vb lines[RUN];
            WITH_CONSTANT_BITS(bits, expand_run, stored, false, lines)
            for (int i = 0; i < 4 * RUN; i++)
                out[4 * RUN * run + i] =
                    (float)(lines[i / 4][4 * lane + i % 4] - (1 << (bits - 1)));
        }
        vf x[GROUP_VECS];
        for (int v = 0; v < GROUP_VECS; v++) x[v] = load_f(out + v * LANES);
        hadamard(x);
        float group_scale = tile_scales(tile, vec)[lane] * scale;
        for (int v = 0; v < GROUP_VECS; v++) {
            if (matrix->balance) x[v] *= load_f(matrix->balance + group * GROUP + v * LANES);
            store_f(out + v * LANES, x[v] * group_scale);
        }
    }
}
