"""One loaded version of a model."""

import asyncio
import time
from collections.abc import AsyncGenerator, Coroutine, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stoker.config.server import DEFAULT_QUEUE_SIZE
from stoker.protocol.errors import StokerError, UnavailableError, UnsupportedError
from stoker.protocol.predictor import InferRequest, InferResponse, Statistics
from stoker.tensor.batcher import Batcher
from stoker.tensor.call import Call, Runner
from stoker.tensor.kserve.protos import ModelConfig, model_info
from stoker.tensor.nesting import Caller, admit_nested, release_nested
from stoker.tensor.sequence_batcher import SequenceBatcher
from stoker.tensor.signature import Signature
from stoker.tensor.statistics import Counters


class TensorModel:
    """Checks requests, queues them for its runners, and counts them. Only for the event loop."""

    def __init__(
        self,
        config: ModelConfig,
        version: str,
        runners: Sequence[Runner],
        labels: Mapping[str, Sequence[str]] | None = None,
        batches_by_parameters: bool = False,
        queue_size: int = DEFAULT_QUEUE_SIZE,
        folder: Path | None = None,
    ) -> None:
        """A runner that is listed n times is given up to n batches at once."""
        self.info = model_info(config, version)
        self._signature = Signature(config, self.info, labels or {})
        self._runners = set(runners)
        self.counters = Counters()
        self._batcher = (
            SequenceBatcher(config, runners, self.counters, queue_size, folder)
            if config.HasField("sequence_batching")
            else Batcher(config, runners, self.counters, self._batch_key, queue_size)
        )
        self._ragged = {entry.name for entry in config.input if entry.allow_ragged_batch}
        self._batches_by_parameters = batches_by_parameters
        self._has_one_layout = not batches_by_parameters and not any(
            entry.optional or -1 in entry.dims for entry in config.input
        )
        self._keeps_order = config.dynamic_batching.preserve_ordering
        self._latest_end: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()  # asking for it costs a system call
        self._calls: set[Call] = set()

    @property
    def num_waiting(self) -> int:
        return sum(call.started_at is None for call in self._calls)

    @property
    def blocked_seconds(self) -> float:
        """As the batcher's, but 0 for a decoupled model, which may rightly stream for any time."""
        return 0 if self.info.is_decoupled else self._batcher.blocked_seconds

    def statistics(self) -> Statistics:
        return self.counters.report(self.info.name, self.info.version)

    def infer(
        self, request: InferRequest, caller: Caller | None = None
    ) -> Coroutine[Any, Any, InferResponse]:
        if self.info.is_decoupled:
            raise UnsupportedError(
                f"the model {self.info.name!r} is decoupled, so it needs gRPC's ModelStreamInfer "
                "or generate_stream"
            )
        # An earlier request may be waiting for a Python model's call.
        if self._keeps_order and (caller is None or caller.outgoing is None):
            return self._infer_in_order(request, caller)
        return self._infer(request, caller)

    async def _infer_in_order(self, request: InferRequest, caller: Caller | None) -> InferResponse:
        earlier, end = self._latest_end, asyncio.get_running_loop().create_future()
        self._latest_end = end
        try:
            response = await self._infer(request, caller)
            if earlier is not None:
                await asyncio.shield(earlier)
            return response
        finally:
            if earlier is None or earlier.done():
                end.set_result(None)
            else:
                earlier.add_done_callback(lambda _: end.set_result(None))

    async def stream(
        self, request: InferRequest, caller: Caller | None = None
    ) -> AsyncGenerator[InferResponse, None]:
        if not self.info.is_decoupled:
            yield await self.infer(request, caller)
            return
        call, succeeded = self._begin(request, caller), False
        try:
            while (response := await call.receive()) is not None:
                yield self._for_client(request, response)
            succeeded = True
        finally:
            self._end(call, succeeded)

    async def close(self, grace_seconds: float) -> None:
        deadline = time.monotonic() + grace_seconds
        while self._calls and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        self.abort()
        await asyncio.gather(*(runner.close() for runner in self._runners))

    def abort(self) -> None:
        """Ends the requests in flight with an error."""
        for call in self._calls:
            self._batcher.withdraw(call)
            call.finish(UnavailableError(f"the model {self.info.name!r} has been stopped"))
        self._batcher.cancel_running()

    async def _infer(self, request: InferRequest, caller: Caller | None) -> InferResponse:
        call, succeeded = self._begin(request, caller), False
        try:
            await call.watch(self._loop)
            if (response := call.take()) is None:
                raise StokerError(f"the model {self.info.name!r} gave no response")
            response, succeeded = self._for_client(request, response), True
            return response
        finally:
            self._end(call, succeeded)

    def _begin(self, request: InferRequest, caller: Caller | None) -> Call:
        call = None
        try:
            call = Call(request, *self._signature.prepare_inputs(request), caller)
            if caller is not None:
                admit_nested(call, caller, self._batcher.instances_for(call))
            self._batcher.submit(call)
        except StokerError:
            if call is not None and caller is not None:
                release_nested(call, caller)
            self.counters.record_failure(0)
            raise
        self._calls.add(call)
        return call

    def _end(self, call: Call, succeeded: bool) -> None:
        self._calls.remove(call)
        if call.caller is not None:
            release_nested(call, call.caller)
        if succeeded and call.started_at is not None:
            self.counters.record_success(call.num_rows, call.arrived_at, call.started_at)
        else:
            self.counters.record_failure(time.monotonic() - call.arrived_at)
            self._batcher.withdraw(call)
            call.abandon()

    def _for_client(self, request: InferRequest, response: InferResponse) -> InferResponse:
        response.version = self.info.version
        response.outputs = self._signature.prepare_outputs(request, response.outputs)
        return response

    def _batch_key(self, call: Call) -> Hashable:
        if self._has_one_layout:
            return None
        shapes = {
            name: None if name in self._ragged else tensor.shape[1:]
            for name, tensor in call.inputs.items()
        }
        parameters = call.request.parameters if self._batches_by_parameters else {}
        return frozenset(shapes.items()), frozenset(parameters.items())
