/* Vector helpers built on any set's primitives.
 *
 * Results must not depend on LANES, on the batch or on the thread. So sums of floats are kept in 16
 * logical lanes and folded in one fixed order, and the build forbids implicit fused operations. */
#pragma once

#define GROUP_VECS (GROUP / LANES)
#define PANEL_VECS (PANEL / LANES)
#define SUM_VECS (16 / LANES)
#define INF __builtin_inff()

/* WITH_CONSTANT_ROWS(n, most, body, ...) calls body(n, ...) with n as a constant up to `most`, so
 * that a tile's sums stay in registers. */
#define ROW_CASE(n, most, body, ...)                         \
    case n:                                                  \
        if (n <= most) body(n <= most ? n : 1, __VA_ARGS__); \
        break;
#define WITH_CONSTANT_ROWS(rows, ...) \
    switch (rows) {                   \
        ROW_CASE(1, __VA_ARGS__)      \
        ROW_CASE(2, __VA_ARGS__)      \
        ROW_CASE(3, __VA_ARGS__)      \
        ROW_CASE(4, __VA_ARGS__)      \
        ROW_CASE(5, __VA_ARGS__)      \
        ROW_CASE(6, __VA_ARGS__)      \
        ROW_CASE(7, __VA_ARGS__)      \
        ROW_CASE(8, __VA_ARGS__)      \
    }

#if !defined(HAS_WIDE_PAIR_SUMS)
/* What `dot16` adds onto. */
typedef vi PairSums;
INLINE vi total_of(PairSums sums) { return sums; }
#endif

typedef vi unaligned_vi __attribute__((aligned(1), may_alias));
typedef int32_t unaligned_i32 __attribute__((aligned(1), may_alias));

INLINE vi load_i(const void *p) { return *(const unaligned_vi *)p; }
INLINE vf load_f(const float *p) { return (vf)load_i(p); }
INLINE void store_i(void *p, vi v) { *(unaligned_vi *)p = v; }
INLINE void store_f(float *p, vf v) { store_i(p, (vi)v); }
INLINE vi splat_i(int32_t x) { return (vi){0} + x; }
INLINE vf splat_f(float x) { return x - (vf){0}; }
#if !defined(HAS_BROADCAST)
INLINE vi broadcast4(const void *p) { return splat_i(*(const unaligned_i32 *)p); }
#endif

/* The first `count` lanes, or all if it is more, for rows that have no padding. The rest read 0. */
INLINE vf load_some(const float *p, int count) {
    if (count >= LANES) return load_f(p);
    float lanes[LANES] = {0};
    for (int i = 0; i < count; i++) lanes[i] = p[i];
    return load_f(lanes);
}
INLINE void store_some(float *p, int count, vf v) {
    if (count >= LANES) {
        store_f(p, v);
        return;
    }
    float lanes[LANES];
    store_f(lanes, v);
    for (int i = 0; i < count; i++) p[i] = lanes[i];
}

