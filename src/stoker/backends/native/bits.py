"""How many bits each matrix gets. Decoding reads them all for each token, so they go where they
lower the KL divergence most (benchmarks/accuracy.py)."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import TypeVar

from stoker.backends.native.packing import Stack
from stoker.backends.precision import PROJECTIONS, is_narrow
from stoker.checkpoint.weights import Role, Tensors, Weight
from stoker.config.engine import WeightFormat

Bits = TypeVar("Bits", int, float)

_LEAST_EMBEDDING_BITS = 5
# Calibrated 7-bit matrices are as accurate as uncalibrated 8-bit ones, and faster without VNNI.
_MAX_MEAN_BITS = 7.25
_STORED_GROWTH = 1.22  # over a quantised file's size
_SCALE_BITS = 0.25  # for each weight
# The variance of a calibrated product's error over that of the product, for normal values.
_NOISE = {4: 98e-4, 5: 25.5e-4, 6: 6.9e-4, 7: 1.85e-4, 8: 0.96e-4}


def default_bits(
    weight_format: WeightFormat, matrix: Weight, num_layers: int, follows_experts: bool
) -> int:
    """By its place in the model alone."""
    role, layer = matrix.role, matrix.layer
    if weight_format == "int8":
        return 8 if is_narrow(matrix) or role in (Role.QKV, Role.GATE_UP) else 7
    if is_narrow(matrix) or (role in PROJECTIONS and follows_experts):
        return 7
    if weight_format != "int4":
        return int(weight_format[3:]) + (role in (Role.QKV, Role.EMBEDDING))
    is_sensitive = (
        role is Role.EMBEDDING
        or (role is Role.QKV and layer < num_layers / 2)
        or (role is Role.DOWN and layer < num_layers / 8)
    )
    return 7 if is_sensitive else 4


def stored_bits(stack: Stack, tensors: Tensors, most: int) -> float:
    """For one that its file has rounded already: at least a bit more than the file's codes have.

    Each further bit divides the noise that is added to the file's own by four. Only calibration
    can spend a fraction of one.
    """
    weights = [part.weight for part in stack.matrices[0].parts]
    if any(map(is_narrow, weights)):
        return most
    size = sum(each.size for each in weights)
    stored = sum((tensors.bits(each) or most) * each.size for each in weights) / size
    return min(max(int(stored) + 1, _STORED_GROWTH * stored - _SCALE_BITS, min(_NOISE)), most)


def share_bits(defaults: Mapping[Stack, float], errors: Mapping[Stack, float]) -> dict[Stack, int]:
    """Shares out the bits that those with an error have by default. The others keep their own.

    An error is how much the output suffers from a given noise in that product. Experts share among
    themselves, since a token reads only a few of them.
    """
    bits = {stack: int(default) for stack, default in defaults.items()}
    for is_expert in (False, True):
        stacks = [stack for stack in errors if stack.first_weight.is_expert == is_expert]
        budget = min(
            sum(stack.size * defaults[stack] for stack in stacks),
            _MAX_MEAN_BITS * sum(stack.size for stack in stacks),
        )
        mean = int(budget / max(sum(stack.size for stack in stacks), 1))
        least = {stack: _least_bits(stack, bits[stack], mean) for stack in stacks}
        bits |= spend_bits(least, errors, budget, _NOISE)
    return bits


def spend_bits(
    least: Mapping[Stack, Bits],
    errors: Mapping[Stack, float],
    budget: float,
    noise: Mapping[Bits, float],
) -> dict[Stack, Bits]:
    """One step up at a time, where it removes the most error for each bit.

    `noise` has the choices of bits, in ascending order.
    """
    bits = dict(least)
    budget -= sum(stack.size * bits[stack] for stack in least)
    # An error is only an estimate. Its root lies halfway to taking all weights for equal, which
    # came closer to the divergence's true gradients than either did.
    gains = [
        (math.sqrt(errors[stack] / stack.size) * (noise[low] - noise[high]), stack, low, high)
        for stack in least
        for low, high in pairwise(noise)
        if low >= bits[stack]
    ]
    for _, stack, low, high in sorted(gains, key=lambda gain: -gain[0] / (gain[3] - gain[2])):
        if bits[stack] == low and (cost := stack.size * (high - low)) <= budget:
            bits[stack] = high
            budget -= cost
    return bits


def _least_bits(stack: Stack, default: int, mean: int) -> int:
    """A short text shows neither a rare token's row nor a gate's effect on a long context."""
    if any(is_narrow(part.weight) for part in stack.matrices[0].parts):
        return default
    if stack.first_weight.role is Role.EMBEDDING:
        return min(default, max(mean, _LEAST_EMBEDDING_BITS))
    return min(_NOISE)
