"""A foreign worker: vLLM, SGLang, or any other server of OpenAI's API."""

import logging
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import msgspec

from stoker.protocol.errors import RequestError
from stoker.protocol.generator import Generation, ModelCard
from stoker.protocol.kv_events.events import MAX_RANKS
from stoker.protocol.request import GenerationRequest
from stoker.protocol.worker_protocol import WorkerStatus
from stoker.router.fleet.address import Address
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_events.subscriber import EventSource, Subscription
from stoker.router.remotes import foreign_request
from stoker.router.remotes.base import EventSubscriber
from stoker.router.remotes.connection import Connection, MissingRouteError, WorkerError
from stoker.router.remotes.foreign_response import ResponseParser
from stoker.router.remotes.foreign_tokenizer import choose_tokenizer
from stoker.router.tokenization import PromptTokenizer, RendererCache, TokenizedPrompts

# SGLang's health check waits up to 20 seconds for its engine's next output.
_SGLANG_HEALTH_SECONDS = 25
logger = logging.getLogger(__name__)

# The whole page is large, and a parser would take milliseconds of the event loop for each worker.
_SAMPLE = re.compile(
    r"^(?:vllm:(?P<vllm>num_requests_(?:running|waiting)|kv_cache_usage_perc|cache_config_info)"
    r"|sglang:(?P<sglang>num_(?:running|queue)_reqs|token_usage|page_size|max_total_num_tokens))"
    r"(?P<labels>\{.*\}|) (?P<value>\d{1,12}(?:\.\d+)?(?:e[+-]?\d\d?)?)",
    re.MULTILINE,
)
_LABEL = re.compile(r'(\w+)="(\d{1,12})"')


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
        self._parents: dict[str, str] = {}  # by an adapter's name
        self.kind = "openai"

    async def status(self) -> WorkerStatus:
        models = (await self._connection.fetch_json("/v1/models", _Models)).data
        if not models:
            raise WorkerError("it lists no model")
        self.kind = models[0].owned_by if models[0].owned_by in ("vllm", "sglang") else "openai"
        self._parents = {model.id: model.parent for model in models if model.parent}
        await self._optional("/health", _SGLANG_HEALTH_SECONDS if self.kind == "sglang" else None)
        metrics = b""
        with suppress(WorkerError):  # it can serve without them
            metrics = await self._optional("/metrics")
        cards = [
            ModelCard(m.id, m.root or m.id, m.max_model_len, int(m.created or 0), m.parent, None)
            for m in sorted(models, key=lambda model: model.parent is not None)
        ]
        return _status(cards, metrics.decode(errors="replace"))

    async def event_subscribers(self, status: WorkerStatus) -> Sequence[EventSubscriber]:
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
            sources = _advertised_sources(await self._optional_json(path), address)
        return [partial(_subscribe, source) for source in sources]

    async def tokenizer(self, status: WorkerStatus, renderers: RendererCache) -> PromptTokenizer:
        source = status.models[0].source
        if self.kind == "sglang":  # its list of models has only the served name
            info = await self._optional_json("/model_info")
            source = str(info.get("tokenizer_path") or info.get("model_path") or source)
        return await choose_tokenizer(self._connection, status.models, source, renderers)

    def unsupported_param(self, request: GenerationRequest) -> str | None:
        return foreign_request.unsupported_param(request, self.kind)

    def can_continue(self, request: GenerationRequest, tokenized: TokenizedPrompts) -> bool:
        return self.kind != "openai" and foreign_request.can_continue(request, tokenized)

    @asynccontextmanager
    async def generate(
        self, request: GenerationRequest, tokenized: TokenizedPrompts, headers: Mapping[str, str]
    ) -> AsyncIterator[Generation]:
        path, body = foreign_request.translate(request, tokenized, self.kind)
        # SGLang lists an adapter by its name, but would answer to that with the base model.
        if self.kind == "sglang" and (parent := self._parents.get(body["model"])):
            body["model"] = f"{parent}:{body['model']}"
        async with self._connection.open(path, msgspec.json.encode(body), headers) as reply:
            is_stream = reply.content_type == "text/event-stream"
            yield Generation(ResponseParser(request, tokenized).deltas(reply.chunks, is_stream))

    async def _optional(self, path: str, seconds: float | None = None) -> bytes:
        """Fetches a path; empty if the worker has no such route."""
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


async def _subscribe(source: EventSource, feed: EventFeed) -> None:
    await Subscription(feed, source).run()


def _status(cards: list[ModelCard], metrics_page: str) -> WorkerStatus:
    """Sequences are summed over the ranks. The cache is one rank's, and its usage the highest."""
    num_running, block_size, cache_tokens = 0, None, None
    queues, usages = [], []
    for sample in _SAMPLE.finditer(metrics_page):
        value = float(sample["value"])
        match sample["vllm"] or sample["sglang"]:
            case "cache_config_info":
                labels = {name: int(number) for name, number in _LABEL.findall(sample["labels"])}
                block_size = labels.get("block_size")
                cache_tokens = (block_size or 0) * labels.get("num_gpu_blocks", 0) or None
                if 'enable_prefix_caching="False"' in sample["labels"]:
                    cache_tokens = 0
            case "page_size":
                block_size = int(value)
            case "max_total_num_tokens":
                cache_tokens = int(value)
            case "kv_cache_usage_perc" | "token_usage":
                usages.append(value)
            case "num_requests_waiting" | "num_queue_reqs":
                queues.append(int(value))
            case _:
                num_running += int(value)
    return WorkerStatus(
        cards,
        num_running + sum(queues),
        block_size,
        cache_tokens,
        num_waiting=sum(queues) if queues else None,
        cache_usage=max(usages, default=None),
    )


def _advertised_sources(answer: dict[str, Any], address: Address) -> list[EventSource]:
    """Each rank's event sockets, from vLLM's /kv_event_sources or SGLang's /server_info."""
    try:
        if "0" in answer:
            return [_vllm_source(answer[str(rank)], address) for rank in range(len(answer))]
        if config := answer.get("kv_events"):
            ranks = range(min(config.get("dp_size") or 1, MAX_RANKS))
            return [_sglang_source(config, address, rank) for rank in ranks]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        logger.warning("%s describes its KV events in an unknown way: %r", address.url, error)
    return []


def _vllm_source(config: dict[str, Any], address: Address) -> EventSource:
    replay = config.get("replay_endpoint")
    return EventSource(address.reach(config["endpoint"]), replay and address.reach(replay))


def _sglang_source(config: dict[str, Any], address: Address, rank: int) -> EventSource:
    def reach(port: int) -> str:
        return address.reach(f"tcp://{config['endpoint_host']}:{port}", rank)

    replay_port = config.get("replay_endpoint_port_base")
    return EventSource(reach(config["endpoint_port_base"]), replay_port and reach(replay_port))
