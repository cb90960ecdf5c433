"""Adds a LoRA adapter in GGUF to a model's stored matrices, as they are read."""

from dataclasses import replace
from functools import cache

import numpy as np

from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.layouts import with_rope_pairs
from stoker.checkpoint.views import Index, View, Views
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import StokerError


def with_adapter(
    model: Metadata, stored: Views, adapter: Metadata, factors: Views, origin: str
) -> Views:
    """All of the tensors have the files' own names and layouts."""
    own, wanted = (each.text("general.architecture") for each in (adapter, model))
    if adapter.text("adapter.type", "") != "lora":
        raise StokerError(f"{origin} is not a LoRA adapter")
    if own != wanted:
        raise StokerError(f"{origin} is an adapter for the architecture {own}, not for {wanted}")
    if adapter.get("adapter.alora.invocation_tokens") is not None:
        raise StokerError(f"{origin} is an activated LoRA adapter, which is not supported")
    alpha = adapter.number("adapter.lora.alpha") if adapter.get("adapter.lora.alpha") else None
    merged = dict(stored)
    for name in {name.removesuffix(".lora_a").removesuffix(".lora_b") for name in factors}:
        matrix, a, b = stored.get(name), *(factors.get(f"{name}.lora_{part}") for part in "ab")
        if not (matrix and a and b and _fit(matrix, a, b)) or name == "token_embd.weight":
            raise StokerError(f"{origin}: the adapter's change to {name} is not supported")
        if name.endswith(("attn_q.weight", "attn_k.weight")) and _is_ollamas(adapter):
            num_heads = model.count("llama.attention.head_count")
            own_heads = (
                num_heads
                if "attn_q" in name
                else model.count("llama.attention.head_count_kv", num_heads)
            )
            a, b = _reordered(a, b, num_heads, own_heads, origin)
        merged[name] = _merged(matrix, a, b, alpha / a.shape[0] if alpha else 1.0)
    return merged


def _fit(matrix: View, a: View, b: View) -> bool:
    are_matrices = len(a.shape) == len(b.shape) == 2
    return are_matrices and matrix.shape == (b.shape[0], a.shape[1]) and a.shape[0] == b.shape[1]


def _is_ollamas(adapter: Metadata) -> bool:
    """llama.cpp's converter does not copy this key from the model."""
    return adapter.get("llama.attention.head_count") is not None


def _reordered(a: View, b: View, num_heads: int, own_heads: int, origin: str) -> tuple[View, View]:
    """Ollama's converter permutes the values of A for rope, where it should the rows of B."""
    if a.shape[1] % (2 * num_heads) or b.shape[0] % (2 * own_heads):
        raise StokerError(f"{origin} does not fit the model's attention heads")

    def read(index: Index) -> Floats:
        pairs: Floats = a.read_all().reshape(num_heads, -1, 2, a.shape[0])
        return pairs.swapaxes(1, 2).reshape(a.shape)[index]

    return replace(a, read=read), with_rope_pairs(b, b.shape[0] // own_heads)


def _merged(matrix: View, a: View, b: View, scale: float) -> View:
    """It is not marked as quantised, since rounding to the model's own few bits would undo it."""

    @cache
    def factors() -> tuple[Floats, Floats]:
        return a.read_all().astype(np.float32), b.read_all().astype(np.float32) * np.float32(scale)

    def read(index: Index) -> Floats:
        rows, columns = (*index, slice(None), slice(None))[:2]
        down, up = factors()
        values: Floats = matrix.read(index).astype(np.float32) + up[rows] @ down[:, columns]
        return values

    return View("F32", matrix.shape, read)
