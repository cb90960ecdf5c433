/* The kernels of one instruction set. Every set gives the same bits. */
#pragma once

#include "../layout.h"

enum { MAXIMA_RUN = 64 };

/* A panel's columns in a matrix of floats. */
typedef struct {
    float *first_row;
    size_t stride;
} Destination;

typedef struct {
    const char *name;

    /* `values` is [rows <= PANEL][width]; what is missing is zero. False if any is not finite. */
    bool (*pack_panel)(const float *values, int rows, int width, int bits, uint8_t *tiles);
    /* Writes groups * GROUP values. */
    void (*unpack_row)(const Matrix *matrix, int row, float scale, float *out);

    /* RMS-normalises first, if `norm` is given; it is padded to whole groups. */
    void (*quantize_row)(const float *x, int width, const float *norm, float eps, Codes *out,
                         int row);
    /* `sums` is [rows][PANEL]. Their `destination`, if any, is fetched on the way. */
    void (*multiply_panel)(const Matrix *matrix, int panel, const Codes *x, int first_row, int rows,
                           float *sums, Destination destination);
    /* out = scale * sums, plus its own value if `accumulate`. */
    void (*store_panel)(const float *sums, int rows, float scale, bool accumulate, Destination out);
    /* `sums` is four panels' [rows][PANEL]: the two halves of a group of gates, then of ups. */
    void (*gate_group)(const float *sums, int first_row, int rows, int group, Codes *out);

    /* `angles` is the token's cosines, then its sines. Returns the query's scale. */
    float (*prepare_query)(const HeadRecipe *recipe, const float *query, const float *angles,
                           int16_t *out);
    void (*cache_token)(const HeadRecipe *recipe, const float *key, const float *value,
                        const float *angles, Page *page, int slot);
    void (*attend_span)(const QueryRows *queries, int span, float *partials);
    void (*merge_partial)(Partial *into, const Partial *next, int padded);
    void (*finish_partial)(const Partial *partial, int head_size, float *out);

    /* The maximum of each MAXIMA_RUN values. False if any value is NaN. */
    bool (*run_maxima)(const float *values, int count, float *maxima);
    /* values = exp((values - top) / temperature), in place; there must be room for 16 more. */
    void (*exponentiate)(float *values, int count, float top, float temperature);
} Kernels;

enum { MAX_KERNEL_SETS = 4 };

/* The sets that this CPU can run, fastest first. */
int usable_kernels(const Kernels *sets[MAX_KERNEL_SETS]);

/* STOKER_SIMDE builds the x86 sets on SIMDe's emulation, to test them on any CPU. */
#if defined(__x86_64__) || defined(STOKER_SIMDE)
#define HAVE_X86_KERNELS 1
#if (defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 11)
#define HAVE_AVX_VNNI_KERNELS 1
#endif
#elif defined(__aarch64__)
/* Before version 16, Clang declares the dot product only if the whole build targets it. */
#if !defined(__clang__) || __clang_major__ >= 16 || defined(__ARM_FEATURE_DOTPROD)
#define HAVE_ARM_KERNELS 1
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
