/* Primitives on 512-bit x86 vectors, with or without VNNI. */
#define LANES 16
#define TILE_ROWS 8
#define PRODUCT_ROWS 6
#define DIRECT_ROWS 6
#define TILE_VECS 2
#define KEY_VECS 2
#include "types.h"

#if !defined(USE_VNNI)
INLINE vi pair_products(vb codes, vi x) {
    return (vi)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
}
INLINE vi pair_sums(vi a, vi b) { return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#include "x86_pairs.h"
#elif defined(__clang__) || defined(STOKER_SIMDE)
INLINE vi dot8(vi sum, vb codes, vi x) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
}
INLINE vi dot16(vi sum, vi a, vi b) {
    return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
#else
/* Given the intrinsics, GCC copies every sum to another register and back. */
INLINE vi dot8(vi sum, vb codes, vi x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
    return sum;
}
INLINE vi dot16(vi sum, vi a, vi b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#endif

INLINE vb halve_sum(vb a, vb b) { return (vb)_mm512_avg_epu8((__m512i)a, (__m512i)b); }
INLINE vf vmax(vf a, vf b) { return (vf)_mm512_max_ps((__m512)a, (__m512)b); }

#if defined(STOKER_SIMDE)
#include "lanewise.h"
#else
INLINE vf vfma(vf a, vf b, vf c) { return (vf)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE vu widen16(const void *p) { return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
INLINE vi widen_pairs(const void *p) { return (vi)_mm512_cvtepi8_epi16(_mm256_loadu_si256(p)); }
INLINE void narrow16(void *p, vi v) { _mm256_storeu_si256(p, _mm512_cvtepi32_epi16((__m512i)v)); }
INLINE void narrow8(void *p, vi v) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)v)); }
#endif
