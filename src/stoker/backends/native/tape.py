"""Calls to a plan, kept until the matrices are packed, and the buffers that they use."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import finalize

from stoker.backends.base import StepBatch
from stoker.backends.native import _kernels
from stoker.backends.native.packing import PackedMatrix, Stack
from stoker.models.ops import Model
from stoker.protocol.arrays import Floats

NO_BUFFER = -1

Call = tuple[Callable[..., None], tuple[Any, ...]]


class Operand(NamedTuple):
    """As in csrc/runtime/plan.h."""

    buffer: int
    start: int
    width: int
    head_size: int
    norm: tuple[Floats, float] | None = None
    angles: int = NO_BUFFER


@dataclass(eq=False)
class Buffer:
    """One content of a plan's buffer. `Tape.locate` says where it is to be read."""

    index: int
    width: int
    wanted_only: bool
    before_overwrite: list[Call] | None = None  # the last calls during which it is intact


class Lookups(list[tuple[Floats, Callable[[StepBatch], Floats]]]):
    """Arrays that a plan imports, each with what gives its rows."""

    def fill(self, batch: StepBatch, model: Model) -> None:
        if model.is_encoder:
            batch = replace(batch, positions=model.position_ids(batch.token_ids, batch.positions))
        for array, look_up in self:
            array[: len(batch.token_ids)] = look_up(batch)


class Tape:
    def __init__(self, plan: _kernels.Plan) -> None:
        self._plan = plan
        self._sections: list[list[Call]] = [[]]
        self._spare: dict[tuple[int, bool], list[int]] = defaultdict(list)
        self._releases: dict[int, Any] = {}  # by index: the finalizer that makes it spare

    def record(self, method: Callable[..., None], *arguments: Any) -> None:
        """A `Stack` among the arguments, or in a tuple of them, stands for its packed form."""
        self._sections[-1].append((method, arguments))

    def __iter__(self) -> Iterator[Callable[..., None]]:
        """The plan's method for each of its operations, in order."""
        return (method for section in self._sections for method, _ in section)

    def play(self, matrices: Mapping[Stack, PackedMatrix]) -> None:
        for section in self._sections:
            for method, arguments in section:
                method(*_filled(arguments, matrices))

    def new_buffer(self, width: int, wanted_only: bool) -> Buffer:
        """Reused as soon as the model function holds no value that refers to it."""
        spare = self._spare[width, wanted_only]
        index = spare.pop() if spare else self._plan.add_buffer(width, wanted_only)
        return self._owner(index, width, wanted_only)

    def overwrite(self, buffer: Buffer) -> Buffer:
        """The same memory, for the next call to change in place."""
        index = self.locate(buffer)
        if release := self._releases.get(index):
            release.detach()
        buffer.before_overwrite = self._sections[-1]
        self._sections.append([])
        return self._owner(index, buffer.width, buffer.wanted_only)

    def locate(self, buffer: Buffer) -> int:
        """If it has been overwritten since, a copy is now made to precede that."""
        if buffer.before_overwrite is not None:
            original = Operand(buffer.index, 0, buffer.width, buffer.width)
            buffer.index = self._plan.add_buffer(buffer.width, buffer.wanted_only)
            copy = self._plan.add_copy, (original, (buffer.index, 1, False))
            buffer.before_overwrite.append(copy)
            buffer.before_overwrite = None
        return buffer.index

    def _owner(self, index: int, width: int, wanted_only: bool) -> Buffer:
        buffer = Buffer(index, width, wanted_only)
        self._releases[index] = finalize(buffer, self._spare[width, wanted_only].append, index)
        return buffer


def _filled(argument: Any, matrices: Mapping[Stack, PackedMatrix]) -> Any:
    """Not a closure: one that calls itself is a cycle, and would keep the matrices alive."""
    if isinstance(argument, Stack):
        return matrices[argument]
    if isinstance(argument, tuple):
        return tuple(_filled(each, matrices) for each in argument)
    return argument
