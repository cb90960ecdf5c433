"""Mixtures of experts in plain PyTorch. A pair is a token with one of its chosen experts.

A way to run them is a function of `x`, `chosen`, the gating, and two `Stack`s laid end to end: the
gate and up projections, and the down projection. It gives `[tokens, chosen, width]`.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch.functions import GatingTerms, gate, linear

_MOST_TILE_ROWS = 128
_GATHERED_VALUES = 2**27  # of weights, at once
_MOST_BAGGED_RUN = 3  # pairs for each expert in use; past it, a product for each expert is quicker


class Stack(NamedTuple):
    """One projection of every expert."""

    weights: Tensor  # [experts, out, in]
    scales: Tensor | None  # [experts, out], if the weights are int8
    biases: Tensor | None  # [experts, out]

    def of(self, experts: Tensor | int) -> "Stack":
        weights, scales, biases = self
        return Stack(
            weights[experts] if isinstance(experts, int) else weights.index_select(0, experts),
            None if scales is None else scales[experts],
            None if biases is None else biases[experts],
        )


def by_input(weights: Tensor) -> Tensor:
    """An equal stack in the memory of `weights`, with each input's weights side by side."""
    turned = weights.view(weights.mT.shape).mT
    for matrix, place in zip(weights, turned, strict=True):
        place.copy_(matrix.clone())
    return turned


def score(x: Tensor, router: Tensor, bias: Tensor | None) -> Tensor:
    """In float32: with 16 bits, many of a few hundred experts would tie."""
    return functional.linear(x.float(), router, bias)


def choose(scores: Tensor, top_k: int) -> Tensor:
    return scores.topk(top_k, sorted=False).indices


def choose_by_sigmoid(
    scores: Tensor, top_k: int, bias: Tensor, num_groups: int, top_groups: int
) -> Tensor:
    ranks = scores.sigmoid() + bias
    if top_groups < num_groups:
        groups = torch.unflatten(ranks, 1, (num_groups, -1))
        totals = groups.topk(2).values.sum(2)
        floors = torch.full_like(totals, -torch.inf).scatter(1, choose(totals, top_groups), 0.0)
        ranks = (groups + floors[:, :, None]).flatten(1)
    return choose(ranks, top_k)


def softmax_shares(scores: Tensor, chosen: Tensor, normalizes: bool) -> Tensor:
    return (
        scores.gather(1, chosen).softmax(1) if normalizes else scores.softmax(1).gather(1, chosen)
    )


def sigmoid_shares(scores: Tensor, chosen: Tensor, eps: float | None) -> Tensor:
    """They are normalised unless `eps` is None."""
    shares = scores.gather(1, chosen).sigmoid()
    return shares if eps is None else shares / (shares.sum(1, keepdim=True) + eps)


def combine(results: Tensor, shares: Tensor, chosen: Tensor, scales: Tensor | None) -> Tensor:
    if scales is not None:
        shares = shares * scales[chosen]
    return (results * shares.to(results.dtype)[:, :, None]).sum(1)


def most_tiles(num_pairs: int, num_experts: int, tile_rows: int) -> int:
    """However the pairs fall, if a tile's rows all have one expert."""
    in_use = min(num_pairs, num_experts)
    return in_use + (num_pairs - in_use) // tile_rows


def even_share(num_pairs: int, num_experts: int) -> int:
    """Pairs for each expert, rounded up to a power of two."""
    return 1 << ((num_pairs - 1) // num_experts).bit_length()


def in_runs(x: Tensor, chosen: Tensor, gating: GatingTerms, *stacks: Any) -> Tensor:
    """With dynamic shapes: each expert's pairs together, on its weights where they lie."""
    by_expert, order = chosen.flatten().sort()
    counts = Counter(by_expert.tolist())

    def product(rows: Tensor, stack: Stack) -> Tensor:
        is_by_input = stack.weights.stride(1) == 1
        if is_by_input and len(rows) <= _MOST_BAGGED_RUN * len(counts):
            return _bagged_products(rows, by_expert, stack)
        runs = zip(counts, torch.split(rows, [*counts.values()]), strict=True)
        return torch.cat([linear(run, *stack.of(expert)) for expert, run in runs])

    both = product(x.index_select(0, order // chosen.shape[1]), Stack(*stacks[:3]))
    results = product(gate(both, gating), Stack(*stacks[3:]))
    return results.index_select(0, order.argsort()).view(*chosen.shape, -1)


def in_tiles(x: Tensor, chosen: Tensor, gating: GatingTerms, *stacks: Any) -> Tensor:
    """With static shapes: each expert's pairs are padded to whole tiles, which gather weights."""
    num_experts = len(stacks[0])
    tile_rows = min(even_share(chosen.numel(), num_experts), _MOST_TILE_ROWS)
    num_tiles = most_tiles(chosen.numel(), num_experts, tile_rows)
    so_far = chosen.new_zeros(len(x), num_experts).scatter(1, chosen, 1).cumsum(0)
    tile_counts = (so_far[-1] + tile_rows - 1) // tile_rows
    tile_ends = tile_counts.cumsum(0)
    places = (tile_ends - tile_counts)[chosen] * tile_rows + so_far.gather(1, chosen) - 1
    # The tiles that are left over repeat the last expert in use.
    tiles = torch.arange(num_tiles, device=x.device).clamp(max=tile_ends[-1] - 1)
    owners = (tiles[:, None] >= tile_ends).sum(1)

    def product(rows: Tensor, stack: Stack) -> Tensor:
        tiled = rows.view(num_tiles, tile_rows, -1)
        step = max(_GATHERED_VALUES // stack.weights.shape[1:].numel(), 1)
        parts = [
            _tile_products(tiled[at : at + step], stack.of(owners[at : at + step]))
            for at in range(0, num_tiles, step)
        ]
        return torch.cat(parts).flatten(0, 1)

    spread = x.new_zeros(num_tiles * tile_rows, x.shape[1])
    spread[places] = x[:, None]
    both = product(spread, Stack(*stacks[:3]))
    return product(gate(both, gating), Stack(*stacks[3:]))[places]


def _bagged_products(rows: Tensor, experts: Tensor, stack: Stack) -> Tensor:
    """All in one call: a product is a weighted sum of its expert's rows, as a bag's is."""
    width = rows.shape[1]
    bags = experts[:, None] * width + torch.arange(width)
    table = stack.weights.mT.flatten(0, 1)
    products = functional.embedding_bag(bags, table, mode="sum", per_sample_weights=rows)
    return products if stack.biases is None else products + stack.biases[experts]


def _tile_products(tiles: Tensor, stack: Stack) -> Tensor:
    weights, scales, biases = stack
    products = tiles @ (weights if scales is None else weights * scales[:, :, None]).mT
    return products if biases is None else products + biases[:, None]
