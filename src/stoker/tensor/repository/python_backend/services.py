"""What the server does for a model's process: calls to other models, and custom metrics."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from stoker.protocol.errors import OverloadedError, StokerError, UnsupportedError, http_status
from stoker.protocol.predictor import InferRequest
from stoker.tensor.call import Call, Runner
from stoker.tensor.custom_metrics import Series
from stoker.tensor.nesting import Caller, Calls, Hold, break_deadlock, caller_within
from stoker.tensor.repository.python_backend import messages
from stoker.tensor.repository.python_backend.messages import Failure, Response, pack, unpack
from stoker.tensor.worker import TensorWorker

logger = logging.getLogger(__name__)

# Of one instance. It also bounds a recursion through threads, whose depth cannot be known.
MAX_CALLS = 2048

_MAX_ABANDONED = 4096  # items that are remembered, since a model may never answer them
_CHECKS_PER_TIMEOUT = 4  # for a deadlock, in each --stuck-timeout
_CANCELLED = Failure(messages.CANCELLED, "the call was cancelled")


@dataclass
class _Nested:
    task: asyncio.Task[Response | None]
    parents: list[int]  # the items of the batch whose `execute` has made it


class Services:
    def __init__(
        self,
        worker: TensorWorker,
        instance: Runner,
        requests: Mapping[int, Call],
        reply: Callable[[Response], None],
        has_room: asyncio.Event,
    ) -> None:
        """`requests` are the items that are neither answered nor cancelled, as they come and go.

        `has_room` is set while the process keeps up with what is sent to it.
        """
        self.holds: dict[Hold, messages.Blocking] = {}
        self.outgoing: Calls = {}
        self._worker = worker
        self._instance = instance
        self._requests = requests
        self._is_watching = False
        self._reply = reply
        self._has_room = has_room
        self._abandoned: dict[int, None] = {}  # items, the oldest first, until they are answered
        self._nested: dict[int, _Nested] = {}  # by the call's number
        self._series: dict[int, Series] = {}

    def handle(self, message: object) -> None:
        match message:
            case messages.ChangeMetric():
                self._change_metric(message)
            case messages.Cancel() if nested := self._nested.get(message.number):
                nested.task.cancel()
            case messages.ReadMetric():
                self._answer(message.number, lambda: self._series[message.metric].value)
            case messages.AddMetric():
                self._answer(message.number, partial(self._add_metric, message))
            case messages.IsReady():
                self._answer(message.number, partial(self._is_ready, message))

    def end_batch(self) -> None:
        for hold in [hold for hold, blocking in self.holds.items() if blocking == "batch"]:
            del self.holds[hold]

    def abandon(self, item: int) -> None:
        """The item's caller has left."""
        self._abandoned[item] = None
        if len(self._abandoned) > _MAX_ABANDONED:
            self.forget(next(iter(self._abandoned)))
        self.cancel_unwanted()

    def cancel_unwanted(self) -> None:
        if self._abandoned and not self._requests:
            for nested in self._nested.values():
                if self._is_unwanted(nested.parents):
                    nested.task.cancel()

    def forget(self, item: int) -> None:
        """The model is done with the item, so what it does next is not for that."""
        self._abandoned.pop(item, None)

    def close(self) -> None:
        for nested in self._nested.values():
            nested.task.cancel()
        while self._series:
            self._worker.custom_metrics.release(self._series.popitem()[1])

    def begin_call(self, message: messages.Infer, batch: Mapping[int, Call]) -> None:
        """`batch` is the one that is running, or empty."""
        number = message.item.number
        if len(self._nested) >= MAX_CALLS:
            full = OverloadedError(f"the model has its limit of {MAX_CALLS} calls in flight")
            return self._reply(_failed(number, full))
        if self._is_unwanted(message.parents):
            return self._reply(Response(number, None, {}, _CANCELLED, True))
        items = {**self._requests, **batch}
        parents = [items[each] for each in message.parents or items if each in items]
        depth, holds, *_ = caller_within(parents, is_for_all=bool(message.parents))
        hold = Hold()
        if message.blocking == "call" or (
            message.blocking == "batch" and message.parents[0] in batch
        ):
            self.holds[hold] = message.blocking
            holds |= {hold}
        caller = Caller(depth, holds, self.outgoing, frozenset(parents if message.parents else ()))
        task = asyncio.create_task(self._infer(message, caller))
        task.add_done_callback(partial(self._end, number, hold))
        self._nested[number] = _Nested(task, message.parents)
        return self._watch()

    def _is_unwanted(self, parents: list[int]) -> bool:
        """Never while a request is open, since `execute` may work for other batches' too."""
        is_left = bool(parents) and all(each in self._abandoned for each in parents)
        return is_left and not self._requests

    def _watch(self) -> None:
        """Looks for a deadlock from time to time, for as long as there are calls."""
        if self._nested and not self._is_watching:
            self._is_watching = True
            pause = self._worker.stuck_timeout / _CHECKS_PER_TIMEOUT
            asyncio.get_running_loop().call_later(pause, self._check)

    def _check(self) -> None:
        self._is_watching = False
        self._watch()
        break_deadlock(self._instance, self._worker.stuck_timeout)

    async def _infer(self, message: messages.Infer, caller: Caller) -> Response | None:
        """Returns the last response, so that it is sent only once the instance is free again."""
        item = message.item
        outputs = dict.fromkeys(item.outputs, 0)
        request = InferRequest(
            message.model, message.version, unpack(item.inputs), outputs, item.parameters, item.id
        )
        is_decoupled = self._worker.info(request.model, request.version).is_decoupled
        if is_decoupled and not message.is_decoupled:
            raise UnsupportedError(
                f"the model {request.model!r} is decoupled, so the call needs decoupled=True"
            )
        last = None
        async with aclosing(self._worker.stream(request, caller)) as responses:
            async for each in responses:
                is_final = each.is_final or not is_decoupled
                response = Response(
                    item.number, pack(each.outputs), each.parameters, None, is_final
                )
                if is_final:
                    last = response
                else:
                    self._reply(response)
                    await self._has_room.wait()
        return last

    def _end(self, number: int, hold: Hold, task: asyncio.Task[Response | None]) -> None:
        del self._nested[number]
        self.holds.pop(hold, None)
        if task.cancelled():
            self._reply(Response(number, None, {}, _CANCELLED, True))
        elif error := task.exception():
            self._reply(_failed(number, error))
        else:
            self._reply(task.result() or Response(number, None, {}, None, True))

    def _answer(self, number: int, value: Callable[[], float]) -> None:
        try:
            self._reply(Response(number, None, {"value": value()}, None, True))
        except StokerError as error:
            self._reply(_failed(number, error))

    def _is_ready(self, message: messages.IsReady) -> bool:
        try:
            self._worker.info(message.model, message.version)
        except StokerError:
            return False
        return True

    def _add_metric(self, message: messages.AddMetric) -> int:
        self._series[message.number] = self._worker.custom_metrics.acquire(
            message.name, message.description, message.kind, message.labels, message.buckets
        )
        return message.number

    def _change_metric(self, message: messages.ChangeMetric) -> None:
        series = self._series[message.metric]
        match message.change:
            case "increment":
                series.value += message.value
            case "set":
                series.value = message.value
            case "observe":
                series.observe(message.value)
            case "remove":
                self._worker.custom_metrics.release(self._series.pop(message.metric))


def _failed(number: int, error: BaseException) -> Response:
    if not isinstance(error, StokerError):
        logger.error("A call between models failed", exc_info=error)
        error = StokerError("the call failed; the server's log has the cause")
    return Response(number, None, {}, Failure(http_status(error), str(error)), True)
