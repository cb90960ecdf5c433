"""Checkpoint tensors in the precisions and the layouts that the kernels read."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stoker.backends.memory import zeroed_pages
from stoker.backends.native import _kernels
from stoker.checkpoint.quantize import slabs
from stoker.checkpoint.weights import Role, Tensors, Weight
from stoker.config.engine import WeightFormat
from stoker.models.ops import Linear
from stoker.protocol.arrays import Bytes, Floats
from stoker.protocol.errors import StokerError

_MAX_NARROW_OUTPUTS = 64  # gates and decays: few bytes, and each output scales a whole head or MLP
_PROJECTIONS = (Role.QKV, Role.OUTPUT, Role.OTHER)


class PackedMatrix(NamedTuple):
    tiles: Bytes
    bias: Floats | None
    outputs: int
    bits: int


@dataclass(frozen=True)
class MatrixSource:
    """Projections of one input, to be packed as one matrix."""

    parts: tuple[Linear, ...]
    bits: int
    # Parts follow one another, or else alternate in runs of GROUP rows, each padded with zeros.
    interleaved: bool = False

    @property
    def inputs(self) -> int:
        return self.parts[0].weight.shape[1]

    @property
    def outputs(self) -> int:
        sizes = [part.weight.shape[0] for part in self.parts]
        return sum(round_up(size, _kernels.GROUP) if self.interleaved else size for size in sizes)

    @property
    def num_bytes(self) -> int:
        return _kernels.packed_size(self.outputs, self.inputs, self.bits)


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape, to be packed end to end: one for each expert, or else just one."""

    matrices: tuple[MatrixSource, ...]

    @property
    def num_bytes(self) -> int:
        return len(self.matrices) * self.matrices[0].num_bytes


def choose_bits(
    weight_format: WeightFormat, matrix: Weight, num_layers: int, follows_experts: bool
) -> int:
    """Decoding reads every bit for each token, so bits go where they lower the KL divergence most
    per byte (benchmarks/accuracy.py)."""
    role, layer = matrix.role, matrix.layer
    is_narrow = role in _PROJECTIONS and matrix.shape[0] <= _MAX_NARROW_OUTPUTS
    if weight_format == "int8":
        return 8 if is_narrow or role in (Role.QKV, Role.GATE_UP) else 7
    is_sensitive = (
        is_narrow
        or role is Role.EMBEDDING
        or (role in _PROJECTIONS and follows_experts)
        or (role is Role.QKV and layer < num_layers / 2)
        or (role is Role.DOWN and layer < num_layers / 8)
    )
    return 7 if is_sensitive else 4


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(values: Floats, multiple: int) -> Floats:
    """With zeros after the last row."""
    missing = -len(values) % multiple
    return np.pad(values, [(0, missing)] + [(0, 0)] * (values.ndim - 1)) if missing else values


def router_panels(router: Linear, tensors: Tensors) -> tuple[Floats, Floats | None]:
    """Its weights and its bias, which stay floats."""
    size = _kernels.ROUTER_PANEL
    panels = padded(tensors.read(router.weight), size).reshape(-1, size, router.weight.shape[1])
    bias = padded(tensors.read(router.bias), size) if router.bias else None
    return np.ascontiguousarray(panels.transpose(0, 2, 1)), bias


def pack_matrices(
    stacks: Sequence[Stack], tensors: Tensors, instruction_set: str, threads: int
) -> dict[Stack, PackedMatrix]:
    """Into one allocation, in order, so that a step streams through memory from end to end."""
    memory = zeroed_pages(sum(stack.num_bytes for stack in stacks))
    packed, jobs = {}, []
    for stack in stacks:
        first = stack.matrices[0]
        tiles = memory[: stack.num_bytes]
        packed[stack] = PackedMatrix(tiles, _biases(stack, tensors), first.outputs, first.bits)
        for source in stack.matrices:
            for slab in slabs(Weight("", (source.outputs, source.inputs)), 2 * _kernels.GROUP):
                size = _kernels.packed_size(slab.shape[0], source.inputs, source.bits)
                jobs.append((source, slab, memory[:size]))
                memory = memory[size:]

    def pack_slab(source: MatrixSource, slab: Weight, tiles: Bytes) -> None:
        start, (rows, width) = slab.first_row, slab.shape
        values = np.ascontiguousarray(_read_rows(source, tensors, start, start + rows))
        try:
            _kernels.pack(instruction_set, values, (rows, width), source.bits, tiles)
        except ValueError as error:
            names = " or ".join(dict.fromkeys(part.weight.name for part in source.parts))
            raise StokerError(f"cannot load {names}: {error}") from None

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda job: pack_slab(*job), jobs))
    return packed


def _read_rows(source: MatrixSource, tensors: Tensors, start: int, stop: int) -> Floats:
    """Of the whole matrix."""
    pieces = []
    first = 0  # the current part's first row in the matrix
    for part in source.parts:
        size = part.weight.shape[0]
        if source.interleaved:
            low, high = start // len(source.parts), min(stop // len(source.parts), size)
        else:
            low, high = max(start - first, 0), min(stop - first, size)
        if low < high:
            pieces.append(tensors.read(part.weight.rows(low, high - low)))
        first += size
    return _join(source, pieces)


def _biases(stack: Stack, tensors: Tensors) -> Floats | None:
    if not any(part.bias for part in stack.matrices[0].parts):
        return None
    return np.concatenate([_bias(source, tensors) for source in stack.matrices])


def _bias(source: MatrixSource, tensors: Tensors) -> Floats:
    pieces = [
        tensors.read(part.bias) if part.bias else np.zeros(part.weight.shape[0], np.float32)
        for part in source.parts
    ]
    return padded(_join(source, pieces), _kernels.PANEL)


def _join(source: MatrixSource, pieces: list[Floats]) -> Floats:
    if not source.interleaved:
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    row_shape = pieces[0].shape[1:]
    runs = [
        padded(piece, _kernels.GROUP).reshape(-1, _kernels.GROUP, *row_shape) for piece in pieces
    ]
    return np.stack(runs, axis=1).reshape(-1, *row_shape)
