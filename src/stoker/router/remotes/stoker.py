"""A Stoker worker, over the routes of protocol/worker_protocol.py."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from urllib.parse import urlencode

import msgspec

from stoker.protocol import worker_protocol as protocol
from stoker.protocol.block_hash import HASH_SCHEME
from stoker.protocol.client_json import MAX_BODY_BYTES
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import Generation
from stoker.protocol.kv_events.wire import decode_batch
from stoker.protocol.outputs import Delta, PromptReport
from stoker.protocol.request import Encoded, GenerationRequest, TokenPrompt
from stoker.protocol.worker_protocol import Output, WorkerStatus, read_frames
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.remotes.base import FIRST_RELEASE, EventSubscriber, too_new
from stoker.router.remotes.connection import Connection, WorkerError
from stoker.router.tokenization import (
    LocalTokenizer,
    PromptTokenizer,
    RendererCache,
    TokenizedPrompts,
)
from stoker.utils.lanes import off_loop_if_large, prompt_size
from stoker.version import VERSION

_TOKENIZER_SECONDS = 60
_RECONNECT_SECONDS = 1

_decode_output = msgspec.msgpack.Decoder(Output).decode


class StokerRemote:
    kind = "stoker"

    def __init__(
        self,
        connection: Connection,
        on_disconnect: Callable[[], None],
        status_headers: Callable[[], Mapping[str, str]],
    ) -> None:
        self._status_headers = status_headers
        self._connection = connection
        self._on_disconnect = on_disconnect
        self._version = ""
        self._loads_on_demand = False

    async def status(self) -> WorkerStatus:
        status = await self._connection.fetch_json(
            protocol.STATUS_PATH, WorkerStatus, headers=self._status_headers()
        )
        self._version, self._loads_on_demand = status.version, status.on_demand is not None
        return status

    async def event_subscribers(self, status: WorkerStatus) -> Sequence[EventSubscriber]:
        if not (status.has_events or status.hash_scheme == HASH_SCHEME):
            return []
        return [partial(self._subscribe, _path_for_model(protocol.EVENTS_PATH, status))]

    async def tokenizer(self, status: WorkerStatus, renderers: RendererCache) -> PromptTokenizer:
        async def fetch() -> bytes:
            path = _path_for_model(protocol.TOKENIZER_PATH, status)
            return await self._connection.fetch(path, seconds=_TOKENIZER_SECONDS)

        return LocalTokenizer(await renderers.exported(status.tokenizer, fetch))

    def unsupported_param(self, request: GenerationRequest) -> str | None:
        return next(iter(too_new(request, self._version)), None)

    def can_continue(self, request: GenerationRequest, tokenized: TokenizedPrompts) -> bool:
        return True

    @asynccontextmanager
    async def generate(
        self, request: GenerationRequest, tokenized: TokenizedPrompts, headers: Mapping[str, str]
    ) -> AsyncIterator[Generation]:
        if not self._loads_on_demand:  # its models stay loaded, and release 0.1 lacks the field
            request = msgspec.structs.replace(request, keep_alive=None)
        if self._version == FIRST_RELEASE:  # it lacks the field, and no model has presets there
            request = msgspec.structs.replace(request, presets={})
        # Another release may turn messages into text differently, and tokens do not carry images.
        encoded, tokens = None, None if request.has_images else tokenized.tokens
        if tokens is not None and tokenized.tokenizer.renderer and self._version == VERSION:
            encoded = Encoded(tokenized.tokenizer.renderer.fingerprint, tokens)
        size = sum(map(len, tokens)) if tokens else prompt_size(*request.prompts)
        body = await off_loop_if_large(size, partial(_body, request, encoded))
        async with self._connection.open(protocol.GENERATE_PATH, body, headers) as reply:
            deltas = read_deltas(read_frames(reply.chunks), request.params.n)
            yield Generation(deltas, load_seconds=reply.load_seconds)

    async def _subscribe(self, path: str, feed: EventFeed) -> None:
        while True:
            with suppress(StokerError):
                async with self._connection.open(path) as reply:
                    async for payload in read_frames(reply.chunks):
                        if payload:
                            feed.apply(decode_batch(payload))
                        else:
                            feed.is_connected = True
            feed.is_connected = False
            feed.restart()
            self._on_disconnect()
            await asyncio.sleep(_RECONNECT_SECONDS)


def _body(request: GenerationRequest, encoded: Encoded | None) -> bytes:
    """The router's tokens only save the worker time, so they are sent only if they help and fit."""
    if encoded and not all(isinstance(prompt, TokenPrompt) for prompt in request.prompts):
        body = protocol.encode_request(msgspec.structs.replace(request, encoded=encoded))
        if len(body) <= MAX_BODY_BYTES:
            return body
    return protocol.encode_request(request)


def _path_for_model(path: str, status: WorkerStatus) -> str:
    return f"{path}?{urlencode({'model': status.models[0].name})}"


async def read_deltas(frames: AsyncIterator[bytes], n: int) -> AsyncIterator[Delta]:
    reports: dict[int, PromptReport] = {}  # by prompt, since its `n` choices each bring a copy
    async for payload in frames:
        try:
            output = _decode_output(payload)
        except msgspec.DecodeError as error:
            raise WorkerError(f"its answer cannot be read: {error}") from None
        if output.delta is None:
            raise (WorkerError if output.may_retry else StokerError)(output.error)
        if report := output.delta.prompt:
            first = reports.setdefault(output.delta.index // n, report)
            output.delta.prompt = replace(report, token_ids=first.token_ids)
        yield output.delta
