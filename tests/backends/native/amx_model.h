/* The AMX intrinsics that the kernels use, in plain C, since neither QEMU nor SIMDe has them. It
 * aborts where the CPU would fault. */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MODEL_TILES = 8, MODEL_ROWS = 16, MODEL_ROW_BYTES = 64 };

static _Thread_local struct {
    int rows, row_bytes; /* 0 until it is configured */
    uint8_t data[MODEL_ROWS][MODEL_ROW_BYTES];
} model_tiles[MODEL_TILES];

static inline void model_require(int condition) {
    if (!condition) abort();
}

static inline void model_use(int tile) {
    model_require(tile >= 0 && tile < MODEL_TILES && model_tiles[tile].rows);
}

static inline void _tile_release(void) { memset(model_tiles, 0, sizeof model_tiles); }

/* Byte 0 is the palette, 1 the row to restart from, 16 to 47 each tile's bytes in a row as 16 bits,
 * and 48 to 63 its rows. All else, and the sizes of tiles past the last, must be 0. */
static inline void _tile_loadconfig(const void *config) {
    const uint8_t *bytes = config;
    model_require(bytes[0] == 1);
    for (int i = 1; i < 16; i++) model_require(!bytes[i]);
    _tile_release();
    for (int tile = 0; tile < 16; tile++) {
        int row_bytes = bytes[16 + 2 * tile] | bytes[17 + 2 * tile] << 8, rows = bytes[48 + tile];
        model_require(rows <= MODEL_ROWS && row_bytes <= MODEL_ROW_BYTES && !rows == !row_bytes);
        model_require(tile < MODEL_TILES || !rows);
        if (rows) model_tiles[tile].rows = rows, model_tiles[tile].row_bytes = row_bytes;
    }
}

static inline void _tile_zero(int tile) {
    model_use(tile);
    memset(model_tiles[tile].data, 0, sizeof model_tiles[tile].data);
}

static inline void _tile_loadd(int tile, const void *base, size_t stride) {
    _tile_zero(tile);
    for (int row = 0; row < model_tiles[tile].rows; row++)
        memcpy(model_tiles[tile].data[row], (const uint8_t *)base + row * stride,
               model_tiles[tile].row_bytes);
}

#define _tile_stream_loadd _tile_loadd /* they differ only in what the caches keep */

static inline void _tile_stored(int tile, void *base, size_t stride) {
    model_use(tile);
    for (int row = 0; row < model_tiles[tile].rows; row++)
        memcpy((uint8_t *)base + row * stride, model_tiles[tile].data[row],
               model_tiles[tile].row_bytes);
}

/* sums[m][n] += left[m][4k + i] times right[k][4n + i], both signed. */
static inline void _tile_dpbssd(int sums, int left, int right) {
    model_use(sums), model_use(left), model_use(right);
    model_require(sums != left && sums != right && left != right);
    model_require(model_tiles[sums].rows == model_tiles[left].rows &&
                  model_tiles[sums].row_bytes == model_tiles[right].row_bytes &&
                  model_tiles[left].row_bytes == 4 * model_tiles[right].rows);
    for (int m = 0; m < model_tiles[sums].rows; m++)
        for (int n = 0; n < model_tiles[sums].row_bytes / 4; n++) {
            int32_t sum;
            memcpy(&sum, model_tiles[sums].data[m] + 4 * n, 4);
            for (int at = 0; at < model_tiles[left].row_bytes; at++)
                sum += (int8_t)model_tiles[left].data[m][at] *
                       (int8_t)model_tiles[right].data[at / 4][4 * n + at % 4];
            memcpy(model_tiles[sums].data[m] + 4 * n, &sum, 4);
        }
}