INLINE vi lane_index(void) {
    static const int32_t index[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_i(index);
}

INLINE vf select_f(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf vabs(vf x) { return (vf)((vi)x & 0x7FFFFFFF); }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }

/* Adding this leaves the nearest integer in the low bits, for |x| < 2^22. */
#define ROUNDER 0x1.8p23f
INLINE vi rounded_product(vf a, vf b) {
    return (vi)((vu)vfma(a, b, splat_f(ROUNDER)) - (vu)splat_f(ROUNDER));
}

/* Exchanges lanes i and i ^ stride. */
INLINE vf swap_lanes(vf x, int stride) {
#if defined(__clang__)
    vf swapped = x;
    UNROLLED_FOR (int i = 0; i < LANES; i++) swapped[i] = x[i ^ stride];
    return swapped;
#else
    return __builtin_shuffle(x, lane_index() ^ stride);
#endif
}

/* In every lane. */
INLINE vf highest_lane(vf x) {
    UNROLLED_FOR (int stride = LANES / 2; stride; stride /= 2) x = vmax(x, swap_lanes(x, stride));
    return x;
}

/* Destroys `sums`. */
INLINE float fold_sums(vf sums[SUM_VECS]) {
    UNROLLED_FOR (int half = SUM_VECS / 2; half; half /= 2)
        UNROLLED_FOR (int i = 0; i < half; i++) sums[i] += sums[i + half];
    vf x = sums[0];
    UNROLLED_FOR (int stride = LANES / 2; stride; stride /= 2) x += swap_lanes(x, stride);
    return x[0];
}

INLINE float sum_of_squares(const float *x, int count) {
    vf sums[SUM_VECS] = {{0}};
    float tail[16] = {0};
    for (int i = 0; i < count; i += 16) {
        const float *run = x + i;
        if (count - i < 16) run = __builtin_memcpy(tail, run, sizeof(float) * (count - i));
        UNROLLED_FOR (int v = 0; v < SUM_VECS; v++)
            sums[v] = vfma(load_f(run + v * LANES), load_f(run + v * LANES), sums[v]);
    }
    return fold_sums(sums);
}

INLINE float inverse_rms(const float *x, int count, float eps) {
    return 1 / __builtin_sqrtf(sum_of_squares(x, count) / (float)count + eps);
}

/* What scales `largest` to `limit`; finite, even for a row of zeros. */
INLINE float quantizer_gain(float largest, float limit) {
    return limit / (largest > 1e-30f ? largest : 1e-30f);
}

/* 2^x for x <= 127, within 3e-6 of it. Below 2^-60 it is 0, which keeps later products normal. */
INLINE vf vexp2(vf x) {
    vf shifted = x + ROUNDER, fraction = x - (shifted - ROUNDER);
    vf power = vfma(fraction, splat_f(9.57010e-3f), splat_f(5.591786e-2f));
    power = vfma(power, fraction, splat_f(2.4024744e-1f));
    power = vfma(power, fraction, splat_f(6.931218e-1f));
    power = vfma(power, fraction, splat_f(9.9999928e-1f));
    return (vf)((x > -60.0f) & (vi)((vu)power + ((vu)shifted << 23)));
}
#define LOG2_E 1.44269504f

/* x * sigmoid(exponent / LOG2_E). */
INLINE vf times_sigmoid(vf x, vf exponent) {
    return x / (1 + vexp2(-vmax(exponent, splat_f(-60))));
}

INLINE vf hadamard_lanes(vf x) {
    UNROLLED_FOR (int stride = 1; stride < LANES; stride *= 2) {
        vf sign = select_f((lane_index() & stride) != 0, splat_f(-1), splat_f(1));
        x = vfma(x, sign, swap_lanes(x, stride));
    }
    return x;
}

/* The Hadamard transform of one group, not normalised: applied twice it multiplies by GROUP. */
INLINE void hadamard(vf x[GROUP_VECS]) {
    UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++) x[v] = hadamard_lanes(x[v]);
    UNROLLED_FOR (int stride = 1; stride < GROUP_VECS; stride *= 2)
        UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++)
            if (!(v & stride)) {
                vf low = x[v], high = x[v + stride];
                x[v] = low + high;
                x[v + stride] = low - high;
            }
}

/* The address may be past the end of an allocation: a prefetch never faults. */
INLINE void prefetch_bytes(const void *base, size_t offset, size_t count) {
    UNROLLED_FOR (size_t i = 0; i < count; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)base + offset + i));
}

/* Into the L2 cache, for what is too far ahead to stay in the L1. */
INLINE void prefetch_far(const void *base, size_t offset, size_t count) {
    UNROLLED_FOR (size_t i = 0; i < count; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)base + offset + i), 0, 2);
}

/* The same pointer, but the compiler cannot lift its loads out of a loop and then spill them. */
INLINE const void *opaque(const void *pointer) {
    __asm__ volatile("" : "+r"(pointer));
    return pointer;
}
