/* The two ends of a mixture of experts: the router's scores, and the weighted sum. The first is a
 * product in floats, which a vision tower's patches take too. */
#pragma once

#define ROUTER_VECS (ROUTER_PANEL / LANES)

/* Each lane sums one output's products in the order of the inputs. */
INLINE void multiply_float_tile(int rows, const float *panel, const float *bias, const float *x,
                                size_t stride, int width, Destination scores) {
    vf sums[TILE_ROWS][ROUTER_VECS];
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < ROUTER_VECS; v++)
            sums[r][v] = bias ? load_f(bias + v * LANES) : (vf){0};
    for (int i = 0; i < width; i++, panel += ROUTER_PANEL) {
        prefetch_bytes(panel, PREFETCH_AHEAD, sizeof(float) * ROUTER_PANEL);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < ROUTER_VECS; v++)
                sums[r][v] =
                    vfma(load_f(panel + v * LANES), splat_f(x[r * stride + i]), sums[r][v]);
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < ROUTER_VECS; v++)
            store_f(scores.first_row + r * scores.stride + v * LANES, sums[r][v]);
}

static void multiply_floats(const float *panel, const float *bias, const float *x, size_t stride,
                            int width, int rows, Destination scores) {
    for (int row = 0; row < rows; row += TILE_ROWS) {
        Destination tile = {scores.first_row + row * scores.stride, scores.stride};
        WITH_CONSTANT_ROWS(min_int(rows - row, TILE_ROWS), TILE_ROWS, multiply_float_tile, panel,
                           bias, x + row * stride, stride, width, tile)
    }
}

static void add_visits(const float *sums, const Visit *visits, int count, Destination out) {
    for (const Visit *visit = visits; visit < visits + count; visit++, sums += PANEL) {
        float *row = out.first_row + visit->row * out.stride;
        UNROLLED_FOR (int i = 0; i < PANEL; i += LANES)
            store_f(row + i, vfma(load_f(sums + i), splat_f(visit->weight), load_f(row + i)));
    }
}
