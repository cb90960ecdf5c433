"""The arithmetic of the dense layers. Every value is `[tokens, width]`.

A matrix comes with `scales`, one for each row, if it is int8.
"""

import math
from dataclasses import astuple

import torch
from torch import Tensor
from torch.nn import functional

from stoker.models.ops import GELU_TANH, SILU
from stoker.utils import host

GatingTerms = tuple[float, ...]  # a `Gating`'s fields, which a recorded function can hold

_SILU, _GELU_TANH = astuple(SILU), astuple(GELU_TANH)
_HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")  # type: ignore[no-untyped-call]
# oneDNN is a third faster than MKL for a small batch. On AMD's CPUs, which alone have SSE4a, it is
# twice as fast for a single row too.
_LEAST_ONEDNN_ROWS = 1 if "sse4a" in host.cpu_flags() else 3


def embed(token_ids: Tensor, table: Tensor, scales: Tensor | None, scale: float) -> Tensor:
    rows = table.index_select(0, token_ids)
    return scaled(rows if scales is None else rows * scales[token_ids, None], scale)


def linear(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    if scales is not None:  # before the product: in float16, a sum over unscaled codes overflows
        weight = weight * scales[:, None]
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()
    if _HAS_ONEDNN and is_plain and len(x) >= _LEAST_ONEDNN_ROWS:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product
    return functional.linear(x, weight, bias)


def head_linear(x: Tensor, weight: Tensor, scales: Tensor | None, num_heads: int) -> Tensor:
    if scales is not None:
        weight = weight * scales[:, None]
    heads = torch.unflatten(x, 1, (num_heads, -1)).transpose(0, 1)
    return (heads @ torch.unflatten(weight, 0, (num_heads, -1)).mT).transpose(0, 1).flatten(1)


def join(num_heads: int, *parts: Tensor) -> Tensor:
    return torch.cat([torch.unflatten(part, 1, (num_heads, -1)) for part in parts], 2).flatten(1)


def position_gain(positions: Tensor, growth: float, period: int, like: Tensor) -> Tensor:
    return (1 + growth * torch.log1p((positions[:, None] // period).float())).to(like.dtype)


def cast(x: Tensor, like: Tensor) -> Tensor:
    return x.to(like.dtype)


def match_heads(x: Tensor, y: Tensor, num_heads: int) -> Tensor:
    products = torch.unflatten(x.float() * y.float(), 1, (num_heads, -1))
    scores = products.sum(2) / math.sqrt(products.shape[2])
    return torch.sigmoid(scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).to(x.dtype)


def columns(x: Tensor, start: int, end: int) -> Tensor:
    return x[:, start:end]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Of each run of columns as wide as the weight."""
    runs = torch.unflatten(x, 1, (-1, weight.shape[0]))
    return functional.rms_norm(runs, weight.shape, weight, eps).flatten(1)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return functional.relu(x)
    if activation == "silu":
        return functional.silu(x)
    if activation == "sigmoid":
        return torch.sigmoid(x)
    return functional.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    head_size: int,
    scale: float,
    radius: int | None,
    bias: Tensor | None,
) -> Tensor:
    """`mask` is `[tokens or 1, tokens]`, and true where a query sees a key."""
    if radius is not None or bias is not None:
        places = torch.arange(len(q), device=q.device)
        offsets = places - places[:, None]
    if radius is not None:  # padding must see something too, or its NaN would spread
        mask = (mask & (offsets >= -radius) & (offsets <= radius)) | (offsets == 0)
    if bias is not None:
        reach = bias.shape[1] // 2
        biases = bias.to(q.dtype)[:, offsets.clamp(-reach, reach) + reach]
        mask = torch.where(mask, biases, -torch.inf)[None]
    q, k, v = (torch.unflatten(x, 1, (-1, head_size)).transpose(0, 1)[None] for x in (q, k, v))
    attended = functional.scaled_dot_product_attention(
        q, k, v, mask, scale=scale, enable_gqa=q.shape != k.shape
    )
    return attended[0].transpose(0, 1).flatten(1)


def rope_factors(positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
    """`[tokens, 3, rotated size / 2]`: minus sine, cosine and sine, in float32."""
    angles = (positions if positions.ndim > 1 else positions[:, None]) * frequencies
    sines = angles.sin()
    return scaled(torch.stack([-sines, angles.cos(), sines], dim=1), gain)


def rope(x: Tensor, factors: Tensor, head_size: int) -> Tensor:
    factors, half = factors[:, None], factors.shape[2]
    heads = torch.unflatten(x, 1, (-1, 1, head_size))
    first, second, rest = torch.split(heads, [half, half, head_size - 2 * half], dim=3)
    turned = torch.addcmul(first * factors[:, :, 1:], second, factors[:, :, :2]).to(x.dtype)
    if rest.shape[3]:
        turned = torch.cat([turned.flatten(2), rest.flatten(2)], dim=2)
    return turned.flatten(1)


def gate(both: Tensor, gating: GatingTerms) -> Tensor:
    gates, ups = both.chunk(2, dim=1)
    if gating in (_SILU, _GELU_TANH):
        return activate(gates, "silu" if gating == _SILU else "gelu_tanh") * ups
    slope, cubic, limit, up_offset = gating
    if limit < math.inf:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    inner = slope * gates + cubic * gates**3 if cubic else slope * gates
    return gates * torch.sigmoid(inner) * (ups + up_offset)


def add(residual: Tensor, x: Tensor, scale: float) -> Tensor:
    return torch.add(residual, x, alpha=scale)


def logits(x: Tensor, scale: float, cap: float | None) -> Tensor:
    return scaled(x.float(), scale) if cap is None else torch.tanh(x.float() * (scale / cap)) * cap


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
