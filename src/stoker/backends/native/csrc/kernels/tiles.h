/* From stored tiles to a byte for each code. */
#pragma once

enum {
    RUN = 8,              /* lines that are compressed together */
    PREFETCH_AHEAD = 4096 /* bytes; enough to cover the latency of memory */
};

/* Calls body(bits, ...) with the bits as a constant. */
#define WITH_CONSTANT_BITS(bits, body, ...) \
    switch (bits) {                         \
    case 4: body(4, __VA_ARGS__); break;    \
    case 5: body(5, __VA_ARGS__); break;    \
    case 6: body(6, __VA_ARGS__); break;    \
    case 7: body(7, __VA_ARGS__); break;    \
    default: body(8, __VA_ARGS__);          \
    }

#if defined(HAS_SIGNED_DOT)
enum { SIGNED_CODES = true };
#else
enum { SIGNED_CODES = false };
#endif

/* Bits cross from byte to byte, so the caller masks them before or after. */
INLINE vb shifted_down(vb bytes, int count) { return (vb)((vu)bytes >> count); }

/* One vector from each of a run's lines. `is_signed` takes the bias off 8-bit codes. */
INLINE void expand_run(int bits, const uint8_t *stored, bool is_signed, vb lines[RUN]) {
    UNROLLED_FOR (int i = 0; i < bits; i++) {
        vb bytes = (vb)load_i(stored + i * LINE);
        vb low = bytes & (uint8_t)((1 << bits) - 1), top = bytes ^ low;
        if (bits == 4) {
            lines[2 * i] = low;
            lines[2 * i + 1] = shifted_down(bytes, 4) & 0x0F;
            continue;
        }
        lines[i] = bits == 8 && is_signed ? bytes ^ 0x80 : low;
        if (bits == 5 && i < 3) lines[5 + i] = shifted_down(top, 3);
        if (bits == 5 && i >= 3) {
            lines[2 + i] |= shifted_down(bytes, 6) & 3;
            lines[7] |= shifted_down(bytes, 8 - i) & (uint8_t)(i - 2);
        }
        if (bits == 6) lines[6 + i / 3] = shifted_down(i % 3 ? lines[6 + i / 3] | top : top, 2);
        if (bits == 7) lines[7] = halve_sum(i ? lines[7] : (vb){0}, top);
    }
}

INLINE const uint8_t *stored_run(const uint8_t *tile, int bits, int run, int vec) {
    return tile + TILE_HEADER + run * bits * LINE + vec * sizeof(vb);
}

INLINE vf tile_scales(const uint8_t *tile, int vec) {
    return (vf)(widen16(tile + 2 * vec * LANES) << 16);
}

/* Fetches the `part`th of `parts` of the tile that is PREFETCH_AHEAD further on. */
INLINE void prefetch_part(const uint8_t *tile, int bits, int part, int parts) {
    size_t bytes = tile_bytes(bits) / parts;
    prefetch_bytes(tile, PREFETCH_AHEAD + part * bytes, bytes);
}

/* A tile with a byte for each code, which is how 8-bit tiles are stored. */
typedef struct {
    uint8_t header[TILE_HEADER], lines[GROUP_LINES][LINE];
} Expanded;

INLINE void expand_tile(int bits, const uint8_t *tile, Expanded *out) {
    __builtin_memcpy(out->header, tile, TILE_HEADER);
    UNROLL_BY(1)
    for (int run = 0; run < GROUP_LINES / RUN; run++)
        for (int vec = 0; vec < PANEL_VECS; vec++) {
            vb lines[RUN];
            expand_run(bits, stored_run(tile, bits, run, vec), SIGNED_CODES, lines);
            UNROLLED_FOR (int i = 0; i < RUN; i++)
                store_i(out->lines[run * RUN + i] + vec * sizeof(vb), (vi)lines[i]);
        }
}

/* In `buffer`, or where they are if that is the same. */
static inline const Expanded *expand_tiles(const uint8_t *tiles, int bits, int count,
                                           Expanded *buffer) {
    if (bits == 8 && !SIGNED_CODES) return (const Expanded *)tiles;
    for (int i = 0; i < count; i++, tiles += tile_bytes(bits))
        WITH_CONSTANT_BITS(bits, expand_tile, tiles, &buffer[i])
    return buffer;
}

/* A panel's sums start from its bias. */
INLINE void start_sums(const Matrix *matrix, int panel, int rows, float *sums) {
    for (int vec = 0; vec < PANEL_VECS; vec++) {
        vf bias =
            matrix->bias ? load_f(matrix->bias + (size_t)panel * PANEL + vec * LANES) : (vf){0};
        for (int row = 0; row < rows; row++) store_f(sums + row * PANEL + vec * LANES, bias);
    }
}
