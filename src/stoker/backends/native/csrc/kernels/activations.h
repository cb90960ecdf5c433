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

static void gate_group(const Gating *gating, const float *sums, int first_row, int rows, int group,
                       Codes *out) {
    size_t panel_size = (size_t)rows * PANEL;
    float linear = gating->linear * LOG2_E, cubic = gating->cubic * LOG2_E;
    vf floor = splat_f(-gating->limit), up_offset = splat_f(gating->up_offset);
    for (int row = 0; row < rows; row++) {
        vf values[GROUP_VECS];
        UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++) {
            const float *at =
                sums + v / PANEL_VECS * panel_size + row * PANEL + v % PANEL_VECS * LANES;
            /* With the limit first, vmax lets a NaN through. */
            vf gate = -vmax(floor, -load_f(at));
            vf up = vmax(floor, -vmax(floor, -load_f(at + 2 * panel_size))) + up_offset;
            values[v] = times_sigmoid(gate * up, gate * (linear + cubic * gate * gate));
        }
        quantize_group(values, out, group, first_row + row);
    }
}
