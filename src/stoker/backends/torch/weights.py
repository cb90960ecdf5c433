"""Checkpoint tensors on the device, read a slab at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from stoker.checkpoint.quantize import slabs
from stoker.checkpoint.weights import Tensors, Weight
from stoker.models.rope import Rope


class Matrix(NamedTuple):
    values: Tensor
    scales: Tensor | None  # for each row, if the values are int8


class Weights:
    def __init__(
        self,
        tensors: Tensors,
        device: torch.device,
        dtype: torch.dtype,
        is_int8: bool,
        max_len: int,
    ) -> None:
        self.tensors = tensors
        self._device = device
        self._dtype = dtype
        self._is_int8 = is_int8
        self._max_len = max_len
        self._matrices: dict[tuple[Weight, ...], Matrix] = {}  # a tied head is the embedding

    def num_bytes(self, weight: Weight) -> int:
        return weight.size * (
            1 if self._is_int8 and len(weight.shape) > 1 else self._dtype.itemsize
        )

    def vector(self, parts: Sequence[Weight]) -> Tensor:
        joined = np.concatenate([self.tensors.read(part) for part in parts])
        return torch.tensor(joined, dtype=self._dtype, device=self._device)

    def exact(self, weight: Weight) -> Tensor:
        """In float32, whatever the rest are."""
        return torch.tensor(self.tensors.read(weight), device=self._device)

    def matrix(self, parts: Sequence[Weight]) -> Matrix:
        """The parts' rows, stacked."""
        if (key := tuple(parts)) not in self._matrices:
            self._matrices[key] = self._read_matrix(parts)
        return self._matrices[key]

    def frequencies(self, rope: Rope) -> Tensor:
        return torch.tensor(rope.frequencies(self._max_len), device=self._device)

    def _read_matrix(self, parts: Sequence[Weight]) -> Matrix:
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        dtype = torch.int8 if self._is_int8 else self._dtype
        values = torch.empty(shape, dtype=dtype, device=self._device)
        scales = torch.empty(shape[0], dtype=self._dtype, device=self._device)
        end = 0
        for slab in (slab for part in parts for slab in slabs(part)):
            start, end = end, end + slab.shape[0]
            rows = self._stored(slab)
            if self._is_int8:
                rows = rows.float()
                # Codes are chosen against the scale as it is stored.
                steps = (rows.abs().amax(1) / 127).clamp(min=2**-24).to(self._dtype)
                scales[start:end] = steps
                rows = (rows / steps[:, None].float()).round().clamp(-127, 127)
            values[start:end] = rows
        return Matrix(values, scales if self._is_int8 else None)

    def _stored(self, weight: Weight) -> Tensor:
        values = self.tensors.read_stored(weight)
        if values.dtype == ml_dtypes.bfloat16:  # which PyTorch does not know as NumPy's type
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values)
