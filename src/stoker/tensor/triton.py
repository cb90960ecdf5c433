"""A real Triton server as a Predictor, over its gRPC port."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
import msgspec

from stoker.protocol.errors import StokerError, UnavailableError, error_of_status
from stoker.protocol.predictor import InferRequest, InferResponse, ModelInfo, ModelState, Statistics
from stoker.server.grpc_server import GRPC_CODES, KSERVE_SERVICE
from stoker.tensor.catalogue import Catalogue
from stoker.tensor.kserve import grpc_messages
from stoker.tensor.kserve.protos import (
    FINAL_RESPONSE,
    WANTS_EMPTY_FINAL,
    model_info,
    service_pb,
    to_json,
)

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 1
_TIMEOUT_SECONDS = 4
_QUEUE_FULL = "Exceeds maximum queue size"  # its code is the same as for a server that is down
_STATUSES = {code: status for status, code in reversed(GRPC_CODES.items())}


class TritonWorker:
    """Follows the models that Triton loads and unloads. Only for the event loop."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.problem: str | None = "it has not been asked yet"
        self._catalogue = Catalogue()
        self._channel: Any = None
        self._calls: set[Any] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            *((f"grpc.{end}_reconnect_backoff_ms", 500) for end in ("initial", "max")),
        ]
        async with grpc.aio.insecure_channel(self.address, options) as self._channel:
            watcher = asyncio.create_task(self._watch())
            try:
                yield
            finally:
                watcher.cancel()

    def abort(self) -> None:
        """Ends the requests in flight with an error."""
        for call in list(self._calls):
            call.cancel()

    def check_health(self) -> None:
        if self.problem is not None:
            raise UnavailableError(f"Triton at {self.address} is not ready: {self.problem}")

    def states(self) -> list[ModelState]:
        return self._catalogue.states

    def info(self, name: str, version: str) -> ModelInfo:
        self.check_health()
        return self._catalogue.find(name, version)

    async def statistics(self, name: str, version: str) -> list[Statistics]:
        answer = await self._rpc("ModelStatistics", name=name, version=version)
        return [to_json(report) for report in answer.model_stats]

    async def infer(self, request: InferRequest) -> InferResponse:
        method = self._channel.unary_unary(f"/{KSERVE_SERVICE}/ModelInfer")
        with self._tracked(method(grpc_messages.write_request(request))) as call:
            return grpc_messages.parse_response(await call)

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        """Opens a gRPC stream for each request, so that cancelling one leaves the others."""
        if not self.info(request.model, request.version).is_decoupled:
            yield await self.infer(request)
            return
        request = msgspec.structs.replace(
            request, parameters={**request.parameters, WANTS_EMPTY_FINAL: True}
        )
        method = self._channel.stream_stream(f"/{KSERVE_SERVICE}/ModelStreamInfer")
        with self._tracked(method(iter([grpc_messages.write_request(request)]))) as call:
            async for payload in call:
                message = service_pb.ModelStreamInferResponse.FromString(payload)
                if message.error_message:
                    raise StokerError(message.error_message)
                response = grpc_messages.read_response(message.infer_response)
                response.is_final = is_final = bool(response.parameters.pop(FINAL_RESPONSE, False))
                if response.outputs or not is_final:
                    yield response
                if is_final:
                    return

    @contextmanager
    def _tracked(self, call: Any) -> Iterator[Any]:
        self._calls.add(call)
        try:
            yield call
        except grpc.aio.AioRpcError as error:
            status = _STATUSES.get(error.code(), 500)
            if error.code() in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED):
                status = 503
            elif _QUEUE_FULL in (error.details() or ""):
                status = 429
            raise error_of_status(status, error.details() or error.code().name) from None
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            raise UnavailableError("the request to Triton was given up") from None
        finally:
            self._calls.discard(call)
            call.cancel()

    async def _rpc(self, name: str, /, **fields: Any) -> Any:
        payload = getattr(service_pb, f"{name}Request")(**fields).SerializeToString()
        method = self._channel.unary_unary(f"/{KSERVE_SERVICE}/{name}")
        with self._tracked(method(payload, timeout=_TIMEOUT_SECONDS)) as call:
            return getattr(service_pb, f"{name}Response").FromString(await call)

    async def _watch(self) -> None:
        num_failures = 0
        while True:
            try:
                index = await self._rpc("RepositoryIndex")
                self._catalogue = Catalogue([await self._state(entry) for entry in index.models])
                self.problem, num_failures = None, 0
            except StokerError as error:
                if self.problem is None:
                    logger.warning("Triton at %s does not answer: %s", self.address, error)
                self.problem = str(error)
                num_failures += 1
                if num_failures > 1:  # Triton is frozen, or gone
                    self.abort()
            await asyncio.sleep(_CHECK_SECONDS if self.problem is None else _CHECK_SECONDS / 5)

    async def _state(self, entry: Any) -> ModelState:
        """Fetches the config each time, since Triton does not tell when it reloads a model."""
        reason = entry.reason or entry.state.lower() or "it has not been loaded"
        if entry.state == "READY":
            try:
                answer = await self._rpc("ModelConfig", name=entry.name, version=entry.version)
                return ModelState(
                    entry.name, entry.version, model_info(answer.config, entry.version)
                )
            except UnavailableError:
                raise
            except StokerError as error:
                reason = str(error)
        return ModelState(entry.name, entry.version, reason=reason)
