/* Primitives on 256-bit x86 vectors, with or without AVX-VNNI. */
#define LANES 8
#define TILE_VECS 2
#if defined(USE_AVX_VNNI)
#define PRODUCT_ROWS 6
#else
#define PRODUCT_ROWS 4
#endif
#define TILE_ROWS 6
#define DIRECT_ROWS 6
#define KEY_VECS 2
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
INLINE vi pair_products(vb codes, vi x) {
    return (vi)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
}
INLINE vi pair_sums(vi a, vi b) { return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#include "x86_pairs.h"
#endif

INLINE vb halve_sum(vb a, vb b) { return (vb)_mm256_avg_epu8((__m256i)a, (__m256i)b); }
INLINE vf vmax(vf a, vf b) { return (vf)_mm256_max_ps((__m256)a, (__m256)b); }

#if defined(STOKER_SIMDE)
#include "lanewise.h"
#else
INLINE vf vfma(vf a, vf b, vf c) { return (vf)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
/* As a float: on Zen, the integer form takes an arithmetic unit as well as the load. */
#define HAS_BROADCAST 1
INLINE vi broadcast4(const void *p) { return (vi)_mm256_broadcast_ss(p); }
INLINE vu widen16(const void *p) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE vi widen_pairs(const void *p) { return (vi)_mm256_cvtepi8_epi16(_mm_loadu_si128(p)); }
INLINE __m128i packed16(vi v) {
    return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v),
                           _mm256_extracti128_si256((__m256i)v, 1));
}
INLINE void narrow16(void *p, vi v) { _mm_storeu_si128(p, packed16(v)); }
INLINE void narrow8(void *p, vi v) {
    _mm_storel_epi64(p, _mm_packs_epi16(packed16(v), packed16(v)));
}
#endif
