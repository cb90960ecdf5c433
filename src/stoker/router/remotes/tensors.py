"""The tensor models of a Stoker worker, over the routes of protocol/worker_protocol.py."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from stoker.protocol import worker_protocol as protocol
from stoker.protocol.datatypes import Buffer
from stoker.protocol.errors import error_of_status
from stoker.protocol.packets import PacketReader, encode_packet, in_pieces
from stoker.protocol.predictor import InferRequest, InferResponse, ModelState, Statistics
from stoker.protocol.worker_protocol import TensorOutput, TensorQuery
from stoker.router.remotes.connection import (
    Connection,
    WorkerBusyError,
    WorkerError,
    WorkerFullError,
)
from stoker.tensor import Catalogue

_BUFFER_BYTES = 2**18  # a whole read from the socket, so that large tensors flow without pauses


class TensorRemote:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._digest = ""
        self.catalogue = Catalogue()

    async def refresh(self, digest: str) -> None:
        if digest != self._digest:
            path = protocol.TENSOR_MODELS_PATH
            states = await self._connection.fetch_json(path, list[ModelState]) if digest else []
            self.catalogue, self._digest = Catalogue(states), digest

    async def statistics(self, name: str, version: str) -> list[Statistics]:
        query = {"name": name, "version": version}
        return await self._connection.fetch_json(
            protocol.STATISTICS_PATH, list[dict[str, Any]], query
        )

    async def responses(
        self, request: InferRequest, is_stream: bool
    ) -> AsyncGenerator[InferResponse, None]:
        """Raises WorkerError where another worker might do better."""
        parts = encode_packet(TensorQuery(request, is_stream))
        body = bytes(parts[0]) if len(parts) == 1 else _pieces(parts)
        reader, last = PacketReader(TensorOutput), None
        async with self._connection.open(
            protocol.INFER_PATH, body, buffer_bytes=_BUFFER_BYTES
        ) as reply:
            async for chunk in reply.chunks:
                for output in reader.feed(chunk):
                    if output.response is None:
                        last = output
                    else:
                        yield output.response
        if last is None:
            raise WorkerError("its answer ended early")
        if last.status == 429:
            raise WorkerFullError(last.error)
        if last.status in (404, 503):  # it has unloaded the model, or is shutting down
            raise WorkerBusyError(last.error)
        if last.error:
            raise error_of_status(last.status, last.error)


async def _pieces(parts: list[Buffer]) -> AsyncIterator[bytes]:
    for piece in in_pieces(parts):
        yield piece
