/* Norms, activations and products of floats, each on its own. */
#pragma once

#include "activations.h"
#include "heads.h"

static void copy_head(const HeadRecipe *recipe, const float *x, const float *angles, float scale,
                      bool accumulate, float *out) {
    int size = recipe->size;
    const float *norm = recipe->norm;
    if (norm) scale *= inverse_rms(x, size, recipe->eps);
    for (int i = 0; i < size; i += LANES) {
        vf value = load_some(x + i, size - i) * scale;
        if (norm) value *= load_f(norm + i);
        store_some(out + i, size - i, accumulate ? load_some(out + i, size - i) + value : value);
    }
    rotate_head(out, angles, recipe->rotary_half);
}

static void layer_norm(const float *x, int count, const float *weights, float eps, float *out) {
    vf sums[SUM_VECS] = {{0}};
    for (int i = 0; i < count; i += 16)
        UNROLLED_FOR (int v = 0; v < SUM_VECS; v++)
            sums[v] += load_some(x + i + v * LANES, count - i - v * LANES);
    float mean = fold_sums(sums) / (float)count;
    for (int i = 0; i < count; i += LANES)
        store_some(out + i, count - i, load_some(x + i, count - i) - mean);
    float inverse = inverse_rms(out, count, eps);
    for (int i = 0; i < count; i += LANES)
        store_some(out + i, count - i,
                   vfma(load_some(out + i, count - i) * inverse, load_some(weights + i, count - i),
                        load_some(weights + count + i, count - i)));
}

/* By formula 7.1.26 of Abramowitz and Stegun for erfc. */
INLINE vf normal_cdf(vf x) {
    vf t = 1 / (1 + vabs(x) * (0.3275911f * 0.70710678f));
    vf series = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t;
    vf tail = 0.5f * (series + 0.254829592f) * t * vexp2(x * x * (-0.5f * LOG2_E));
    return select_f(x < 0, tail, 1 - tail);
}

INLINE vf vtanh(vf x) {
    vf small = vexp2(vabs(x) * (-2 * LOG2_E)), magnitude = (1 - small) / (1 + small);
    return select_f(x < 0, -magnitude, magnitude);
}

INLINE vf activated(Activation activation, float cap, vf x) {
    switch (activation) {
    case GELU: return x * normal_cdf(x);
    case GELU_TANH: return times_sigmoid(x, x * (1.59576912f * LOG2_E) * (1 + 0.044715f * x * x));
    case RELU: return select_f(x > 0, x, (vf){0});
    case SILU: return times_sigmoid(x, x * LOG2_E);
    case SIGMOID: return times_sigmoid(splat_f(1), x * LOG2_E);
    default: return cap * vtanh(x * (1 / cap));
    }
}

static void activate(Activation activation, float cap, const float *x, int count, float *out) {
    for (int i = 0; i < count; i += LANES) {
        vf value = load_some(x + i, count - i);
        /* A NaN stays one, so that the sampler can report it. */
        store_some(out + i, count - i,
                   select_f(value <= INF, activated(activation, cap, value), value));
    }
}

/* A minimax fit, within 1.3e-4: far less than the rounding to 8 bits that follows. */
INLINE vf rough_gelu(vf x) {
    static const float TERMS[] = {-5.9236296e-10f, 6.10525565e-8f, -2.60348372e-6f, 6.16950008e-5f,
                                  -9.17987894e-4f, 9.1980257e-3f,  -6.54164936e-2f, 0.398474f};
    vf floored = vmax(splat_f(-4), x), within = -vmax(splat_f(-4), -floored),
       square = within * within;
    vf series = splat_f(TERMS[0]);
    UNROLLED_FOR (int i = 1; i < 8; i++) series = vfma(series, square, splat_f(TERMS[i]));
    return floored * vfma(series, within, splat_f(0.5f));
}

static void activate_group(Activation activation, const float *sums, int first_row, int rows,
                           int group, const Codes *out) {
    for (int row = 0; row < rows; row++) {
        vf values[GROUP_VECS];
        UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++)
            values[v] =
                load_f(sums + (v / PANEL_VECS * rows + row) * PANEL + v % PANEL_VECS * LANES);
        if (activation == GELU)
            UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++) values[v] = rough_gelu(values[v]);
        else
            activate(activation, 1, (float *)values, GROUP, (float *)values);
        quantize_group(values, out, group, first_row + row);
    }
}

static void multiply(const float *x, const float *y, bool is_single, int count, float *out) {
    vf single = splat_f(*y);
    for (int i = 0; i < count; i += LANES)
        store_some(out + i, count - i,
                   load_some(x + i, count - i) *
                       (is_single ? single : load_some(y + i, count - i)));
}
