/* Compiles every kernel over the primitives that were included before, and lists them. */
#include "../simd/common.h"

#include "../kernels/activations.h"
#include "../kernels/attention.h"
#include "../kernels/delta.h"
#include "../kernels/elements.h"
#include "../kernels/heads.h"
#include "../kernels/logits.h"
#include "../kernels/low_rank.h"
#include "../kernels/matmul.h"
#include "../kernels/pack.h"
#include "../kernels/routing.h"

const Kernels KERNEL_TABLE = {
    .name = KERNEL_NAME,
    .pack_panel = pack_panel,
    .unpack_row = unpack_row,
    .quantize_row = quantize_row,
    .multiply_panels = multiply_panels,
    .list_terms = list_terms,
    .add_terms = add_terms,
    .store_panel = store_panel,
    .gate_group = gate_group,
    .activate_group = activate_group,
    .layer_norm = layer_norm,
    .shrink = shrink,
    .expand = expand,
    .multiply_floats = multiply_floats,
    .add_visits = add_visits,
    .copy_head = copy_head,
    .activate = activate,
    .multiply = multiply,
    .convolve = convolve,
    .delta_gates = delta_gates,
    .update_strip = update_strip,
    .prepare_query = prepare_query,
    .cache_token = cache_token,
    .attend_tile = attend_tile,
    .merge_partial = merge_partial,
    .finish_partial = finish_partial,
    .run_maxima = run_maxima,
    .exponentiate = exponentiate,
};
