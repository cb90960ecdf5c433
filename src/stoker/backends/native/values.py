"""The values of a plan that is being recorded.

The kernels are fused, so many ops record nothing: they return a value that remembers what is still
to be done to it, and the op that consumes the value does that on its way. Where it cannot, a copy
does that first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stoker.backends.base import StepBatch
from stoker.backends.memory import zeroed_floats
from stoker.backends.native import _kernels
from stoker.backends.native.packing import padded
from stoker.backends.native.tape import NO_BUFFER, Buffer, Lookups, Operand, Tape
from stoker.checkpoint.weights import Tensors, Weight
from stoker.models.ops import (
    Norm,
)
from stoker.models.rope import Rope
from stoker.protocol.arrays import Floats


@dataclass(frozen=True)
class Stored:
    """Columns of a buffer, whose heads may still be due a norm, and then rope."""

    buffer: Buffer
    start: int
    width: int
    norm: Norm | None = None
    rope: Rope | None = None

    @property
    def head_size(self) -> int | None:
        """None if nothing is due."""
        return self.norm.weight.size if self.norm else self.rope.head_size if self.rope else None


@dataclass(eq=False)
class Product:
    """Not yet computed, because it may be added straight onto the residual."""

    method: Callable[..., None]  # of the plan; takes the inputs, the weights and a target
    inputs: tuple[Stored, ...]
    weights: tuple[Any, ...]
    width: int
    result: Stored | None = None


Value = Stored | Product


def whole(buffer: Buffer) -> Stored:
    return Stored(buffer, 0, buffer.width)


def _axis_angles(rope: Rope, frequencies: Floats, batch: StepBatch) -> Floats:
    """With the same roundings as `compute_angles` in csrc/runtime/step.c."""
    angles = (batch.rope_positions(rope) * frequencies).astype(float)
    factors = np.concatenate([np.cos(angles), np.sin(angles)], 1) * np.float32(rope.gain)
    return np.asarray(factors, np.float32)


class ValueRecorder:
    """Brings a value into the form that an operation takes, recording whatever that needs."""

    def __init__(
        self, plan: _kernels.Plan, tensors: Tensors, max_model_len: int, max_tokens: int
    ) -> None:
        """`max_tokens` bounds a step only if arrays go in or out on the way."""
        self._plan = plan
        self._tensors = tensors
        self._max_model_len = max_model_len
        self._max_tokens = max_tokens
        self._angles: dict[tuple[Rope, bool], Stored] = {}
        self.tape = Tape(plan)
        self.lookups = Lookups()

    def wanted_rows(self, x: Value) -> Stored:
        return self.merge_rows(x, 1)

    def merge_rows(self, x: Value, count: int) -> Stored:
        plain = self._plain(x)
        output = self.tape.new_buffer(plain.width * count, wanted_only=True)
        self.tape.record(self._plan.add_gather, self._operand(plain), output.index)
        return whole(output)

    def _look_up(self, width: int, compute: Callable[[StepBatch], Floats]) -> Stored:
        """Rows that the host computes for each step."""
        array, value = self._import(width)
        self.lookups.append((array, compute))
        return value

    def _import(self, width: int) -> tuple[Floats, Stored]:
        """An array, and the value that its first rows are in each step."""
        array = zeroed_floats(self._max_tokens, width)
        output = self.tape.new_buffer(width, wanted_only=False)
        self.tape.record(self._plan.add_import, array, output.index)
        return array, whole(output)

    def _export(self, x: Value) -> Floats:
        """An array whose first rows are `x` after each step."""
        plain, array = self._plain(x), zeroed_floats(self._max_tokens, x.width)
        self.tape.record(self._plan.add_export, self._operand(plain), array)
        return array

    def _stored(self, x: Value) -> Stored:
        if isinstance(x, Stored):
            return x
        x.result = x.result or self._computed(x)
        return x.result

    def _plain(self, x: Value) -> Stored:
        stored = self._stored(x)
        return self._computed(stored) if stored.head_size else stored

    def _heads(self, x: Value, size: int, takes_rope: bool) -> Stored:
        """With nothing due but what can be done to heads of that size."""
        stored = self._stored(x)
        fits = stored.head_size == size and (takes_rope or not stored.rope)
        return stored if fits else self._plain(stored)

    def _normed(self, x: Value) -> Stored:
        """As a product takes it."""
        return self._heads(x, x.width, takes_rope=False)

    def _computed(self, x: Value, scale: float = 1) -> Stored:
        """In a new buffer, with nothing due."""
        method, arguments = self._call(x)
        source = x.inputs[0] if isinstance(x, Product) else x
        output = self.tape.new_buffer(x.width, source.buffer.wanted_only)
        self.tape.record(method, *arguments, (output.index, scale, False))
        return whole(output)

    def _call(self, x: Value) -> tuple[Callable[..., None], list[Any]]:
        """The plan's method that writes `x` to a target, and its other arguments."""
        if isinstance(x, Product) and not x.result:
            return x.method, [*map(self._operand, x.inputs), *x.weights]
        return self._plan.add_copy, [self._operand(self._stored(x))]

    def _apply(
        self, method: Callable[..., None], values: list[Value], *settings: Any, width: int = 0
    ) -> Stored:
        """A method of the plan that takes plain inputs. By default the first gives the width."""
        inputs = [self._plain(x) for x in values]
        output = self.tape.new_buffer(width or inputs[0].width, inputs[0].buffer.wanted_only)
        self.tape.record(method, *map(self._operand, inputs), *settings, output.index)
        return whole(output)

    def _operand(self, x: Stored) -> Operand:
        norm = self._norm_weights(x.norm) if x.norm else None
        angles = self._angles_of(x.rope, x.buffer.wanted_only) if x.rope else None
        return Operand(
            self.tape.locate(x.buffer),
            x.start,
            x.width,
            x.head_size or x.width,
            norm,
            angles.buffer.index if angles else NO_BUFFER,
        )

    def _norm_weights(self, norm: Norm) -> tuple[Floats, float]:
        return padded(self._tensors.read(norm.weight), _kernels.GROUP), norm.eps

    def _angles_of(self, rope: Rope, wanted_only: bool) -> Stored:
        if (rope, wanted_only) not in self._angles:
            if wanted_only:
                angles = self.wanted_rows(self._angles_of(rope, False))
            elif rope.axes is not None:
                compute = partial(_axis_angles, rope, rope.frequencies(self._max_model_len))
                angles = self._look_up(rope.rotary_size, compute)
            else:
                angles = whole(self.tape.new_buffer(rope.rotary_size, wanted_only=False))
                frequencies = rope.frequencies(self._max_model_len)
                self.tape.record(self._plan.add_angles, frequencies, rope.gain, angles.buffer.index)
            self._angles[rope, wanted_only] = angles
        return self._angles[rope, wanted_only]

    def _read(self, weight: Weight | None) -> Floats | None:
        return np.ascontiguousarray(self._tensors.read(weight)) if weight else None
