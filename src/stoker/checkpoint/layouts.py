"""The names that the families use, for tensors that checkpoints name or stack in other ways.

Experts become `mlp.experts.N.{gate,up,down}_proj`, and their router `mlp.router`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.views import Index, View

_RENAMES = [
    # A model saved with a head, or beside a vision model, has a prefix that the bare one lacks.
    (r"^(model\.)?(language_model\.)+(model\.)?", ""),
    (r"^(?=(embed_tokens|per_layer_|layers\.|norm\.))", "model."),
    (r"^(bert|roberta)\.", ""),
    # The first BERT checkpoints kept TensorFlow's names.
    (r"Norm\.gamma", "Norm.weight"),
    (r"Norm\.beta", "Norm.bias"),
    (r"\.block_sparse_moe\.input_linear\.weight", ".mlp.experts.gate_up_proj"),
    (r"\.block_sparse_moe\.output_linear\.weight", ".mlp.experts.down_proj"),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.(?<=\d\.)experts\.", ".mlp.experts."),
    (r"\.(mlp\.gate|mlp\.router\.layer|router\.proj)\.", ".mlp.router."),
    (r"\.(?<=\d\.)w1\.", ".gate_proj."),
    (r"\.(?<=\d\.)w3\.", ".up_proj."),
    (r"\.(?<=\d\.)w2\.", ".down_proj."),
]
_PATTERNS = [(re.compile(pattern), replacement) for pattern, replacement in _RENAMES]
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?")


def with_usual_names(views: Mapping[str, View]) -> dict[str, View]:
    """A tensor that is stored under a usual name wins."""
    renamed = {_usual_name(name): view for name, view in views.items()}
    return dict(_single_experts(renamed)) | renamed | dict(views)


def _usual_name(name: str) -> str:
    for pattern, replacement in _PATTERNS:
        name = pattern.sub(replacement, name)
    return name


def _single_experts(views: Mapping[str, View]) -> Iterator[tuple[str, View]]:
    for name, view in views.items():
        if not (match := _STACKED.fullmatch(name)) or len(view.shape) != (2 if match[3] else 3):
            continue
        parts = match[2].split("_")
        # Only gpt-oss has biases. It stores [experts, in, out], and alternates gates with ups.
        is_gpt_oss = f"{match[1]}.down_proj_bias" in views
        for expert in range(view.shape[0]):
            for at, part in enumerate(parts):
                single = (_alternating if is_gpt_oss else _consecutive)(
                    view, expert, at, len(parts)
                )
                yield f"{match[1]}.{expert}.{part}_proj.{'bias' if match[3] else 'weight'}", single


def _consecutive(view: View, expert: int, part: int, num_parts: int) -> View:
    size = view.shape[1] // num_parts

    def read(index: Index) -> NDArray[Any]:
        rows = slice(part * size + index[0].start, part * size + index[0].stop)
        values: NDArray[Any] = view.read((slice(expert, expert + 1), rows))[0]
        return values

    return View(view.dtype, (size, *view.shape[2:]), read)


def _alternating(view: View, expert: int, part: int, num_parts: int) -> View:
    inputs = view.shape[1:-1]

    def read(index: Index) -> NDArray[Any]:
        outputs = slice(index[0].start * num_parts + part, index[0].stop * num_parts, num_parts)
        stored = view.read((slice(expert, expert + 1), *(slice(0, n) for n in inputs), outputs))
        return np.ascontiguousarray(stored[0].T)

    return View(view.dtype, (view.shape[-1] // num_parts, *inputs), read)
