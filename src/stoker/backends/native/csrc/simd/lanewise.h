/* Primitives one lane at a time, for where there is no instruction to name. */
#pragma once

INLINE vf vfma(vf a, vf b, vf c) {
    /* The product is exact as a double, so this all but always equals a fused operation, and it
     * is many times faster than libm's exact emulation. */
    for (int i = 0; i < LANES; i++) c[i] = (float)((double)a[i] * b[i] + c[i]);
    return c;
}
INLINE vu widen16(const void *p) {
    vu lanes = {0};
    for (int i = 0; i < LANES; i++) lanes[i] = ((const uint16_t *)p)[i];
    return lanes;
}
INLINE void narrow16(void *p, vi v) {
    for (int i = 0; i < LANES; i++) ((int16_t *)p)[i] = (int16_t)v[i];
}
INLINE void narrow8(void *p, vi v) {
    for (int i = 0; i < LANES; i++) ((int8_t *)p)[i] = (int8_t)v[i];
}
