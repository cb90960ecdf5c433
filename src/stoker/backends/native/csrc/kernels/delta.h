/* Gated DeltaNet and Mamba-2. A lane holds one column of the state, and sums it in the order of
 * the keys. */
#pragma once

static void convolve(const HeadFilter *filter, const float *const *inputs, float *out) {
    int size = filter->size, padded = padded_head(size), i = 0;
    for (; i < size; i += LANES) {
        vf sum = filter->bias ? load_some(filter->bias + i, size - i) : (vf){0};
        for (int tap = 0; tap < filter->taps; tap++)
            sum = vfma(load_some(inputs[tap] + i, size - i),
                       load_some(filter->weights + tap * filter->stride + i, size - i), sum);
        store_f(out + i, filter->has_silu ? times_sigmoid(sum, sum * LOG2_E) : sum);
    }
    for (; i < padded; i += LANES) store_f(out + i, (vf){0});
    if (filter->length == 0) return;
    float gain = filter->length / __builtin_sqrtf(sum_of_squares(out, padded) + 1e-6f);
    for (i = 0; i < padded; i += LANES) store_f(out + i, load_f(out + i) * gain);
}

/* Exactly 1 at 0: the error of a slow decay would grow with every token. */
INLINE float decay_of(float exponent) {
    return vexp2(splat_f(exponent * -LOG2_E))[0] / vexp2((vf){0})[0];
}

static DeltaGates delta_gates(float rate, float decay, const float *strength) {
    /* softplus(x) = max(x, 0) + log(1 + y) for y = exp(-|x|), and that log is 2 atanh(y / (2 + y)).
     */
    float y = decay_of(__builtin_fabsf(decay)), z = y / (2 + y), series = 0;
    UNROLLED_FOR (int odd = 13; odd > 0; odd -= 2) series = series * (z * z) + 2.0f / (float)odd;
    float softplus = (decay > 0 ? decay : 0) + series * z;
    return (DeltaGates){decay_of(rate * softplus),
                        strength ? times_sigmoid(splat_f(1), splat_f(*strength * LOG2_E))[0]
                                 : softplus};
}

/* One pass over TILE_VECS vectors of columns does a token's update and its output, and also
 * recalls what the state holds for the next token's key. */
INLINE void update_columns(bool is_scan, const DeltaTokens *t, int column, float *state,
                           Destination out) {
    int size = t->key_size, padded = padded_head(size);
    vf recalled[TILE_VECS] = {{0}};
    for (int i = 0; i < size && !is_scan; i++)
        UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
            recalled[v] =
                vfma(load_f(state + i * STRIP + v * LANES), splat_f(t->keys[i]), recalled[v]);

    for (size_t token = 0; token < (size_t)t->count; token++) {
        bool is_last = token + 1 == (size_t)t->count;
        const float *query = t->queries + token * padded, *key = t->keys + token * padded;
        const float *next_key = is_last ? key : key + padded;
        const float *value = t->values + token * t->value_stride + column;
        float *output = out.first_row + token * out.stride + column;
        prefetch_bytes(value, sizeof(float) * t->value_stride, sizeof(vf) * TILE_VECS);
        prefetch_bytes(output, 0, sizeof(vf) * TILE_VECS);
        DeltaGates gates = t->gates[token];
        vf change[TILE_VECS], answer[TILE_VECS];
        UNROLLED_FOR (int v = 0; v < TILE_VECS; v++) {
            vf given = load_f(value + v * LANES);
            change[v] = (is_scan ? given : given - recalled[v] * gates.decay) * gates.strength;
            answer[v] = is_scan ? given * t->skip : (vf){0};
            recalled[v] = (vf){0};
        }
        for (int i = 0; i < size; i++) {
            float *row = state + i * STRIP;
            /* The next strip, which in decoding comes from memory. */
            if (is_last) prefetch_bytes(row, sizeof(float) * size * STRIP, sizeof(vf) * TILE_VECS);
            vf own = splat_f(key[i]), asked = splat_f(query[i]), next = splat_f(next_key[i]);
            UNROLLED_FOR (int v = 0; v < TILE_VECS; v++) {
                vf updated = vfma(own, change[v], load_f(row + v * LANES) * gates.decay);
                store_f(row + v * LANES, updated);
                answer[v] = vfma(updated, asked, answer[v]);
                if (!is_scan) recalled[v] = vfma(updated, next, recalled[v]);
            }
        }
        UNROLLED_FOR (int v = 0; v < TILE_VECS; v++)
            if (column + v * LANES < t->columns)
                store_some(output + v * LANES, t->columns - column - v * LANES, answer[v]);
    }
}

static void update_strip(const DeltaTokens *tokens, float *strip, Destination out) {
    for (int column = 0; column < tokens->columns; column += TILE_VECS * LANES)
        if (tokens->is_scan)
            update_columns(true, tokens, column, strip + column, out);
        else
            update_columns(false, tokens, column, strip + column, out);
}
