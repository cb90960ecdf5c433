"""Each format's stored tensors as one matrix `[out, in]`."""

from functools import partial

import numpy as np

from stoker.checkpoint.prequantized import matrices
from stoker.checkpoint.prequantized.matrices import Strips, converted, scaled, transposed
from stoker.checkpoint.prequantized.numbers import unpack_fp4, widen, widen_scales
from stoker.checkpoint.prequantized.parts import INTEGERS, WORDS, Parts, word_count
from stoker.checkpoint.views import FLOATS, Index, View
from stoker.protocol.arrays import Floats

FP8 = ("F8_E4M3", "F8_E5M2")
_EXPONENTS = ("U8", "F8_E8M0")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def gptq(parts: Parts, strips: Strips) -> View:
    """All is stored `[in, out]`. Codes are packed along the inputs, and zeros along the outputs."""
    scales = parts.take("scales", FLOATS, (None, None))
    num_groups, rows = scales.shape
    zero_words = parts.take("qzeros", WORDS, (num_groups, None))
    bits = parts.bits("qzeros", rows, zero_words.shape[1])
    words = parts.take("qweight", WORDS, (None, rows))
    columns = words.shape[0] * 32 // bits
    if "g_idx" in parts.views or parts.scheme.needs_g_idx:
        (columns,) = parts.take("g_idx", INTEGERS, (None,)).shape
        parts.take("qweight", WORDS, (word_count(columns, bits), rows))
    tile = parts.tile("scales", (rows, columns), (rows, num_groups))

    zero_words, is_lowered = transposed(zero_words), parts.scheme.zeros_are_lowered
    if is_lowered and bits != 3:
        # GPTQModel lowers whole words, so a zero point of 0 has borrowed from its neighbour.
        ones = np.uint32((2**32 - 1) // (2**bits - 1))
        zero_words = converted(zero_words, lambda values: values.view(np.uint32) + ones)
    zeros = matrices.unpacked_down(zero_words, bits, rows)
    if is_lowered and bits == 3:
        zeros = converted(zeros, lambda values: (values + 1) & 7)
    codes = matrices.unpacked_across(strips.transposed(words), bits, columns)
    groups = partial(parts.read_groups, "g_idx", tile[1], num_groups)
    return scaled(codes, transposed(scales), tile, zeros, read_groups=groups)


def awq(parts: Parts, strips: Strips) -> View:
    """All is stored `[in, out]`, and packed along the outputs."""
    words = parts.take("qweight", WORDS, (None, None))
    codes = matrices.shuffled_nibbles_down(strips.transposed(words), _AWQ_NIBBLES)
    scales = transposed(parts.take("scales", FLOATS, (None, codes.shape[0])))
    zero_words = transposed(parts.take("qzeros", WORDS, (scales.shape[1], words.shape[1])))
    zeros = matrices.shuffled_nibbles_down(zero_words, _AWQ_NIBBLES)
    return scaled(codes, scales, parts.tile("scales", codes.shape, scales.shape), zeros)


def one_byte(parts: Parts) -> View:
    """FP8 or int8. Despite its name, `_scale_inv` is multiplied by, as `_scale` is."""
    return _with_scales(parts, parts.take("", (*FP8, "I8"), (None, None)))


def packed(parts: Parts) -> View:
    """compressed-tensors' integers and FP4, packed along the inputs."""
    words = parts.take("_packed", (*WORDS, "U8"), (None, None))
    if words.dtype == "U8":
        return _with_scales(parts, converted(words, unpack_fp4, 2 * words.shape[1]))
    sizes = parts.take("_shape", INTEGERS, (None,)).read_all()
    columns = int(sizes[-1])
    bits = parts.bits("_packed", columns, words.shape[1])
    return _with_scales(parts, matrices.unpacked_across(words, bits, columns), bits)


def _with_scales(parts: Parts, codes: View, packed_bits: int = 0) -> View:
    suffix = "_scale_inv" if "_scale_inv" in parts.views else "_scale"
    scales = parts.grid(suffix, (*FLOATS, *_EXPONENTS, "F8_E4M3"))
    tile = parts.tile(suffix, codes.shape, scales.shape)
    if scales.dtype == "F8_E4M3" or "_global_scale" in parts.views:  # NVFP4
        divisor = parts.grid("_global_scale", FLOATS)
        if divisor.shape != (1, 1):
            raise parts.misfit("_global_scale")
        scales = converted(scales, lambda each: widen_scales(each) / widen(divisor.read_all()))

    # Signed integers are raised to be packed.
    zeros, offset = None, 2**packed_bits // 2
    if "_zero_point" in parts.views or parts.scheme.needs_zeros:
        zeros = parts.grid("_zero_point", (*WORDS, "I8", *FP8, *FLOATS))
        height, width = scales.shape
        if packed_bits and zeros.dtype in WORDS:
            if zeros.shape != (word_count(height, packed_bits), width):
                raise parts.misfit("_zero_point")
            zeros, offset = matrices.unpacked_down(zeros, packed_bits, height), 0
        elif zeros.shape != scales.shape:
            raise parts.misfit("_zero_point")
    if "_g_idx" in parts.views or (parts.scheme.needs_g_idx and scales.shape[1] > 1):
        parts.take("_g_idx", INTEGERS, codes.shape[1:])
    groups = partial(parts.read_groups, "_g_idx", tile[1], scales.shape[1])
    return scaled(codes, scales, tile, zeros, offset, groups)


def mxfp4_experts(parts: Parts) -> View:
    """Stored `[experts, out, in / 32, 16]`, and shown as gpt-oss's floats: `[experts, in, out]`."""
    blocks = parts.take("_blocks", ("U8",), (None, None, None, 16))
    scales = parts.take("_scales", _EXPONENTS, blocks.shape[:3])

    def read(index: Index) -> Floats:
        experts, inputs, outputs = index
        values = unpack_fp4(blocks.read((experts, outputs)))
        values *= widen_scales(scales.read((experts, outputs)))[..., None]
        return values.reshape(*values.shape[:2], -1).swapaxes(1, 2)[:, inputs]

    count, rows, num_blocks, _ = blocks.shape
    return View("F32", (count, num_blocks * 32, rows), read)
