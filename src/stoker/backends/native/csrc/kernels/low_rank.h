/* The two thin products of a LoRA adapter. A lane holds one output, and sums it in the order of
 * the inputs. */
#pragma once

#include "tiles.h"

#define THIN_VECS (THIN / LANES)

/* Adds `x` times `width` inputs of a strip onto each row of `sums`. */
INLINE void thin_tile(int rows, const uint32_t *strip, int width, const float *x, size_t stride,
                      float *const *sums) {
    vf even[THIN_ROWS][THIN_VECS], odd[THIN_ROWS][THIN_VECS];
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < THIN_VECS; v++) even[r][v] = odd[r][v] = (vf){0};
    for (int i = 0; i < width; i += 2, strip += THIN) {
        prefetch_bytes(strip, PREFETCH_AHEAD, sizeof(uint32_t) * THIN);
        UNROLLED_FOR (int v = 0; v < THIN_VECS; v++) {
            vu pairs = (vu)load_i(strip + v * LANES);
            UNROLLED_FOR (int r = 0; r < rows; r++) {
                even[r][v] = vfma((vf)(pairs << 16), splat_f(x[r * stride + i]), even[r][v]);
                odd[r][v] =
                    vfma((vf)(pairs & 0xFFFF0000u), splat_f(x[r * stride + i + 1]), odd[r][v]);
            }
        }
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < THIN_VECS; v++) {
            float *sum = sums[r] + v * LANES;
            store_f(sum, load_f(sum) + (even[r][v] + odd[r][v]));
        }
}

INLINE void widen_codes(const int8_t *codes, float scale, float *out) {
    UNROLLED_FOR (int i = 0; i < GROUP; i += LANES) {
        typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
        store_f(out + i,
                to_float(__builtin_convertvector(*(const bytes *)(codes + i), vi)) * scale);
    }
}

static void shrink(const LowRank *change, Range strips, const Codes *x, int groups, const int *rows,
                   int count, Destination out) {
    _Alignas(64) float inputs[THIN_ROWS * GROUP];
    for (int group = 0; group < groups; group++) {
        for (int r = 0; r < count; r++) {
            size_t index = (size_t)group * x->stride + rows[r];
            widen_codes(x->codes + index * GROUP, x->scales[index].scale, inputs + r * GROUP);
        }
        for (int strip = strips.first; strip < strips.end; strip++) {
            float *sums[THIN_ROWS];
            for (int r = 0; r < count; r++) {
                sums[r] = out.first_row + r * out.stride + strip * THIN;
                if (!group) __builtin_memset(sums[r], 0, sizeof(float) * THIN);
            }
            const uint32_t *pairs = change->a + ((size_t)strip * groups + group) * GROUP / 2 * THIN;
            WITH_CONSTANT_ROWS(count, THIN_ROWS, thin_tile, pairs, GROUP, inputs, GROUP, sums)
        }
    }
}

static void expand(const LowRank *change, int panel, const float *x, size_t stride, const int *rows,
                   int count, int first_row, float *out) {
    for (int done = 0; done < count; done += THIN_ROWS) {
        int own = min_int(count - done, THIN_ROWS);
        for (int half = 0; half < PANEL / THIN; half++) {
            size_t strip = (size_t)panel * (PANEL / THIN) + half;
            float *sums[THIN_ROWS];
            for (int r = 0; r < own; r++)
                sums[r] = out + (rows[done + r] - first_row) * PANEL + half * THIN;
            WITH_CONSTANT_ROWS(own, THIN_ROWS, thin_tile,
                               change->b + strip * change->span / 2 * THIN, change->span,
                               x + done * stride + change->firsts[strip], stride, sums)
        }
    }
}
