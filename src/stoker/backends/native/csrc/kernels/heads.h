/* Queries, keys and values as 16-bit integers: normalised, rotated by rope, and quantised. */
#pragma once

/* The length of a query or key. By Cauchy-Schwarz, no product of two can overflow 32 bits. */
#define HEAD_LENGTH 32000.0f
/* The largest value and the largest softmax weight: KEY_TILE products of them fit in 32 bits. */
#define VALUE_LIMIT 4095.0f

INLINE void copy_padded(const float *head, int size, float *out) {
    int whole = size / LANES * LANES;
    for (int i = 0; i < whole; i += LANES) store_f(out + i, load_f(head + i));
    for (int i = whole; i < padded_head(size); i++) out[i] = i < size ? head[i] : 0;
}

INLINE void load_head(const HeadRecipe *recipe, const float *head, float *x) {
    copy_padded(head, recipe->size, x);
    if (!recipe->norm) return;
    float inverse = inverse_rms(x, recipe->size, recipe->eps);
    for (int i = 0; i < padded_head(recipe->size); i += LANES)
        store_f(x + i, load_f(x + i) * inverse * load_f(recipe->norm + i));
}

INLINE void rotate_head(float *x, const float *angles, int half) {
    int pair = 0;
    for (; pair + LANES <= half; pair += LANES) {
        vf cos = load_f(angles + pair), sin = load_f(angles + half + pair);
        vf first = load_f(x + pair), second = load_f(x + half + pair);
        store_f(x + pair, first * cos - second * sin);
        store_f(x + half + pair, second * cos + first * sin);
    }
    for (; pair < half; pair++) {
        float cos = angles[pair], sin = angles[half + pair], first = x[pair],
              second = x[half + pair];
        x[pair] = first * cos - second * sin;
        x[half + pair] = second * cos + first * sin;
    }
}

static float prepare_query(const HeadRecipe *recipe, const float *head, const float *angles,
                           int16_t *out) {
    int padded = padded_head(recipe->size);
    _Alignas(64) float x[MAX_HEAD];
    load_head(recipe, head, x);
    rotate_head(x, angles, recipe->rotary_half);
    float length = __builtin_sqrtf(sum_of_squares(x, padded));
    vf gain = splat_f(length > 1e-15f ? HEAD_LENGTH / length : 0); /* tinier squares underflow */
    for (int i = 0; i < padded; i += LANES) narrow16(out + i, rounded_product(load_f(x + i), gain));
    return length * (1 / HEAD_LENGTH);
}

static void cache_token(const HeadRecipe recipes[2], const float *key, const float *value,
                        const float *angles, Page *page, int slot) {
    int padded = padded_head(recipes->size);
    _Alignas(64) int16_t codes[MAX_HEAD];
    page->key_scales[slot] = prepare_query(&recipes[0], key, angles, codes);
    for (int i = 0; i < padded; i += 2)
        __builtin_memcpy(page->data + i * BLOCK + 2 * slot, codes + i, 2 * sizeof(int16_t));

    _Alignas(64) float x[MAX_HEAD];
    load_head(&recipes[1], value, x);
    vf magnitude = {0};
    for (int i = 0; i < padded; i += LANES) magnitude = vmax(magnitude, vabs(load_f(x + i)));
    float largest = highest_lane(magnitude)[0];
    page->value_scales[slot] = largest * (1 / VALUE_LIMIT);
    vf gain = splat_f(quantizer_gain(largest, VALUE_LIMIT));
    int16_t *pairs = page->data + (BLOCK + slot / 2 * 2) * padded;
    for (int i = 0; i < padded; i += LANES) {
        vu code = (vu)rounded_product(load_f(x + i), gain);
        /* An even slot clears its partner, which is always written later. */
        vu pair = slot % 2 ? ((vu)load_i(pairs + 2 * i) & 0xFFFF) | code << 16 : code & 0xFFFF;
        store_i(pairs + 2 * i, (vi)pair);
    }
}
