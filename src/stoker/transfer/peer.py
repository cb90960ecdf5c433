"""The client for another worker. One that fails is left alone for a while."""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

import msgspec

from stoker.engine.kv_cache.changes import BlockKey
from stoker.engine.kv_cache.exchange import Prefix
from stoker.protocol import kv_transfer, worker_protocol
from stoker.protocol.arrays import Bytes
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.request import GenerationRequest
from stoker.router.remotes.auth import WorkerKeys
from stoker.router.remotes.connection import (
    NO_LIMIT,
    Connection,
    WorkerError,
    WorkerFullError,
    WorkerTimeoutError,
)
from stoker.router.remotes.stoker import read_deltas
from stoker.runtime.generation.shared_cache import SharedCache
from stoker.transfer import wire

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REST_SECONDS = 10  # for which a silent peer is not asked, so that few requests wait for it
# For which routers are told not to count on one that has failed. It doubles until blocks come.
_FIRST_AVOID_SECONDS, _MAX_AVOID_SECONDS = 5, 300
_LOG_SECONDS = 60
_BUFFER_BYTES = 2**21


class LateError(WorkerError):
    """The peer is alive, but its work took longer than the router expected."""


class Peer:
    """Belongs to one event loop. Every call raises StokerError if it fails."""

    def __init__(
        self, url: str, fleet_key: str, timeout: float, tls: ssl.SSLContext | None
    ) -> None:
        """`timeout` is the longest that it may stay silent, in seconds."""
        self.url = url
        self.used_at = time.monotonic()
        self._timeout = timeout
        self._connection = Connection(url, timeout, tls)
        self._keys = WorkerKeys(None, fleet_key, may_be_keyless=False)
        self._rests_until = self._avoided_until = self._avoid_seconds = self._next_log_at = 0.0

    @property
    def is_resting(self) -> bool:
        """On any thread."""
        return time.monotonic() < self._rests_until

    @property
    def is_avoided(self) -> bool:
        return self.is_resting or time.monotonic() < self._avoided_until

    @property
    def is_in_use(self) -> bool:
        return self._connection.num_open > 0

    def end_rest(self) -> None:
        self._rests_until = 0.0

    async def close(self) -> None:
        await self._connection.close()

    async def lookup(
        self, cache: SharedCache, hashes: list[bytes], is_for_prefill: bool = False
    ) -> list[BlockKey]:
        """The blocks of those hashes that it holds."""
        query = wire.LookupQuery(
            hashes, is_for_prefill, identity=cache.identity, version=wire.FORMAT_VERSION
        )
        async with self._call(cache):
            masks = await self._connection.fetch_json(kv_transfer.LOOKUP_PATH, list[int], query)
        held = zip(hashes, masks, strict=False)
        return [(group, each) for each, mask in held for group in cache.groups if mask >> group & 1]

    async def blocks(
        self, cache: SharedCache, keys: Sequence[BlockKey], deadline: float
    ) -> AsyncGenerator[Bytes, None]:
        """Yields them in order, up to the first that it has lost. `deadline` is the loop's time."""
        query = wire.BlocksQuery([*keys], identity=cache.identity, version=wire.FORMAT_VERSION)
        body = msgspec.json.encode(query)

        async def each_in_time(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            while chunk := await self._in_time(anext(chunks, b""), deadline):
                yield chunk

        async with self._call(cache), AsyncExitStack() as stack:
            opening = self._connection.open(
                kv_transfer.BLOCKS_PATH, body, seconds=NO_LIMIT, buffer_bytes=_BUFFER_BYTES
            )
            reply = await self._in_time(stack.enter_async_context(opening), deadline)
            chunks = each_in_time(reply.chunks)
            async for data in wire.read_records(chunks, cache.identity, keys, cache.block_bytes):
                cache.received_bytes.inc(len(data))
                yield data
        self._avoided_until = self._avoid_seconds = 0

    async def prefill(
        self,
        cache: SharedCache,
        request: GenerationRequest,
        headers: Mapping[str, str],
        seconds: float | None,
    ) -> dict[int, int]:
        """Has it compute the prompts. Returns how many tokens of each it had cached, by index."""

        async def run() -> dict[int, int]:
            path, body = worker_protocol.GENERATE_PATH, worker_protocol.encode_request(request)
            async with self._connection.open(path, body, headers, NO_LIMIT) as reply:
                deltas = read_deltas(worker_protocol.read_frames(reply.chunks), 1)
                return {d.index: d.prompt.num_cached_tokens async for d in deltas if d.prompt}

        async with self._call(cache):
            try:
                async with asyncio.timeout(seconds):
                    return await self._while_alive(run())
            except TimeoutError:
                raise LateError(f"it did not compute a prompt within {seconds:.0f} s") from None

    async def hand_over(
        self, cache: SharedCache, own_url: str, prefixes: Sequence[Prefix], is_last: bool
    ) -> int:
        """Returns, once it has pulled them, for how many of the first it had room."""
        now = time.monotonic()
        handed = [wire.HandedPrefix(each.contents, max(now - each.used_at, 0)) for each in prefixes]
        query = wire.HandoverQuery(
            own_url, handed, is_last, identity=cache.identity, version=wire.FORMAT_VERSION
        )
        async with self._call(cache):
            path = kv_transfer.HANDOVER_PATH
            return await self._while_alive(self._connection.fetch_json(path, int, query, NO_LIMIT))

    @asynccontextmanager
    async def _call(self, cache: SharedCache) -> AsyncIterator[None]:
        self.used_at = time.monotonic()
        if self.is_resting:
            raise WorkerError("it has just failed")
        try:
            await self._keys.authenticate(self._connection)  # another may have taken its port
            yield
        except StokerError as error:
            cache.failures.inc()
            self._note_failure(error)
            raise

    def _note_failure(self, error: StokerError) -> None:
        now = time.monotonic()
        if isinstance(error, WorkerTimeoutError | wire.DamagedBlockError):
            self._rests_until = now + _REST_SECONDS
        is_reachable = isinstance(error, WorkerFullError | RequestError | LateError)
        if not is_reachable and now >= self._avoided_until:  # a burst's failures count as one
            seconds = max(2 * self._avoid_seconds, _FIRST_AVOID_SECONDS)
            self._avoid_seconds = min(seconds, _MAX_AVOID_SECONDS)
            self._avoided_until = now + self._avoid_seconds
        if now >= self._next_log_at:
            self._next_log_at = now + _LOG_SECONDS
            logger.warning("No KV blocks move between this worker and %s: %s", self.url, error)

    async def _in_time(self, step: Awaitable[T], deadline: float) -> T:
        try:
            limit = min(asyncio.get_running_loop().time() + self._timeout, deadline)
            async with asyncio.timeout_at(limit):
                return await step
        except TimeoutError:
            raise WorkerTimeoutError("its blocks did not come in time") from None

    async def _while_alive(self, work: Awaitable[T]) -> T:
        """For a call that may rightly take long. A peer that is frozen or cut off fails it."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=self._timeout))[0]:
                await self._connection.fetch(worker_protocol.LIVE_PATH)
            return task.result()
        finally:
            task.cancel()
