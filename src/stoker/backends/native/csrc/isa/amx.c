/* Products of many rows on Intel's AMX: Sapphire Rapids and later. All else is AVX-512 VNNI's.
 *
 * Each group has its own scales, so its sums must leave the tiles, and scaling them takes longer
 * than multiplying. To keep that short, codes are made signed once for all rows, which spares each
 * sum its offset, and a row's totals stay in registers for a stretch of groups. */
#include "kernels.h"

#if defined(HAVE_AMX_KERNELS)
#include "x86_intrinsics.h"

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,amx-tile,amx-int8")
#define USE_VNNI 1
#include "../simd/x86_512.h"

#include "../simd/common.h"

#include "../kernels/tiles.h"

enum {
    AMX_ROWS = 16,       /* of an AMX tile, each of 64 bytes */
    LEAST_AMX_ROWS = 12, /* at 8, VNNI is as fast */
    STRETCH_GROUPS = 4,  /* with more, their weights and sums crowd the L1 cache */
    RUNS = GROUP_LINES / RUN
};
_Static_assert(AMX_ROWS - 1 <= SPARE_ROWS, "a tile of inputs may go past the last row");

/* Registers 0 to 3 are two pairs of sums, 4 and 5 inputs, and 6 and 7 the halves of a panel. */
static const _Alignas(64) struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TILE_CONFIG = {.palette = 1,
                 .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                 .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
_Static_assert(sizeof TILE_CONFIG == 64, "as the instruction reads it");

/* GCC's intrinsics do not say which memory they read. */
#define MEMORY_BARRIER() __asm__ volatile("" ::: "memory")

/* One group of a panel, as an AMX tile of signed codes for each half. */
typedef struct {
    _Alignas(64) vb codes[PANEL_VECS][GROUP_LINES];
    vf scales[PANEL_VECS];
} Weights;

/* AMX_ROWS rows' products with one `Weights`. */
typedef struct {
    _Alignas(64) vi halves[PANEL_VECS][AMX_ROWS];
} Sums;

/* The next stretch's weights, which are fetched a little in each turn of every loop: memory that
 * idles through one phase holds up the next. Its halves are two streams, which a core reads faster
 * than one. */
typedef struct {
    uintptr_t due, fetched; /* in the first half: how far it should have come, and has */
    size_t turn_bytes, half_bytes;
} Fetch;

INLINE void fetch_turn(Fetch *fetch) {
    for (fetch->due += fetch->turn_bytes; fetch->fetched < fetch->due; fetch->fetched += 64) {
        prefetch_bytes((const void *)fetch->fetched, 0, 1);
        prefetch_bytes((const void *)fetch->fetched, fetch->half_bytes, 1);
    }
}

/* For as many bytes as these `groups` from `tiles` take, a whole stretch further on. */
INLINE Fetch plan_fetch(const uint8_t *tiles, int bits, int groups, int rows) {
    uintptr_t first = (uintptr_t)tiles + STRETCH_GROUPS * tile_bytes(bits);
    int half_bytes = groups * (int)tile_bytes(bits) / 2;
    /* The calls of fetch_turn in expand_signed, multiply_groups and scale_sums. */
    int turns = groups * (PANEL_VECS * RUNS + ceil_div(rows, AMX_ROWS)) + rows;
    return (Fetch){first, first & ~(uintptr_t)63, ceil_div(half_bytes, turns), half_bytes};
}

INLINE void expand_signed(int bits, const uint8_t *tile, Weights *out, Fetch *fetch) {
    for (int vec = 0; vec < PANEL_VECS; vec++) {
        out->scales[vec] = tile_scales(tile, vec);
        for (int run = 0; run < RUNS; run++) {
            vb lines[RUN];
            fetch_turn(fetch);
            expand_run(bits, stored_run(tile, bits, run, vec), false, lines);
            UNROLLED_FOR (int i = 0; i < RUN; i++)
                out->codes[vec][run * RUN + i] = lines[i] - (uint8_t)(1 << (bits - 1));
        }
    }
}

/* Macros, since a register's number must be a literal. Inputs are read once for each panel, so they
 * are streamed past the L1 cache. */
#define MULTIPLY_INTO(left, right, inputs, x, weights)   \
    do {                                                 \
        _tile_stream_loadd(inputs, x, GROUP);            \
        _tile_loadd(6, (weights)->codes[0], sizeof(vb)); \
        _tile_zero(left);                                \
        _tile_dpbssd(left, inputs, 6);                   \
        _tile_loadd(7, (weights)->codes[1], sizeof(vb)); \
        _tile_zero(right);                               \
        _tile_dpbssd(right, inputs, 7);                  \
    } while (0)

#define STORE_FROM(left, right, sums)                       \
    do {                                                    \
        _tile_stored(left, (sums)->halves[0], sizeof(vi));  \
        _tile_stored(right, (sums)->halves[1], sizeof(vi)); \
    } while (0)

/* A group is stored after the next one has begun, so that only the last waits for its result. */
INLINE void multiply_groups(int groups, const Weights *weights, const int8_t *codes, size_t stride,
                            Sums *sums, Fetch *fetch) {
    MEMORY_BARRIER();
    UNROLLED_FOR (int group = 0; group <= groups; group++) {
        if (group < groups) {
            const int8_t *x = codes + group * stride * GROUP;
            if (group % 2)
                MULTIPLY_INTO(2, 3, 5, x, &weights[group]);
            else
                MULTIPLY_INTO(0, 1, 4, x, &weights[group]);
            fetch_turn(fetch);
        }
        if (group % 2)
            STORE_FROM(0, 1, &sums[group - 1]);
        else if (group)
            STORE_FROM(2, 3, &sums[group - 1]);
    }
    MEMORY_BARRIER();
}

INLINE void scale_sums(int groups, const Weights *weights, const GroupScale *scales, size_t stride,
                       const Sums *sums, int rows, float *totals, Fetch *fetch) {
    vf weight_scales[STRETCH_GROUPS][PANEL_VECS]; /* a copy, which stays in registers */
    UNROLLED_FOR (int group = 0; group < groups; group++)
        UNROLLED_FOR (int v = 0; v < PANEL_VECS; v++)
            weight_scales[group][v] = weights[group].scales[v];
    UNROLL_BY(1)
    for (int row = 0; row < rows; row++, totals += PANEL) {
        fetch_turn(fetch);
        vf total[] = {load_f(totals), load_f(totals + LANES)};
        UNROLLED_FOR (int group = 0; group < groups; group++)
            UNROLLED_FOR (int v = 0; v < PANEL_VECS; v++) {
                vf scale = weight_scales[group][v] * scales[group * stride + row].scale;
                total[v] = vfma(to_float(sums[group].halves[v][row]), scale, total[v]);
            }
        UNROLLED_FOR (int v = 0; v < PANEL_VECS; v++) store_f(totals + v * LANES, total[v]);
    }
}

/* `x` starts at the stretch's first group and row. `out` is given with a panel's last stretch. */
INLINE void multiply_stretch(int groups, const Weights *weights, Codes x, int rows, float *totals,
                             Destination out, Fetch *fetch) {
    Sums sums[STRETCH_GROUPS];
    for (int first = 0; first < rows; first += AMX_ROWS) {
        int count = min_int(AMX_ROWS, rows - first);
        multiply_groups(groups, weights, x.codes + first * GROUP, x.stride, sums, fetch);
        for (int row = first; out.first_row && row < first + count; row++)
            prefetch_bytes(out.first_row + row * out.stride, 0, sizeof(float) * PANEL);
        scale_sums(groups, weights, x.scales + first, x.stride, sums, count, totals + first * PANEL,
                   fetch);
    }
}

static void multiply_panel(const Matrix *matrix, int panel, const Codes *x, int first_row, int rows,
                           float *totals, Destination out) {
    start_sums(matrix, panel, rows, totals);
    Weights weights[STRETCH_GROUPS];
    const uint8_t *tile = panel_tiles(matrix, panel);
    for (int done = 0; done < matrix->groups; done += STRETCH_GROUPS) {
        int groups = min_int(STRETCH_GROUPS, matrix->groups - done);
        Fetch fetch = plan_fetch(tile, matrix->bits, groups, rows);
        for (int group = 0; group < groups; group++, tile += tile_bytes(matrix->bits))
            WITH_CONSTANT_BITS(matrix->bits, expand_signed, tile, &weights[group], &fetch)
        size_t index = (size_t)done * x->stride + first_row;
        Codes own = {
            .codes = x->codes + index * GROUP, .scales = x->scales + index, .stride = x->stride};
        WITH_CONSTANT_ROWS(groups, STRETCH_GROUPS, multiply_stretch, weights, own, rows, totals,
                           done + groups == matrix->groups ? out : (Destination){0}, &fetch)
    }
}

void amx_multiply_panels(const Matrix *matrix, Range panels, const Codes *x, Range rows,
                         float *sums, Destination out) {
    int count = rows.end - rows.first;
    if (count < LEAST_AMX_ROWS) {
        avx512_vnni_kernels.multiply_panels(matrix, panels, x, rows, sums, out);
        return;
    }
    /* Each time, since another library may use the tiles on this thread in between. */
    _tile_loadconfig(&TILE_CONFIG);
    for (int panel = panels.first; panel < panels.end; panel++, sums += count * PANEL)
        multiply_panel(matrix, panel, x, rows.first, count, sums, out);
    _tile_release();
}
END_TARGET
#endif
