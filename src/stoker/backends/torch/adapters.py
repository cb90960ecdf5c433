"""LoRA with fixed shapes: a token is multiplied by every slot, and a mask keeps its own."""

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.adapters import slot_contents
from stoker.checkpoint.weights import LowRanks, Weight
from stoker.config.engine import AdapterLimits


class Slots:
    """They are written in place, so that a compiled function or a CUDA graph stays valid."""

    def __init__(self, limits: AdapterLimits, device: torch.device, dtype: torch.dtype) -> None:
        self._limits = limits
        self._dtype = dtype
        owners = torch.arange(1, limits.slots + 1).repeat_interleave(limits.rank)
        self.owners = owners.to(device)  # the slot of each row of an `a`
        self.matrices: dict[Weight, tuple[Tensor, Tensor]] = {}  # all slots' `a`, and their `b`

    def of(self, weight: Weight) -> tuple[Tensor, Tensor]:
        if weight not in self.matrices:
            (outputs, inputs), count = weight.shape, len(self.owners)
            self.matrices[weight] = (
                self.owners.new_zeros((count, inputs), dtype=self._dtype),
                self.owners.new_zeros((outputs, count), dtype=self._dtype),
            )
        return self.matrices[weight]

    def set(self, slot: int, changes: LowRanks) -> None:
        rank = self._limits.rank
        own = slice((slot - 1) * rank, slot * rank)
        for weight, (a, b) in self.matrices.items():
            new = slot_contents(weight, changes, rank)
            a[own], b[:, own] = (torch.from_numpy(each).to(a) for each in new)


def slot_mask(slots: Tensor, owners: Tensor) -> Tensor:
    return slots[:, None] == owners


def adapted(product: Tensor, x: Tensor, mask: Tensor, *halves: Tensor) -> Tensor:
    """`halves` are an `a` and a `b` for each of the projections that `product` joins."""
    # Not multiplied by the mask: another adapter's overflow would become a NaN here.
    changes = [
        functional.linear(torch.where(mask.bool(), functional.linear(x, a), 0), b)
        for a, b in zip(halves[::2], halves[1::2], strict=True)
    ]
    return product + torch.cat(changes, 1)
