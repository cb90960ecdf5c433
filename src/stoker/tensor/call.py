"""A `Call` is one request on its way through a model, and a `Runner` runs batches of them."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Protocol

import numpy as np

from stoker.protocol.errors import StokerError
from stoker.protocol.predictor import (
    MAX_TENSOR_BYTES,
    InferRequest,
    InferResponse,
    Parameters,
    Tensors,
)
from stoker.tensor.nesting import Caller, Hold, Instances

MAX_UNREAD = 65_536  # responses to one request


class Call:
    """The runner sends responses and finishes; the caller receives. Only for the event loop."""

    def __init__(
        self, request: InferRequest, inputs: Tensors, num_rows: int, caller: Caller | None = None
    ) -> None:
        self.request = request
        self.inputs = inputs  # as the model takes them
        self.num_rows = num_rows
        self.caller = caller  # None for a client's request
        self.arrived_at = time.monotonic()
        self.started_at: float | None = None
        self.runner: Runner | None = None  # set by one that can call other models
        self.has_responded = False
        self.is_finished = False  # also once the caller has left
        self.on_abandon: Callable[[], None] | None = None  # for the runner to set
        self.on_outputs: Callable[[Tensors], None] | None = None  # for the scheduler to set
        self._unread: deque[InferResponse] = deque()
        self._unread_bytes = 0  # of all but the newest
        self._error: StokerError | None = None
        self._changed: asyncio.Future[None] | None = None

    def send(
        self, outputs: Tensors, parameters: Parameters | None = None, is_final: bool = False
    ) -> None:
        if self.on_outputs is not None:
            self.on_outputs(outputs)
        if self.is_finished:
            return
        if unread := self._unread:
            self._unread_bytes += size_of(unread[-1].outputs)
            if len(unread) >= MAX_UNREAD or self._unread_bytes > MAX_TENSOR_BYTES:
                self.finish(StokerError(too_many_unread("client")))
                return
        self.has_responded = True
        unread.append(InferResponse("", outputs, parameters or {}, is_final))
        self._wake()

    def finish(self, error: StokerError | None = None) -> None:
        """Ends the call, unless it has ended already."""
        if not self.is_finished:
            self.is_finished, self._error = True, error
            self._wake()

    def abandon(self) -> None:
        if self.on_abandon is not None:
            self.on_abandon()
        self._unread.clear()
        self.finish()

    async def receive(self) -> InferResponse | None:
        """The next response, or None after the last. Raises the error that the call ended with."""
        while not self._unread and not self.is_finished:
            await self._change()
        return self.take()

    def watch(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """For a new call: done once `take` has a response, or the call has finished."""
        self._changed = loop.create_future()
        return self._changed

    def take(self) -> InferResponse | None:
        """`receive`, for when there is no need to wait."""
        if not self._unread:
            if self._error is not None:
                raise self._error
            return None
        response = self._unread.popleft()
        if self._unread:
            self._unread_bytes -= size_of(response.outputs)
        self._wake()
        return response

    async def wait_until_read(self) -> None:
        """Backpressure: returns once the caller has received all that was sent."""
        while self._unread and not self.is_finished:
            await self._change()

    def _change(self) -> asyncio.Future[None]:
        if self._changed is None or self._changed.done():
            self._changed = asyncio.get_running_loop().create_future()
        return self._changed

    def _wake(self) -> None:
        if (changed := self._changed) is not None:
            self._changed = None
            if not changed.done():
                changed.set_result(None)


def size_of(tensors: Tensors) -> int:
    """In bytes. For a tensor of strings, `nbytes` counts only the pointers."""
    return sum(
        each.nbytes + (sum(map(len, each.flat)) if each.dtype.hasobject else 0)
        for each in tensors.values()
    )


def too_many_unread(reader: str) -> str:
    return (
        f"the model's responses come faster than the {reader} reads: at most {MAX_UNREAD} may "
        f"wait, in {MAX_TENSOR_BYTES} bytes"
    )


class Runner(Protocol):
    """One instance of a model."""

    # These three are kept by one that can call other models.
    outgoing: Mapping[Call, Instances] = MappingProxyType({})  # its calls in flight
    holds: Collection[Hold] = ()  # the oldest first
    busy_since: float = math.inf  # when the running batch began

    num_restarts: int = 0  # each loses what the model had kept in memory

    async def run(self, calls: list[Call]) -> None:
        """Runs a batch, and returns when it can take the next. A decoupled model may respond later.

        If it raises StokerError, the calls that have had no response are tried one by one.
        """

    async def close(self) -> None: ...


def stack_inputs(calls: list[Call]) -> Tensors:
    """The batch's inputs, joined by rows, as aligned arrays that the model may write to."""
    if len(calls) == 1:
        return {
            name: np.require(each, None, ("C", "A", "W")) for name, each in calls[0].inputs.items()
        }
    return {name: np.concatenate([call.inputs[name] for call in calls]) for name in calls[0].inputs}


def send_outputs(calls: list[Call], outputs: Tensors, is_batched: bool) -> None:
    """Sends each call its own rows of a batch's outputs, and finishes it."""
    num_rows = sum(call.num_rows for call in calls)
    for name, tensor in outputs.items() if is_batched else ():
        if tensor.shape[:1] != (num_rows,):
            raise StokerError(
                f"the model gave {name!r} the shape {list(tensor.shape)} for a batch of {num_rows}"
            )
    end = 0
    for call in calls:
        start, end = end, end + call.num_rows
        call.send({n: t[start:end] for n, t in outputs.items()} if len(calls) > 1 else outputs)
        call.finish()
