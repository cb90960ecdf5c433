"""Triton's sequence batcher: keeps each sequence in one slot of one instance, and in order."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from stoker.protocol.errors import OverloadedError, RequestError, StokerError, UnavailableError
from stoker.protocol.predictor import InferRequest, Tensors
from stoker.tensor.batcher import run_batch
from stoker.tensor.call import Call, Runner
from stoker.tensor.kserve.protos import ModelConfig
from stoker.tensor.sequence_controls import Position, SequenceInputs, blank
from stoker.tensor.statistics import Counters


@dataclass(eq=False)
class _Sequence:
    id: int | str
    queue: deque[tuple[Call, Position]] = field(default_factory=deque)
    is_open: bool = True  # its last request has yet to arrive
    instance: "_Instance | None" = None  # None while it is in the backlog
    slot: int = 0
    num_restarts: int = 0  # its runner's, when the sequence began
    state: Tensors = field(default_factory=dict)
    idle_timer: asyncio.TimerHandle | None = None


@dataclass(eq=False)
class _Instance:
    runner: Runner
    sequences: dict[int, _Sequence] = field(default_factory=dict)  # by slot
    task: asyncio.Task[None] | None = None  # of the batch that is running
    wake_up: asyncio.Handle | None = None


class SequenceBatcher:
    """With the strategy `direct`, a slot is a row of the batch. With `oldest`, it is any row."""

    def __init__(
        self,
        config: ModelConfig,
        runners: Sequence[Runner],
        counters: Counters,
        queue_size: int,
        folder: Path | None,
    ) -> None:
        """`queue_size` requests may wait in sequences that have a slot, and as many for a slot."""
        settings = config.sequence_batching
        self._name = config.name
        self._is_direct = not settings.HasField("oldest")
        self._max_rows = max(config.max_batch_size, 1)
        self._num_slots = settings.oldest.max_candidate_sequences or self._max_rows
        strategy = settings.direct if self._is_direct else settings.oldest
        self._delay = strategy.max_queue_delay_microseconds / 1e6
        self._enough_rows = settings.direct.minimum_slot_utilization * self._max_rows
        self._preferred = sorted(settings.oldest.preferred_batch_size)
        self._idle_seconds = settings.max_sequence_idle_microseconds / 1e6
        self._ragged = {entry.name for entry in config.input if entry.allow_ragged_batch}
        self._inputs = SequenceInputs(config, folder)
        self._instances = [_Instance(runner) for runner in runners]
        self._counters = counters
        self._queue_size = queue_size
        self._loop = asyncio.get_running_loop()
        self._sequences: dict[int | str, _Sequence] = {}
        self._backlog: dict[_Sequence, None] = {}  # in the order of arrival
        self._owners: dict[Call, _Sequence] = {}  # until the call is over
        self._num_queued = {True: 0, False: 0}  # by whether their sequence is in the backlog
        self._last_began_at = 0.0

    @property
    def blocked_seconds(self) -> float:
        is_busy = all(instance.task for instance in self._instances)
        return time.monotonic() - self._last_began_at if is_busy else 0

    def instances_for(self, call: Call) -> frozenset[Runner]:
        sequence = self._sequences.get(Position.of(call.request.parameters).id)
        own = sequence.instance if sequence else None
        return frozenset(each.runner for each in ([own] if own else self._instances))

    def submit(self, call: Call) -> None:
        position = Position.of(call.request.parameters)
        sequence = self._sequences.get(position.id)
        self._check(call, position, sequence)
        call.inputs = call.inputs | self._inputs.controls(position)
        is_backlog = sequence.instance is None if sequence else self._emptiest() is None
        if self._num_queued[is_backlog] >= self._queue_size:
            self._counters.num_rejected += 1
            raise OverloadedError(
                f"the queue of {self._name!r} is full, at {self._queue_size} requests"
            )
        if sequence is None:
            sequence = self._sequences[position.id] = _Sequence(position.id)
            self._backlog[sequence] = None
            self._fill_slots()
        if sequence.idle_timer is not None:
            sequence.idle_timer.cancel()
        sequence.is_open = not position.is_end
        sequence.queue.append((call, position))
        self._owners[call] = sequence
        self._num_queued[is_backlog] += 1
        if sequence.instance is not None:
            self._dispatch_in(sequence.instance, 0)

    def withdraw(self, call: Call) -> None:
        """A request that is cancelled ends its sequence, which would otherwise have a gap."""
        if (sequence := self._owners.pop(call, None)) and not call.is_finished:
            self._release(sequence, "one of its requests was cancelled")

    def cancel_running(self) -> None:
        for instance in self._instances:
            if instance.task is not None:
                instance.task.cancel()

    def _check(self, call: Call, position: Position, sequence: _Sequence | None) -> None:
        if not position.id:
            raise RequestError(f"the model {self._name!r} needs the parameter sequence_id")
        if call.num_rows != 1:
            raise RequestError(f"a sequence's request must be a batch of 1, not {call.num_rows}")
        if not (position.is_start or (sequence and sequence.is_open)):
            raise RequestError(
                f"the sequence {position.id!r} is not open: it needs sequence_start, or has ended, "
                f"or was idle for {self._idle_seconds:g} s (max_sequence_idle_microseconds)"
            )

    def _emptiest(self) -> _Instance | None:
        """None if all slots are taken."""
        instance = min(self._instances, key=lambda each: len(each.sequences))
        return instance if len(instance.sequences) < self._num_slots else None

    def _fill_slots(self) -> None:
        while self._backlog and (instance := self._emptiest()):
            del self._backlog[sequence := next(iter(self._backlog))]
            sequence.instance = instance
            sequence.slot = next(n for n in range(self._num_slots) if n not in instance.sequences)
            instance.sequences[sequence.slot] = sequence
            self._num_queued[True] -= len(sequence.queue)
            self._num_queued[False] += len(sequence.queue)
            self._dispatch_in(instance, 0)

    def _release(self, sequence: _Sequence, cause: str = "") -> None:
        """Frees a sequence's slot, and fails the requests that it still has queued."""
        if self._sequences.get(sequence.id) is not sequence:
            return
        del self._sequences[sequence.id]
        self._num_queued[sequence.instance is None] -= len(sequence.queue)
        while sequence.queue:
            call, _ = sequence.queue.popleft()
            self._owners.pop(call, None)
            call.finish(UnavailableError(f"the sequence {sequence.id!r} is lost: {cause}"))
        if sequence.idle_timer is not None:
            sequence.idle_timer.cancel()
        if sequence.instance is None:
            del self._backlog[sequence]
        else:
            del sequence.instance.sequences[sequence.slot]
            self._fill_slots()

    def _dispatch_in(self, instance: _Instance, seconds: float) -> None:
        if instance.task is None:
            if instance.wake_up is not None:
                instance.wake_up.cancel()
            instance.wake_up = self._loop.call_later(seconds, self._dispatch, instance)

    def _dispatch(self, instance: _Instance) -> None:
        if instance.task is None and (chosen := self._choose(instance)):
            self._last_began_at = time.monotonic()
            calls = {sequence: self._take(sequence) for sequence in chosen}
            instance.task = self._loop.create_task(self._execute(instance, calls))

    def _choose(self, instance: _Instance) -> list[_Sequence]:
        """The sequences whose next requests run now. Empty if it is worth waiting for more."""
        if not (ready := self._ready(instance)):
            return []
        layout = self._layout(ready[0])
        chosen = [each for each in ready if self._layout(each) == layout][: self._max_rows]
        if preferred := [size for size in self._preferred if size <= len(chosen)]:
            return chosen[: preferred[-1]]
        is_enough = len(chosen) >= (self._enough_rows if self._is_direct else self._max_rows)
        remaining = ready[0].queue[0][0].arrived_at + self._delay - time.monotonic()
        if is_enough or len(chosen) < len(ready) or remaining <= 0:
            return chosen
        self._dispatch_in(instance, remaining)
        return []

    def _ready(self, instance: _Instance) -> list[_Sequence]:
        """The sequences that have a request to run, the oldest first."""
        ready = []
        for sequence in [each for each in instance.sequences.values() if each.queue]:
            if sequence.queue[0][1].is_start:
                sequence.state = dict(self._inputs.initial_state)
                sequence.num_restarts = instance.runner.num_restarts
            if sequence.num_restarts == instance.runner.num_restarts:
                ready.append(sequence)
            else:
                self._release(sequence, "the model's process has ended")
        return sorted(ready, key=lambda each: each.queue[0][0].arrived_at)

    def _layout(self, sequence: _Sequence) -> Hashable:
        """Equal for requests that can share a batch."""
        tensors = sequence.queue[0][0].inputs | sequence.state
        return frozenset(
            (name, None if name in self._ragged else each.shape) for name, each in tensors.items()
        )

    def _take(self, sequence: _Sequence) -> Call:
        call, _ = sequence.queue.popleft()
        self._num_queued[False] -= 1
        if sequence.state:
            # Copies, since a model may write to its inputs.
            call.inputs |= {name: tensor.copy() for name, tensor in sequence.state.items()}
            call.on_outputs = partial(self._keep_state, sequence, call)
        return call

    def _keep_state(self, sequence: _Sequence, call: Call, outputs: Tensors) -> None:
        try:
            sequence.state |= self._inputs.next_state(outputs)
        except StokerError as error:
            call.finish(error)

    async def _execute(self, instance: _Instance, calls: dict[_Sequence, Call]) -> None:
        batch = list(calls.values())
        if self._is_direct:
            by_slot = {sequence.slot: call for sequence, call in calls.items()}
            batch = [by_slot.get(n) or self._filler(batch[0]) for n in range(max(by_slot) + 1)]
        try:
            # Nothing is run again after a failure, since it may have changed the model's state.
            if error := await run_batch(instance.runner, batch, self._counters, self._name):
                for call in batch:
                    call.finish(error)
        finally:
            instance.task = None
            for sequence, call in calls.items():
                self._owners.pop(call, None)
                if not sequence.queue and sequence.is_open:
                    expire = partial(self._release, sequence)
                    sequence.idle_timer = self._loop.call_later(self._idle_seconds, expire)
                elif not sequence.queue:
                    self._release(sequence)
            self._dispatch_in(instance, 0)

    def _filler(self, like: Call) -> Call:
        """Stands in for a slot that has no request, so that the later slots keep their rows."""
        inputs = {name: blank(tensor) for name, tensor in like.inputs.items()}
        request = InferRequest(like.request.model, like.request.version, inputs)
        return Call(request, inputs | self._inputs.controls(Position()), 1)
