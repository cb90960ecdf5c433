/* Primitives one lane at a time, for where there is no instruction to name. */
#pragma once

INLINE float fused(float a, float b, float c) {
#if !defined(__FP_FAST_FMAF)
    /* libm's emulation is slow. Rounding through a double gives the same float, unless that double
     * is halfway between two floats or too small to be a normal one. */
    union {
        double value;
        uint64_t bits;
    } sum = {(double)a * b + c};
    bool is_tiny = sum.value != 0 && __builtin_fabs(sum.value) < 0x1p-126;
    if ((sum.bits & 0x1FFFFFFF) != 0x10000000 && !is_tiny) return (float)sum.value;
#endif
    return __builtin_fmaf(a, b, c);
}
static vf vfma(vf a, vf b, vf c) {
    for (int i = 0; i < LANES; i++) c[i] = fused(a[i], b[i], c[i]);
    return c;
}
INLINE vu widen16(const void *p) {
    vu lanes = {0};
    for (int i = 0; i < LANES; i++) lanes[i] = ((const uint16_t *)p)[i];
    return lanes;
}
INLINE vi widen_pairs(const void *p) {
    vs pairs = {0};
    for (int i = 0; i < 2 * LANES; i++) pairs[i] = ((const int8_t *)p)[i];
    return (vi)pairs;
}
INLINE void narrow16(void *p, vi v) {
    for (int i = 0; i < LANES; i++) ((int16_t *)p)[i] = (int16_t)v[i];
}
INLINE void narrow8(void *p, vi v) {
    for (int i = 0; i < LANES; i++) ((int8_t *)p)[i] = (int8_t)v[i];
}
