"""The arithmetic of the dense layers. Every value is `[tokens, width]`.

A matrix comes with `scales`, one for each row, if it is int8.
"""

import torch
from torch import Tensor
from torch.nn import functional


def embed(token_ids: Tensor, table: Tensor, scales: Tensor | None, scale: float) -> Tensor:
    rows = table[token_ids]
    return scaled(rows if scales is None else rows * scales[token_ids, None], scale)


def linear(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    if scales is None:
        return functional.linear(x, weight, bias)
    # Scaled before the product: in float16, a sum over unscaled codes overflows.
    return functional.linear(x, weight * scales[:, None], bias)


def columns(x: Tensor, start: int, end: int) -> Tensor:
    return x[:, start:end]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Of each run of columns as wide as the weight."""
    runs = torch.unflatten(x, 1, (-1, weight.shape[0])).float()
    normed = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps)
    return (normed.to(x.dtype) * weight).flatten(1)


def rope(x: Tensor, positions: Tensor, table: Tensor, head_size: int) -> Tensor:
    """`table` is `[positions, cosine and sine, rotated size / 2]`, in float32."""
    cos, sin = table[positions, None].unbind(2)
    heads, half = torch.unflatten(x, 1, (-1, head_size)), table.shape[2]
    first, second, rest = heads.split([half, half, head_size - 2 * half], dim=2)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=2).flatten(1)


def gate(both: Tensor) -> Tensor:
    gates, values = both.chunk(2, dim=1)
    return functional.silu(gates) * values


def add(residual: Tensor, x: Tensor, scale: float) -> Tensor:
    return torch.add(residual, x, alpha=scale)


def widen(x: Tensor, scale: float) -> Tensor:
    return scaled(x.float(), scale)


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
