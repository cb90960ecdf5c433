"""A Stoker worker's ModelHost, and what other workers' cards can say in its place."""

from collections.abc import AsyncGenerator
from urllib.parse import urlencode

import msgspec

from stoker.protocol import worker_protocol as protocol
from stoker.protocol.errors import error_of_status
from stoker.protocol.generator import ModelCard
from stoker.protocol.model_host import LoadedModel, ModelDescription
from stoker.protocol.stored import PullProgress, StoredModel
from stoker.protocol.worker_protocol import ModelQuery, PullOutput, read_frames
from stoker.router.remotes.connection import NO_LIMIT, Connection, WorkerError


class HostRemote:
    """A load has no time limit. If the worker stops answering, its health checks end the wait."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def stored(self) -> list[StoredModel]:
        return await self._connection.fetch_json(protocol.STORED_PATH, list[StoredModel])

    async def loaded(self) -> list[LoadedModel]:
        return await self._connection.fetch_json(protocol.LOADED_PATH, list[LoadedModel])

    async def describe(self, name: str) -> ModelDescription:
        path = f"{protocol.DESCRIBE_PATH}?{urlencode({'model': name})}"
        return await self._connection.fetch_json(path, ModelDescription, seconds=NO_LIMIT)

    async def load(self, name: str, keep_alive: float | None) -> float:
        query = ModelQuery(name, keep_alive)
        return await self._connection.fetch_json(protocol.LOAD_PATH, float, query, NO_LIMIT)

    async def pull(self, name: str) -> AsyncGenerator[PullProgress, None]:
        body = msgspec.json.encode(ModelQuery(name))
        async with self._connection.open(protocol.PULL_PATH, body) as reply:
            async for payload in read_frames(reply.chunks):
                try:
                    output = msgspec.msgpack.decode(payload, type=PullOutput)
                except msgspec.DecodeError as error:
                    raise WorkerError(f"its answer cannot be read: {error}") from None
                if output.progress is None:
                    raise error_of_status(output.status, output.error)
                yield output.progress
                if output.progress.status == "success":
                    return
        raise WorkerError("its answer ended early")


def stored_of_card(card: ModelCard) -> StoredModel:
    task = card.task or "generate"
    return StoredModel(
        card.name, modified=card.created, format="", task=task, context_length=card.max_model_len
    )


def loaded_of_card(card: ModelCard) -> LoadedModel:
    return LoadedModel(stored_of_card(card), context_length=card.max_model_len)


def description_of_card(card: ModelCard) -> ModelDescription:
    by_task = {"generate": ("completion",), None: ("completion",), "embed": ("embedding",)}
    return ModelDescription(stored_of_card(card), capabilities=by_task.get(card.task, ()))
