/* Compiles every kernel over the primitives that were included before, and lists them. */
#include "../simd/common.h"

#include "../kernels/activations.h"
#include "../kernels/attention.h"
#include "../kernels/heads.h"
#include "../kernels/logits.h"
#include "../kernels/matmul.h"
#include "../kernels/pack.h"

const Kernels KERNEL_TABLE = {
    .name = KERNEL_NAME,
    .pack_panel = pack_panel,
    .unpack_row = unpack_row,
    .quantize_row = quantize_row,
    .multiply_panel = multiply_panel,
    .store_panel = store_panel,
    .gate_group = gate_group,
    .prepare_query = prepare_query,
    .cache_token = cache_token,
    .attend_span = attend_span,
    .merge_partial = merge_partial,
    .finish_partial = finish_partial,
    .run_maxima = run_maxima,
    .exponentiate = exponentiate,
};
