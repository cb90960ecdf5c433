/* From floats to the rotated, quantised inputs of a matrix product. */
#pragma once

/* The start of each sum: minus the weights' bias times the inputs that the sum covers. */
INLINE int32_t group_offset(vi lane_totals, int bits) {
#if defined(HAS_SIGNED_DOT)
    if (bits == 8) return 0;
#endif
    vu totals = (vu)lane_totals;
    UNROLLED_FOR (int stride = LANES / 2; stride; stride /= 2)
        if (stride != 2) totals += (vu)swap_lanes((vf)totals, stride);
    /* Lane 0 has the first pair of every four inputs, and lane 2 the second. */
    uint32_t first = -(totals[0] << (bits - 1)), second = -(totals[2] << (bits - 1));
#if defined(HAS_NARROW_SUMS)
    if (bits == 4) return (int32_t)((first & 0xFFFF) | second << 16);
#endif
    return (int32_t)(first + second);
}

INLINE void quantize_group(vf x[GROUP_VECS], Codes *out, int group, int row) {
    hadamard(x);
    vf magnitude = vabs(x[0]);
    UNROLLED_FOR (int v = 1; v < GROUP_VECS; v++) magnitude = vmax(magnitude, vabs(x[v]));
    /* One side of a product has at most 7 bits, so that AVX2's sums of two cannot saturate. */
    float limit = out->bits == 8 ? 63 : 127, largest = highest_lane(magnitude)[0];
    vf gain = splat_f(quantizer_gain(largest, limit));

    size_t index = (size_t)group * out->stride + row;
    vu totals = {0};
    UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++) {
        vi codes = rounded_product(x[v], gain);
        narrow8(out->codes + index * GROUP + v * LANES, codes);
        totals += (vu)codes;
    }
    out->scales[index] = (GroupScale){largest * (1 / limit), group_offset((vi)totals, out->bits)};
}

static void quantize_row(const float *x, int width, const float *norm, float eps, Codes *out,
                         int row) {
    float inverse = norm ? inverse_rms(x, width, eps) : 1, tail[GROUP] = {0};
    for (int start = 0; start < width; start += GROUP) {
        const float *run = x + start;
        if (width - start < GROUP)
            run = __builtin_memcpy(tail, run, sizeof(float) * (width - start));
        /* The next row, and where its codes will go. */
        prefetch_bytes(x + start, sizeof(float) * round_up(width, GROUP), sizeof(float) * GROUP);
        prefetch_bytes(out->codes, ((size_t)(start / GROUP) * out->stride + row + 1) * GROUP,
                       GROUP);
        vf values[GROUP_VECS];
        UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++) {
            values[v] = load_f(run + v * LANES);
            if (norm) values[v] = values[v] * inverse * load_f(norm + start + v * LANES);
        }
        quantize_group(values, out, start / GROUP, row);
    }
}

INLINE vf gated(Gating gating, vf gate, vf up) {
    /* With the limit first, vmax lets a NaN through. */
    vf floor = splat_f(-gating.limit);
    gate = -vmax(floor, -gate);
    up = vmax(floor, -vmax(floor, -up)) + gating.up_offset;
    vf slope = gating.linear * LOG2_E + gating.cubic * LOG2_E * gate * gate;
    return times_sigmoid(gate * up, gate * slope);
}

INLINE void gate_rows(bool is_silu, Gating gating, const float *sums, int first_row, int rows,
                      int group, Codes *out) {
    size_t panel_size = (size_t)rows * PANEL;
    for (int row = 0; row < rows; row++) {
        vf values[GROUP_VECS];
        UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++) {
            const float *at =
                sums + v / PANEL_VECS * panel_size + row * PANEL + v % PANEL_VECS * LANES;
            vf gate = load_f(at), up = load_f(at + 2 * panel_size);
            values[v] = is_silu ? times_sigmoid(gate * up, gate * LOG2_E) : gated(gating, gate, up);
        }
        quantize_group(values, out, group, first_row + row);
    }
}

static void gate_group(const Gating *gating, const float *sums, int first_row, int rows, int group,
                       Codes *out) {
    if (gating->linear == 1 && gating->cubic == 0 && gating->limit == INF && gating->up_offset == 0)
        gate_rows(true, *gating, sums, first_row, rows, group, out);
    else
        gate_rows(false, *gating, sums, first_row, rows, group, out);
}
