/* Products of several rows on Arm's 8-bit matrix instructions: Graviton 3 and later. All else is
 * the dot product set's. */
#include "kernels.h"

#if defined(HAVE_I8MM_KERNELS)
#include <arm_neon.h>

#if defined(__clang__)
BEGIN_TARGET("dotprod,i8mm")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")
#endif
#include "../simd/neon.h"

#include "../simd/common.h"

#include "../kernels/tiles.h"

enum { ROW_PAIRS = 2 }; /* of a register tile, which is TILE_VECS vectors wide */

/* The instruction multiplies two rows of 8 inputs by two outputs' 8 codes. So for each two lines,
 * the first comes to hold each vector's first two outputs, and the second its other two. */
static void pair_lines(Expanded *tile) {
    for (int line = 0; line < GROUP_LINES; line += 2)
        UNROLLED_FOR (size_t at = 0; at < LINE; at += sizeof(vi)) {
            int32x4_t first = (int32x4_t)load_i(tile->lines[line] + at);
            int32x4_t second = (int32x4_t)load_i(tile->lines[line + 1] + at);
            store_i(tile->lines[line] + at, (vi)vzip1q_s32(first, second));
            store_i(tile->lines[line + 1] + at, (vi)vzip2q_s32(first, second));
        }
}

/* The first halves of two vectors, or else their second halves. */
INLINE vi halves(bool second, vi a, vi b) {
    return (vi)(second ? vzip2q_s64((int64x2_t)a, (int64x2_t)b)
                       : vzip1q_s64((int64x2_t)a, (int64x2_t)b));
}

/* One group, for TILE_VECS vectors from `first`. An odd row is paired with whatever follows it. */
INLINE void multiply_pairs(int pairs, int rows, const Expanded *tile, int first, const int8_t *x,
                           const GroupScale *scales, float *totals) {
    int32x4_t sums[ROW_PAIRS][TILE_VECS][2];
    UNROLLED_FOR (int p = 0; p < pairs; p++)
        UNROLLED_FOR (int v = 0; v < TILE_VECS; v++) sums[p][v][0] = sums[p][v][1] = vdupq_n_s32(0);
    UNROLLED_FOR (int line = 0; line < GROUP_LINES; line += 2)
        UNROLLED_FOR (int p = 0; p < pairs; p++) {
            const int8_t *upper = x + 2 * p * GROUP + line / 4 * sizeof(vi);
            vi inputs = halves(line & 2, load_i(upper), load_i(upper + GROUP));
            UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
                UNROLLED_FOR (int half = 0; half < 2; half++) {
                    vi codes = load_i(tile->lines[line + half] + (first + v) * sizeof(vi));
                    sums[p][v][half] =
                        vmmlaq_s32(sums[p][v][half], (int8x16_t)inputs, (int8x16_t)codes);
                }
        }
    UNROLLED_FOR (int r = 0; r < 2 * pairs; r++)
        UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
            if (r < rows) {
                vu sum = (vu)halves(r % 2, (vi)sums[r / 2][v][0], (vi)sums[r / 2][v][1]);
                vf scale = tile_scales(tile->header, first + v) * scales[r].scale;
                float *at = totals + r * PANEL + (first + v) * LANES;
                store_f(at,
                        vfma(to_float((vi)(sum + (uint32_t)scales[r].offset)), scale, load_f(at)));
            }
}

static void multiply_panel(const Matrix *matrix, int panel, const Codes *x, int first_row, int rows,
                           float *totals) {
    start_sums(matrix, panel, rows, totals);
    _Alignas(64) Expanded tile;
    int bits = matrix->bits, row_tiles = ceil_div(rows, 2 * ROW_PAIRS);
    const uint8_t *stored = panel_tiles(matrix, panel);
    for (int group = 0; group < matrix->groups; group++, stored += tile_bytes(bits)) {
        expand_tiles(stored, bits, 1, &tile);
        pair_lines(&tile);
        for (int part = 0, row = 0; part < row_tiles; part++, row += 2 * ROW_PAIRS) {
            size_t index = (size_t)group * x->stride + first_row + row;
            const int8_t *codes = x->codes + index * GROUP;
            prefetch_part(stored, bits, part, row_tiles);
            UNROLL_BY(1)
            for (int first = 0; first < PANEL_VECS; first += TILE_VECS)
                if (rows - row > 2)
                    multiply_pairs(2, rows - row, &tile, first, opaque(codes), x->scales + index,
                                   totals + row * PANEL);
                else
                    multiply_pairs(1, rows - row, &tile, first, opaque(codes), x->scales + index,
                                   totals + row * PANEL);
        }
    }
}

void i8mm_multiply_panels(const Matrix *matrix, Range panels, const Codes *x, Range rows,
                          float *sums, Destination out) {
    int count = rows.end - rows.first;
    if (count <= DIRECT_ROWS) {
        arm_dot_kernels.multiply_panels(matrix, panels, x, rows, sums, out);
        return;
    }
    for (int panel = panels.first; panel < panels.end; panel++, sums += count * PANEL)
        multiply_panel(matrix, panel, x, rows.first, count, sums);
}
END_TARGET
#endif
