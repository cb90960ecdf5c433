/* Primitives on Arm's NEON vectors. */
#define LANES 4
#define TILE_ROWS 4
#define PRODUCT_ROWS 4
#define DIRECT_ROWS 6
#define TILE_VECS 4
#define KEY_VECS 2
#include "types.h"

/* Both sides of this dot product are signed, so 8-bit codes have their top bit flipped first. */
#define HAS_SIGNED_DOT 1
INLINE vi dot8(vi sum, vb codes, vi x) {
    return (vi)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)x);
}
/* Each product has a lane of its own, and pairs are added only at the end. */
#define HAS_WIDE_PAIR_SUMS 1
typedef struct {
    int32x4_t low, high;
} PairSums;
INLINE PairSums dot16(PairSums sums, vi a, vi b) {
    return (PairSums){vmlal_s16(sums.low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)),
                      vmlal_high_s16(sums.high, (int16x8_t)a, (int16x8_t)b)};
}
INLINE vi total_of(PairSums sums) { return (vi)vpaddq_s32(sums.low, sums.high); }
INLINE vb halve_sum(vb a, vb b) { return (vb)vhaddq_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE vf vfma(vf a, vf b, vf c) {
    return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE vf vmax(vf a, vf b) { return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vu widen16(const void *p) { return (vu)vmovl_u16(vld1_u16(p)); }
INLINE vi widen_pairs(const void *p) { return (vi)vmovl_s8(vld1_s8(p)); }
INLINE void narrow16(void *p, vi v) { vst1_s16(p, vmovn_s32((int32x4_t)v)); }
INLINE void narrow8(void *p, vi v) {
    int16x4_t half = vmovn_s32((int32x4_t)v);
    int8x8_t bytes = vmovn_s16(vcombine_s16(half, half));
    __builtin_memcpy(p, &bytes, 4);
}
