/* Products of many rows on Intel's AMX: Sapphire Rapids and later. All else is AVX-512 VNNI's. */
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
    LEAST_AMX_ROWS = 12, /* with fewer, most of a tile's work is wasted */
    SUM_SLOTS = 4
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

/* Sixteen rows times one group. Each takes three turns: it is multiplied, its sums are stored, and
 * they are scaled. The turns of three of them overlap, so that none waits for its own result. */
typedef struct {
    const uint8_t *tile;      /* as it is stored; NULL for none */
    const GroupScale *scales; /* from its first row */
    float *totals;
    int rows;
} Piece;

typedef struct {
    _Alignas(64) int32_t rows[AMX_ROWS][PANEL];
} Sums;

/* A register's number must be a literal. */
#define MULTIPLY_INTO(left, right, inputs, codes) \
    do {                                          \
        _tile_loadd(inputs, codes, GROUP);        \
        _tile_zero(left);                         \
        _tile_zero(right);                        \
        _tile_dpbsud(left, inputs, 6);            \
        _tile_dpbsud(right, inputs, 7);           \
    } while (0)

INLINE void multiply_piece(unsigned turn, const int8_t *codes) {
    if (turn % 2)
        MULTIPLY_INTO(2, 3, 5, codes);
    else
        MULTIPLY_INTO(0, 1, 4, codes);
}

INLINE void store_piece(unsigned turn, Sums *sums) {
    if (turn % 2) {
        _tile_stored(2, sums->rows[0], sizeof sums->rows[0]);
        _tile_stored(3, sums->rows[0] + LANES, sizeof sums->rows[0]);
    } else {
        _tile_stored(0, sums->rows[0], sizeof sums->rows[0]);
        _tile_stored(1, sums->rows[0] + LANES, sizeof sums->rows[0]);
    }
}

INLINE void scale_piece(Piece piece, const Sums *sums) {
    vf weight_scales[] = {tile_scales(piece.tile, 0), tile_scales(piece.tile, 1)};
    UNROLL_BY(4)
    for (int row = 0; row < piece.rows; row++)
        UNROLLED_FOR (int v = 0; v < PANEL_VECS; v++) {
            GroupScale input = piece.scales[row];
            vi sum = (vi)((vu)load_i(sums->rows[row] + v * LANES) + (uint32_t)input.offset);
            float *at = piece.totals + row * PANEL + v * LANES;
            store_f(at, vfma(to_float(sum), weight_scales[v] * input.scale, load_f(at)));
        }
}

typedef struct {
    Sums sums[SUM_SLOTS];
    Piece multiplied, stored;
    unsigned turn;
} Pipeline;

/* Moves the two earlier pieces on, once `next` is being multiplied. */
INLINE void take_turn(Pipeline *p, Piece next) {
    if (p->multiplied.tile) store_piece(p->turn - 1, &p->sums[(p->turn - 1) % SUM_SLOTS]);
    MEMORY_BARRIER();
    if (p->stored.tile) scale_piece(p->stored, &p->sums[(p->turn - 2) % SUM_SLOTS]);
    p->stored = p->multiplied, p->multiplied = next, p->turn++;
}

static void multiply_panel(const Matrix *matrix, int panel, const Codes *x, int first_row, int rows,
                           float *totals, Destination out) {
    start_sums(matrix, panel, rows, totals);
    _Alignas(64) Expanded buffers[2];
    Pipeline pipeline;
    pipeline.multiplied = pipeline.stored = (Piece){0}, pipeline.turn = 0;
    int bits = matrix->bits, pieces = ceil_div(rows, AMX_ROWS);
    const uint8_t *tile = panel_tiles(matrix, panel);
    const Expanded *expanded = expand_tiles(tile, bits, 1, buffers);
    for (int group = 0; group < matrix->groups; group++, tile += tile_bytes(bits)) {
        MEMORY_BARRIER();
        _tile_loadd(6, expanded->lines[0], LINE);
        _tile_loadd(7, expanded->lines[0] + LINE / 2, LINE);
        for (int piece = 0, row = 0; piece < pieces; piece++, row += AMX_ROWS) {
            size_t index = (size_t)group * x->stride + first_row + row;
            int count = min_int(AMX_ROWS, rows - row);
            multiply_piece(pipeline.turn, x->codes + index * GROUP);
            prefetch_part(tile + tile_bytes(bits), bits, piece, pieces);
            prefetch_bytes(x->codes, (index + x->stride) * GROUP, AMX_ROWS * GROUP);
            /* A group ahead, since a tile cannot be loaded from stores that are under way. */
            if (!piece && group + 1 < matrix->groups)
                expanded = expand_tiles(tile + tile_bytes(bits), bits, 1, &buffers[~group & 1]);
            take_turn(&pipeline, (Piece){tile, x->scales + index, totals + row * PANEL, count});
        }
    }
    for (int row = 0; out.first_row && row < rows; row++)
        prefetch_bytes(out.first_row + row * out.stride, 0, sizeof(float) * PANEL);
    take_turn(&pipeline, (Piece){0});
    take_turn(&pipeline, (Piece){0});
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
