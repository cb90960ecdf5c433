/* Primitives on 256-bit x86 vectors, with or without AVX-VNNI. */
#define LANES 8
#define TILE_VECS 2
#if defined(USE_AVX_VNNI)
#define TILE_ROWS 6
#else
#define TILE_ROWS 4
#endif
#define PRODUCT_ROWS TILE_ROWS
#include "types.h"

#if defined(USE_AVX_VNNI) && (defined(__clang__) || defined(STOKER_SIMDE))
INLINE vi dot8(vi sum, vb codes, vi x) {
    return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)x);
}
INLINE vi dot16(vi sum, vi a, vi b) {
    return (vi)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}
#elif defined(USE_AVX_VNNI)
/* Given the intrinsics, GCC copies every sum to another register and back. */
INLINE vi dot8(vi sum, vb codes, vi x) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
    return sum;
}
INLINE vi dot16(vi sum, vi a, vi b) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
#else
/* Without it, the compiler reorders a chain of integer sums and runs out of registers. */
INLINE vi in_order(vi sum) {
#if !defined(STOKER_SIMDE)
    __asm__("" : "+x"(sum));
#endif
    return sum;
}
/* Unsigned, so that it wraps as VNNI does: a NaN quantises to the most negative value. */
INLINE vi dot16(vi sum, vi a, vi b) {
    return in_order((vi)((vu)sum + (vu)_mm256_madd_epi16((__m256i)a, (__m256i)b)));
}
/* A pair of products saturates at 16 bits, which 7 bits on either side stay below. */
INLINE vi dot8(vi sum, vb codes, vi x) {
    return dot16(sum, (vi)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x),
                 (vi)_mm256_set1_epi16(1));
}

/* With 4-bit codes a whole group's sums fit in 16 bits, which spares one multiply in two. */
#define HAS_NARROW_SUMS 1
INLINE vi narrow_dot8(vi sums, vb codes, vi x) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
    return in_order((vi)_mm256_add_epi16((__m256i)sums, pairs));
}
INLINE vi widen_sums(vi sums) { return (vi)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
#endif

INLINE vb halve_sum(vb a, vb b) { return (vb)_mm256_avg_epu8((__m256i)a, (__m256i)b); }
INLINE vf vmax(vf a, vf b) { return (vf)_mm256_max_ps((__m256)a, (__m256)b); }

#if defined(STOKER_SIMDE)
#include "lanewise.h"
#else
INLINE vf vfma(vf a, vf b, vf c) { return (vf)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
INLINE vu widen16(const void *p) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE __m128i packed16(vi v) {
    return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v),
                           _mm256_extracti128_si256((__m256i)v, 1));
}
INLINE void narrow16(void *p, vi v) { _mm_storeu_si128(p, packed16(v)); }
INLINE void narrow8(void *p, vi v) {
    _mm_storel_epi64(p, _mm_packs_epi16(packed16(v), packed16(v)));
}
#endif
