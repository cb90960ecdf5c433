/* Queries, keys and values as integers: normalised, rotated by rope, and quantised. */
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

/* The Hadamard transform of a head, in the largest blocks that divide it. It spreads a few large
 * elements over the rest before they are rounded to bytes. Returns the size of a block: applied
 * twice, it multiplies by that. */
static int spread_head(float *x, int padded) {
    for (int i = 0; i < padded; i += LANES) store_f(x + i, hadamard_lanes(load_f(x + i)));
    int stride = LANES;
    for (; padded % (2 * stride) == 0; stride *= 2)
        for (int i = 0; i < padded; i += LANES)
            if (!(i & stride)) {
                vf low = load_f(x + i), high = load_f(x + i + stride);
                store_f(x + i, low + high);
                store_f(x + i + stride, low - high);
            }
    return stride;
}

/* These two return the scale of the codes. */
INLINE float quantize_by_length(const float *x, int padded, int16_t *codes) {
    float length = __builtin_sqrtf(sum_of_squares(x, padded));
    vf gain = splat_f(length > 1e-15f ? HEAD_LENGTH / length : 0); /* tinier squares underflow */
    for (int i = 0; i < padded; i += LANES)
        narrow16(codes + i, rounded_product(load_f(x + i), gain));
    return length * (1 / HEAD_LENGTH);
}

INLINE float quantize_by_largest(const float *x, int padded, float limit, int16_t *codes) {
    vf magnitude = vabs(load_f(x));
    for (int i = LANES; i < padded; i += LANES) magnitude = vmax(magnitude, vabs(load_f(x + i)));
    float largest = highest_lane(magnitude)[0];
    vf gain = splat_f(quantizer_gain(largest, limit));
    for (int i = 0; i < padded; i += LANES)
        narrow16(codes + i, rounded_product(load_f(x + i), gain));
    return largest * (1 / limit);
}

static float prepare_query(const HeadRecipe *recipe, const float *head, const float *angles,
                           int element_bytes, int16_t *out) {
    int padded = padded_head(recipe->size);
    _Alignas(64) float x[MAX_HEAD];
    load_head(recipe, head, x);
    rotate_head(x, angles, recipe->rotary_half);
    int growth = element_bytes == 1 ? spread_head(x, padded) : 1;
    return quantize_by_length(x, padded, out) / (float)growth;
}

INLINE void store_pair(int element_bytes, uint8_t *pairs, int index, int first, int second) {
    if (element_bytes == 1)
        __builtin_memcpy(pairs + 2 * index, (int8_t[]){(int8_t)first, (int8_t)second}, 2);
    else
        __builtin_memcpy(pairs + 4 * index, (int16_t[]){(int16_t)first, (int16_t)second}, 4);
}

INLINE void cache_elements(int element_bytes, const HeadRecipe recipes[2], const float *key,
                           const float *value, const float *angles, Page *page, int slot) {
    int padded = padded_head(recipes->size);
    _Alignas(64) float x[MAX_HEAD];
    _Alignas(64) int16_t codes[MAX_HEAD];
    load_head(&recipes[0], key, x);
    rotate_head(x, angles, recipes->rotary_half);
    if (element_bytes == 1) spread_head(x, padded);
    page->key_scales[slot] = element_bytes == 1 ? quantize_by_largest(x, padded, 127, codes)
                                                : quantize_by_length(x, padded, codes);
    for (int i = 0; i < padded; i += 2)
        store_pair(element_bytes, page->data, i / 2 * BLOCK + slot, codes[i], codes[i + 1]);

    load_head(&recipes[1], value, x);
    if (element_bytes == 1) spread_head(x, padded);
    page->value_scales[slot] =
        quantize_by_largest(x, padded, element_bytes == 1 ? 127 : VALUE_LIMIT, codes);
    uint8_t *pairs = page->data + (BLOCK + slot / 2 * 2) * padded * element_bytes;
    int shift = 8 * element_bytes;
    for (int i = 0; i < padded; i += LANES) {
        /* An even slot clears its partner, which is always written later. */
        uint8_t *at = pairs + 2 * i * element_bytes;
        vu pair = widen16(codes + i) & ((1u << shift) - 1);
        if (slot % 2) {
            vu before = element_bytes == 1 ? widen16(at) : (vu)load_i(at);
            pair = (before & ((1u << shift) - 1)) | pair << shift;
        }
        if (element_bytes == 1)
            narrow16(at, (vi)(pair << 16) >> 16);
        else
            store_i(at, (vi)pair);
    }
}

static void cache_token(const HeadRecipe recipes[2], const float *key, const float *value,
                        const float *angles, int element_bytes, Page *page, int slot) {
    if (element_bytes == 1)
        cache_elements(1, recipes, key, value, angles, page, slot);
    else
        cache_elements(2, recipes, key, value, angles, page, slot);
}
