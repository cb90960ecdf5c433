"""Triton's dynamic batcher: queues calls, and hands them in batches to a model's free instances."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgspec

from stoker.protocol.errors import OverloadedError, RequestError, StokerError, UnavailableError
from stoker.tensor.call import Call, Runner
from stoker.tensor.kserve.protos import ModelConfig
from stoker.tensor.statistics import Counters

logger = logging.getLogger(__name__)

_GATHER_SECONDS = 0.002  # at most, and only while the event loop has other work
_IDLE_TURN_SECONDS = 30e-6  # a turn of the event loop that is quicker did nothing else
_IDLE_TURNS = 2  # a request takes one to be read, and one to be submitted
_REJECT = 0  # ModelQueuePolicy.TimeoutAction


class _Policy:
    """A copy of Triton's ModelQueuePolicy, whose protobuf fields are slow to read."""

    def __init__(self, given: Any, queue_size: int) -> None:
        self.limit: int = given.max_queue_size or queue_size
        self.timeout: int = given.default_timeout_microseconds
        self.allows_override: bool = given.allow_timeout_override
        self.rejects: bool = given.timeout_action == _REJECT


class _Queued(msgspec.Struct):
    call: Call
    key: Hashable  # equal for calls that can share a batch
    timer: asyncio.TimerHandle | None


