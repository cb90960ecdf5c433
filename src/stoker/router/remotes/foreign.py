"""A vLLM or SGLang worker, or any other server of OpenAI's API."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import msgspec

from stoker.protocol.errors import RequestError
from stoker.protocol.generator import ModelCard
from stoker.protocol.outputs import Delta
from stoker.protocol.request import GenerationRequest
from stoker.protocol.worker_protocol import WorkerStatus
from stoker.router.fleet.address import Address
from stoker.router.placement.kv_events.feed import Feed
from stoker.router.placement.kv_events.subscriber import EventSource, Subscription
from stoker.router.readers import PromptReader, Reading, Renderers
from stoker.router.remotes import foreign_request
from stoker.router.remotes.connection import Connection, MissingRouteError, WorkerError
from stoker.router.remotes.foreign_answer import AnswerReader
from stoker.router.remotes.foreign_state import advertised_sources, read_metrics, read_pressure
from stoker.router.remotes.foreign_tokens import choose_reader
from stoker.router.remotes.remote import Follower

# SGLang's health check waits up to 20 seconds for its engine's next output.
_SGLANG_HEALTH_SECONDS = 25


class _Model(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    created: float | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class ForeignRemote:
    def __init__(self, connection: Connection, address: Address) -> None:
        self._connection = connection
        self._address = address
        self._missing_paths: set[str] = set()
        self.kind = "openai"

    async def status(self) -> WorkerStatus:
        models = (await self._connection.fetch_json("/v1/models", _Models)).data
        if not models:
            raise WorkerError("it lists no model")
        self.kind = models[0].owned_by if models[0].owned_by in ("vllm", "sglang") else "openai"
        await self._optional("/health", _SGLANG_HEALTH_SECONDS if self.kind == "sglang" else None)
        metrics = b""
        with suppress(WorkerError):  # it can serve without them
            metrics = await self._optional("/metrics")
        cards = [
            ModelCard(m.id, m.root or m.id, m.max_model_len, int(m.created or 0), m.parent, None)
            for m in sorted(models, key=lambda model: model.parent is not None)
        ]
        page = metrics.decode(errors="replace")
        num_waiting, usage = read_pressure(page)
        return WorkerStatus(cards, *read_metrics(page), num_waiting=num_waiting, cache_usage=usage)

    async def followers(self, status: WorkerStatus) -> Sequence[Follower]:
        address = self._address
        if address.events is not None:
            sources = [
                EventSource(
                    address.reach(address.events, rank, is_given=True),
                    address.replay and address.reach(address.replay, rank, is_given=True),
                )
                for rank in range(address.ranks)
            ]
        else:
            path = "/server_info" if self.kind == "sglang" else "/kv_event_sources"
            sources = advertised_sources(await self._optional_json(path), address)
        return [partial(_follow, source) for source in sources]

    async def reader(self, status: WorkerStatus, renderers: Renderers) -> PromptReader:
        source = status.models[0].source
        if self.kind == "sglang":  # its list of models has only the served name
            info = await self._optional_json("/model_info")
            source = str(info.get("tokenizer_path") or info.get("model_path") or source)
        return await choose_reader(self._connection, status.models, source, renderers)

    def refusal(self, request: GenerationRequest) -> str | None:
        return foreign_request.unsupported(request, self.kind)

    def can_continue(self, request: GenerationRequest, reading: Reading) -> bool:
        return self.kind != "openai" and foreign_request.can_continue(request, reading)

    @asynccontextmanager
    async def generate(
        self, request: GenerationRequest, reading: Reading, rank: int | None
    ) -> AsyncIterator[AsyncIterator[Delta]]:
        path, body = foreign_request.translate(request, reading, self.kind)
        headers = None if rank is None else {"X-Data-Parallel-Rank": str(rank)}
        async with self._connection.open(path, msgspec.json.encode(body), headers) as reply:
            is_stream = reply.content_type == "text/event-stream"
            yield AnswerReader(request, reading).deltas(reply.chunks, is_stream)

    async def _optional(self, path: str, seconds: float | None = None) -> bytes:
        """Empty if it has no such route."""
        if path not in self._missing_paths:
            try:
                return await self._connection.fetch(path, seconds=seconds)
            except (MissingRouteError, RequestError):
                self._missing_paths.add(path)
        return b""

    async def _optional_json(self, path: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode(await self._optional(path), type=dict[str, Any])
        except msgspec.DecodeError:
            return {}


async def _follow(source: EventSource, feed: Feed) -> None:
    await Subscription(feed, source).run()
