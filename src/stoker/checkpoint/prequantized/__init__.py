"""Checkpoints that are already quantised, as views that decode only the rows that are read."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.checkpoint.prequantized import formats
from stoker.checkpoint.prequantized.matrices import Strips
from stoker.checkpoint.prequantized.parts import Parts
from stoker.checkpoint.prequantized.scheme import read_scheme
from stoker.checkpoint.views import DTYPES, Index, View, Views

logger = logging.getLogger(__name__)

_GPTQ_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_SCALES = ("_scale", "_scale_inv", "_global_scale", "_zero_point", "_g_idx")
_FLOAT_NAMES = {"float16": "F16", "float32": "F32"}


def decoded(views: Mapping[str, View], config: Config) -> Views:
    """The tensors that the checkpoint would hold if it were not quantised."""
    result = dict(views)
    if (scheme := read_scheme(config)) is None:
        return result
    config = config.language_model()
    dtype = _FLOAT_NAMES.get(str(config.get("dtype", config.get("torch_dtype"))), "BF16")
    strips, count = Strips(), 0
    taken: list[View] = []  # what the latest tensor is stored as

    def take(stem: str, *suffixes: str) -> Parts:
        own = {each: result.pop(stem + each) for each in suffixes if stem + each in result}
        taken[:] = own.values()
        return Parts(stem, own, scheme)

    for name, view in views.items():
        if name.endswith(".qweight") and scheme.method in ("gptq", "awq"):
            stem = name.removesuffix("qweight")
            decode = formats.gptq if scheme.method == "gptq" else formats.awq
            name, view = f"{stem}weight", decode(take(stem, *_GPTQ_PARTS), strips)
        elif name.endswith("_blocks") and scheme.method == "mxfp4":
            name = name.removesuffix("_blocks")
            view = formats.mxfp4_experts(take(name, "_blocks", "_scales"))
        elif name.endswith("_packed") and scheme.method == "compressed-tensors":
            name = name.removesuffix("_packed")
            parts = take(name, "_packed", "_shape", *_SCALES)
            view = _single_or_stacked(formats.packed, parts, view)
        elif name.endswith((".weight", "_proj")) and view.dtype in (*formats.FP8, "I8"):
            view = _single_or_stacked(formats.one_byte, take(name, "", *_SCALES), view)
        else:
            continue
        num_bytes = sum(
            math.prod(each.shape) * DTYPES[each.dtype].itemsize
            for each in taken
            if each.dtype in DTYPES
        )
        result[name] = View(
            dtype, view.shape, view.read, 8 * num_bytes / max(math.prod(view.shape), 1)
        )
        count += 1
    logger.info(
        "The checkpoint has %d tensors quantised with %s. --weights says how they are held; its "
        "activation and KV cache scales are not used",
        count,
        scheme.method,
    )
    return result


def _single_or_stacked(decode: Callable[[Parts], View], parts: Parts, codes: View) -> View:
    if len(codes.shape) != 3:
        return decode(parts)
    count = codes.shape[0]
    shared = {
        suffix
        for suffix, view in parts.views.items()
        if math.prod(view.shape) == 1 or (suffix in ("_shape", "_g_idx") and len(view.shape) == 1)
    }
    for suffix, view in parts.views.items():
        if suffix not in shared and view.shape[0] != count:
            raise parts.misfit(suffix)

    def member(number: int) -> View:
        views = {
            suffix: view if suffix in shared else view.member(number)
            for suffix, view in parts.views.items()
        }
        return decode(replace(parts, views=views))

    def read(index: Index) -> NDArray[Any]:
        experts, rows, *columns = index
        values = np.stack([member(number).read((rows,)) for number in range(count)[experts]])
        return values[:, :, *columns]

    return View("F32", (count, *member(0).shape), read)
