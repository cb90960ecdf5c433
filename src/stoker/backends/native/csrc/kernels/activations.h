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
    if (bits <= 6) return (int32_t)((first & 0xFFFF) | second << 16);
#endif
    return (int32_t)(first + second);
}

/* Of four lines' inputs, the sums of those that share a 16-bit lane, each in several lanes. */
INLINE vf sum_by_pair(const vf x[SUM_VECS]) {
    vf sum = x[0];
    if (SUM_VECS == 4) sum = (x[0] + x[2 % SUM_VECS]) + (x[1 % SUM_VECS] + x[3 % SUM_VECS]);
    if (SUM_VECS == 2) sum += x[1 % SUM_VECS];
    UNROLLED_FOR (int stride = LANES / 2; stride; stride /= 2)
        if (stride != 2) sum += swap_lanes(sum, stride);
    return sum;
}

/* The magnitude that becomes the code 127: the largest input's, or more if the products of
 * `narrow_lines` lines could then overflow 16 bits. Rounding adds up to a half to each code. */
INLINE vf code_range(const vf x[GROUP_VECS], int bits, bool is_calibrated) {
    vf magnitudes[GROUP_VECS], range = vabs(x[0]);
    UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++) range = vmax(range, magnitudes[v] = vabs(x[v]));
    if (bits == 8 && is_calibrated) {
        /* A weight's code is at most 255, so a pair of inputs may sum to 128. */
        UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++)
            range = vmax(range, vabs(x[v] + swap_lanes(x[v], 1)));
    } else if (bits == 7 && is_calibrated) {
        /* It is at most 127, so those of one sign among 8 inputs may sum to 258. */
        UNROLLED_FOR (int v = 0; v < GROUP_VECS; v += SUM_VECS) {
            vf doubled = sum_by_pair(magnitudes + v) + vabs(sum_by_pair(x + v));
            range = vmax(range, doubled * (127.0f / (2 * 253)));
        }
    } else if (bits == 5 || bits == 6) {
        /* The sum starts from its offset, so in effect weights are signed. It covers 32 inputs. */
        vf totals[SUM_VECS];
        UNROLLED_FOR (int v = 0; v < SUM_VECS; v++)
            totals[v] = (magnitudes[v] + magnitudes[v + SUM_VECS]) +
                        (magnitudes[v + 2 * SUM_VECS] + magnitudes[v + 3 * SUM_VECS]);
        range = vmax(range, sum_by_pair(totals) * (bits == 5 ? 127.0f / 2030 : 127.0f / 1006));
    }
    return highest_lane(range);
}

static void add_squares(const vf x[GROUP_VECS], float *squares) {
    for (int v = 0; v < GROUP_VECS; v++)
        store_f(squares + v * LANES, vfma(x[v], x[v], load_f(squares + v * LANES)));
}

INLINE void quantize_group(vf x[GROUP_VECS], const Codes *out, int group, int row) {
    if (out->squares) {
        vf copy[GROUP_VECS]; /* so that `x` can stay in registers */
        UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++) copy[v] = x[v];
        add_squares(copy, out->squares + group * GROUP);
    }
    if (out->balance)
        UNROLLED_FOR (int v = 0; v < GROUP_VECS; v++)
            x[v] *= load_f(out->balance + group * GROUP + v * LANES);
    hadamard(x);
    float limit = out->bits == 8 && !out->balance ? 63 : 127;
    float largest = code_range(x, out->bits, out->balance != NULL)[0];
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

static void quantize_row(const float *x, int width, const float *norm, float eps, Range groups,
                         const Codes *out, int row) {
    float inverse = norm ? inverse_rms(x, width, eps) : 1, tail[GROUP] = {0};
    for (int start = groups.first * GROUP; start < groups.end * GROUP; start += GROUP) {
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
                      int group, const Codes *out) {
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
                       const Codes *out) {
    if (gating->linear == 1 && gating->cubic == 0 && gating->limit == INF && gating->up_offset == 0)
        gate_rows(true, *gating, sums, first_row, rows, group, out);
    else
        gate_rows(false, *gating, sums, first_row, rows, group, out);
}
