/* The kernels of one instruction set. Every set gives the same bits. */
#pragma once

#include "../layout.h"

enum { MAXIMA_RUN = 64 };

/* Some columns of a matrix of floats. */
typedef struct {
    float *first_row;
    size_t stride;
} Destination;

/* SOFT_CAP is cap * tanh(x / cap). */
typedef enum { GELU, GELU_TANH, RELU, SILU, SIGMOID, SOFT_CAP, ACTIVATIONS } Activation;

/* `sums` is [panels][rows][PANEL]. The first panel's `destination`, if any, may be fetched. */
typedef void MultiplyPanels(const Matrix *matrix, Range panels, const Codes *x, Range rows,
                            float *sums, Destination destination);

typedef struct {
    const char *name;

    /* `values` is [rows <= PANEL][width]; what is missing is zero. False if any is not finite.
     * A rough packing does not search for its scales. */
    bool (*pack_panel)(const float *values, int rows, int width, int bits, bool is_rough,
                       uint8_t *tiles);
    /* Writes groups * GROUP values. */
    void (*unpack_row)(const Matrix *matrix, int row, float scale, float *out);

    /* RMS-normalises first, if `norm` is given; it is padded to whole groups. */
    void (*quantize_row)(const float *x, int width, const float *norm, float eps, Range groups,
                         const Codes *out, int row);
    MultiplyPanels *multiply_panels;
    /* The same bits in two parts, for the first MAX_TERM_ROWS rows at most. `terms` is
     * [groups of the matrix][rows]. */
    void (*list_terms)(const Matrix *matrix, int panel, Range groups, const Codes *x, int rows,
                       Term *terms);
    void (*add_terms)(const Matrix *matrix, int panel, const Term *terms, int rows, float *sums);
    /* out = scale * sums, plus its own value if `accumulate`. */
    void (*store_panel)(const float *sums, int rows, float scale, bool accumulate, Destination out);
    /* `sums` is four panels' [rows][PANEL]: the two halves of a group of gates, then of ups. */
    void (*gate_group)(const Gating *gating, const float *sums, int first_row, int rows, int group,
                       const Codes *out);

    /* The same for an MLP with no ups: `sums` is two panels'. */
    void (*activate_group)(Activation activation, const float *sums, int first_row, int rows,
                           int group, const Codes *out);

    /* Some strips of `a`, times up to THIN_ROWS of the rows of `x`. */
    void (*shrink)(const LowRank *change, Range strips, const Codes *x, int groups, const int *rows,
                   int count, Destination out);
    /* Adds one panel of `b`, times `count` rows of `x`, onto those `rows` of the panel's sums. */
    void (*expand)(const LowRank *change, int panel, const float *x, size_t stride, const int *rows,
                   int count, int first_row, float *sums);

    /* One panel of a router, and of its `bias` if any, times `rows` rows of floats. */
    void (*multiply_floats)(const float *panel, const float *bias, const float *x, size_t stride,
                            int width, int rows, Destination scores);
    /* Adds each row of `sums`, times its visit's weight, onto that visit's row of `out`. */
    void (*add_visits)(const float *sums, const Visit *visits, int count, Destination out);

    /* These four need no padding, and `out` may be `x`. */
    /* out (+)= scale * norm(x), and is then rotated. A head may be of any size here. */
    void (*copy_head)(const HeadRecipe *recipe, const float *x, const float *angles, float scale,
                      bool accumulate, float *out);
    /* `weights` is the factors, and then the shifts. */
    void (*layer_norm)(const float *x, int count, const float *weights, float eps, float *out);
    void (*activate)(Activation activation, float cap, const float *x, int count, float *out);
    /* `y` has `count` values, or else one. */
    void (*multiply)(const float *x, const float *y, bool is_single, int count, float *out);

    /* One token's head, from an input for each tap. `out` is padded as heads are. */
    void (*convolve)(const HeadFilter *filter, const float *const *inputs, float *out);
    /* exp(-rate * softplus(decay)); and sigmoid(*strength), or that softplus if it is NULL. */
    DeltaGates (*delta_gates)(float rate, float decay, const float *strength);
    /* Takes the strip through all the tokens. */
    void (*update_strip)(const DeltaTokens *tokens, float *strip, Destination out);

    /* `angles` is the token's cosines, then its sines. Returns the query's scale. */
    float (*prepare_query)(const HeadRecipe *recipe, const float *query, const float *angles,
                           int element_bytes, int16_t *out);
    /* `recipes` are the key's and the value's. */
    void (*cache_token)(const HeadRecipe recipes[2], const float *key, const float *value,
                        const float *angles, int element_bytes, Page *page, int slot);
    /* Continues each row's partial result. */
    void (*attend_tile)(const QueryRows *queries, float *partials);
    void (*merge_partial)(Partial *into, const Partial *next, int padded);
    /* `sink` is a score that joins the softmax with no value; -inf for none. */
    void (*finish_partial)(const Partial *partial, float sink, int head_size, int element_bytes,
                           float *out);

    /* The maximum of each MAXIMA_RUN values. False if any value is NaN. */
    bool (*run_maxima)(const float *values, int count, float *maxima);
    /* values = exp((values - top) / temperature), in place; there must be room for 16 more. */
    void (*exponentiate)(float *values, int count, float top, float temperature);
} Kernels;

extern const Kernels avx512_vnni_kernels, avx512_kernels, avx_vnni_kernels, avx2_kernels,
    arm_dot_kernels, portable_kernels;
MultiplyPanels amx_multiply_panels, i8mm_multiply_panels;

enum { MAX_KERNEL_SETS = 6 };

/* The sets that this CPU can run, fastest first. */
int usable_kernels(const Kernels *sets[MAX_KERNEL_SETS]);

/* STOKER_SIMDE builds the x86 sets on SIMDe's emulation, to test them on any CPU. */
#if defined(__x86_64__) || defined(STOKER_SIMDE)
#define HAVE_X86_KERNELS 1
#if (defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 11)
#define HAVE_AVX_VNNI_KERNELS 1
#if defined(__linux__)
#define HAVE_AMX_KERNELS 1
#endif
#endif
#elif defined(__aarch64__)
/* Before version 16, Clang declares the dot product only if the whole build targets it. */
#if !defined(__clang__) || __clang_major__ >= 16 || defined(__ARM_FEATURE_DOTPROD)
#define HAVE_ARM_KERNELS 1
#endif
#if defined(__linux__) && (defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 10) && \
    (!defined(__ARM_FEATURE_DOTPROD) || defined(__ARM_FEATURE_MATMUL_INT8))
#define HAVE_I8MM_KERNELS 1
#endif
#endif

/* Code between these may use the named features, whatever the compiler's flags are. */
#define PRAGMA(text) _Pragma(#text)
#if defined(STOKER_SIMDE) || defined(__ARM_FEATURE_DOTPROD)
#define BEGIN_TARGET(features)
#define END_TARGET
#elif defined(__clang__)
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) \
    PRAGMA(GCC push_options)   \
    PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