class Batcher:
    def __init__(
        self,
        config: ModelConfig,
        runners: Sequence[Runner],
        counters: Counters,
        batch_key: Callable[[Call], Hashable],
        queue_size: int,
    ) -> None:
        """`queue_size` is in requests of one priority, where the config sets no limit."""
        settings = config.dynamic_batching
        self._num_priorities: int = settings.priority_levels
        self._default_priority: int = settings.default_priority_level
        self._default_policy = _Policy(settings.default_queue_policy, queue_size)
        self._policies = {
            n: _Policy(each, queue_size) for n, each in settings.priority_queue_policy.items()
        }
        is_dynamic = config.HasField("dynamic_batching")
        self._max_rows = config.max_batch_size if is_dynamic else 0  # 0: one call at a time
        self._preferred = frozenset(settings.preferred_batch_size)
        self._delay = settings.max_queue_delay_microseconds / 1e6
        self._name = config.name
        self._loop = asyncio.get_running_loop()  # asking for it costs a system call
        self._instances = frozenset(runners)
        self._free = deque(runners)
        self._counters = counters
        self._batch_key = batch_key
        self._queues: dict[int, dict[Call, _Queued]] = {}  # by priority, 1 the highest
        self._running: set[asyncio.Task[None]] = set()
        self._wake_up: asyncio.Handle | None = None
        self._is_due = False
        self._last_began_at = 0.0

    @property
    def blocked_seconds(self) -> float:
        """For how long every instance has been busy with its current batch; 0 if one is free."""
        return 0 if self._free else time.monotonic() - self._last_began_at

    def instances_for(self, call: Call) -> frozenset[Runner]:
        return self._instances

    def submit(self, call: Call) -> None:
        priority = self._priority(call) if self._num_priorities else 0
        policy = self._policies.get(priority, self._default_policy)
        limit, timeout, timer = policy.limit, policy.timeout, None
        if len(self._queues.get(priority, ())) >= limit:
            self._counters.num_rejected += 1
            raise OverloadedError(f"the queue of {self._name!r} is full, at {limit} requests")
        if policy.allows_override and (own := _count(call, "timeout")):
            timeout = min(own, timeout or own)
        if timeout and policy.rejects:
            timer = self._loop.call_later(timeout / 1e6, self._expire, call)
        key = self._batch_key(call) if self._max_rows else None
        self._queues.setdefault(priority, {})[call] = _Queued(call, key, timer)
        if self._free:
            self._dispatch_soon()

    def withdraw(self, call: Call) -> None:
        for priority, queue in self._queues.items():
            if queued := queue.pop(call, None):
                if queued.timer is not None:
                    queued.timer.cancel()
                if not queue:
                    del self._queues[priority]
                return

    def cancel_running(self) -> None:
        for task in self._running:
            task.cancel()

    def _priority(self, call: Call) -> int:
        asked = _count(call, "priority")
        return asked if 1 <= asked <= self._num_priorities else self._default_priority

    def _expire(self, call: Call) -> None:
        self.withdraw(call)
        call.finish(UnavailableError(f"the request timed out in the queue of {self._name!r}"))

    def _dispatch_soon(self) -> None:
        """Dispatches on a later turn of the loop, so that requests that arrive together batch."""
        if self._free and not self._is_due:
            self._is_due, now = True, time.monotonic()
            self._loop.call_soon(self._gather, now + _GATHER_SECONDS, now, 0)

    def _gather(self, deadline: float, last_turn_at: float, num_idle: int) -> None:
        """Delays the dispatch while the event loop is busy, likely with reading more requests.

        Half of a batch is enough: the rest can then be read while the model runs.
        """
        now = time.monotonic()
        num_idle = num_idle + 1 if now - last_turn_at < _IDLE_TURN_SECONDS else 0
        has_room = 2 * sum(map(len, self._queues.values())) < self._max_rows
        if has_room and num_idle < _IDLE_TURNS and now < deadline:
            self._loop.call_soon(self._gather, deadline, now, num_idle)
        else:
            self._is_due = False
            self._dispatch()

    def _dispatch(self) -> None:
        if self._wake_up is not None:
            self._wake_up.cancel()
        while self._free and self._queues and (batch := self._next_batch()):
            for call in batch:
                self.withdraw(call)
            self._last_began_at = time.monotonic()
            task = self._loop.create_task(self._execute(self._free.popleft(), batch))
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    def _next_batch(self) -> list[Call]:
        """The calls to run now. Empty if it is worth waiting for more; a timer then dispatches."""
        waiting = (each for _, queue in sorted(self._queues.items()) for each in queue.values())
        first = next(waiting)
        batch, num_rows = [first.call], first.call.num_rows
        num_preferred = 1 if num_rows in self._preferred else 0  # calls that make such a batch
        is_full = num_rows >= self._max_rows
        for queued in () if is_full else waiting:
            call = queued.call
            if queued.key != first.key or num_rows + call.num_rows > self._max_rows:
                is_full = True  # whoever is passed over must not wait for this one's delay too
                continue
            batch.append(call)
            num_rows += call.num_rows
            if num_rows in self._preferred:
                num_preferred = len(batch)
            if num_rows == self._max_rows:
                is_full = True
                break
        if num_preferred:
            return batch[:num_preferred]
        remaining = min(call.arrived_at for call in batch) + self._delay - time.monotonic()
        if is_full or remaining <= 0:
            return batch
        self._wake_up = self._loop.call_later(remaining, self._dispatch)
        return []

    async def _execute(self, runner: Runner, batch: list[Call]) -> None:
        try:
            if (error := await self._run(runner, batch)) is None:
                return
            for call in batch:
                if len(batch) == 1 or call.has_responded:
                    call.finish(error)
                elif not call.is_finished and (own := await self._run(runner, [call])):
                    call.finish(own)
        finally:
            self._free.append(runner)
            if self._queues:  # at once, so that the model runs while the responses are written
                self._dispatch()

    async def _run(self, runner: Runner, batch: list[Call]) -> StokerError | None:
        self._last_began_at = time.monotonic()
        return await run_batch(runner, batch, self._counters, self._name)


async def run_batch(
    runner: Runner, batch: list[Call], counters: Counters, name: str
) -> StokerError | None:
    """Runs and counts a batch of the model `name`. Returns the error if it fails as a whole."""
    started_at, num_rows = time.monotonic(), 0
    for call in batch:
        call.started_at = started_at
        num_rows += call.num_rows
    try:
        await runner.run(batch)
    except StokerError as error:
        return error
    except (Exception, asyncio.CancelledError):  # a model may await a task that was cancelled
        if (task := asyncio.current_task()) is not None and task.cancelling():
            raise
        logger.exception("The model %r failed", name)
        return StokerError(f"the model {name!r} failed; the server's log has the cause")
    counters.record_batch(num_rows, time.monotonic() - started_at)
    return None


def _count(call: Call, name: str) -> int:
    value = call.request.parameters.get(name, 0)
    if type(value) is not int or value < 0:
        raise RequestError(f"the parameter {name} must be an integer of at least 0")
    return value
