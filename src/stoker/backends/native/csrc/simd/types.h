/* Vectors of LANES 32-bit lanes.
 *
 * An instruction set's header defines LANES and its register tiles, of at most 8 rows:
 *   PRODUCT_ROWS by TILE_VECS   for matrices, and DIRECT_ROWS by one vector for few rows
 *   TILE_ROWS by KEY_VECS       for attention
 * It then includes this file, and defines:
 *   dot8(sum, codes, x)   sum + the products of each lane's 4 unsigned and 4 signed bytes
 *   dot16(sum, a, b)      sum + the products of each lane's 2 pairs of int16
 *   halve_sum(a, b)       (a + b) / 2 in each byte, for even sums
 *   vfma(a, b, c), vmax(a, b)
 *   widen16(p), narrow16(p, v), narrow8(p, v)   between lanes and packed integers that fit
 *   widen_pairs(p)        two signed bytes as each lane's pair of int16 */
#pragma once

#define INLINE static inline __attribute__((always_inline))
#if defined(STOKER_NO_UNROLL) /* instrumented builds take minutes to compile unrolled */
#define UNROLL_BY(count)
#else
#define UNROLL_BY(count) PRAGMA(GCC unroll count)
#endif
#define UNROLLED_FOR \
    UNROLL_BY(16) for

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vs __attribute__((vector_size(4 * LANES)));
typedef uint16_t vus __attribute__((vector_size(4 * LANES)));
typedef uint8_t vb __attribute__((vector_size(4 * LANES)));
