"""The routes through which workers use each other's caches, and the router's signed headers."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import nullcontext, suppress
from typing import TypeVar

from fastapi import APIRouter, Request
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.protocol import kv_transfer
from stoker.protocol.errors import ForbiddenError, OverloadedError, RequestError
from stoker.protocol.kv_transfer import Heirs, TransferPlan, read_signed_header
from stoker.protocol.worker_protocol import decode_body
from stoker.runtime.generation.shared_cache import SharedCache
from stoker.server.errors import error_response
from stoker.server.http_responses import CancellableResponse, EventStream, Respond, json_response
from stoker.server.json_routes import JsonRoute, process_body
from stoker.transfer import wire
from stoker.transfer.handover import inherit
from stoker.transfer.peers import FleetPeers, current_plan
from stoker.transfer.pull import FETCH_SECONDS

Query = TypeVar("Query", wire.LookupQuery, wire.BlocksQuery, wire.HandoverQuery)

# Each sender holds one read at a time, and each heir one piece, so these bound the memory.
_MAX_SENDERS, _MAX_INHERITING = 8, 2
_SLOT_SECONDS = 1  # that a peer may wait to be one of them, so as not to take this one for silent
_READ_BYTES = 2**22


class Bandwidth:
    """Paces all that a worker sends to its peers."""

    def __init__(self, bytes_per_second: float) -> None:
        self.bytes_per_second = bytes_per_second
        self._free_at = 0.0

    async def spend(self, num_bytes: int) -> None:
        """Waits until what was sent before has been paid for."""
        now = time.monotonic()
        starts_at = max(self._free_at, now)
        self._free_at = starts_at + num_bytes / self.bytes_per_second
        if starts_at > now:
            await asyncio.sleep(starts_at - now)


def transfer_routes(
    peers: FleetPeers, caches: Callable[[], Iterable[SharedCache]], bandwidth: Bandwidth
) -> APIRouter:
    router = APIRouter(route_class=JsonRoute, include_in_schema=False)
    senders, inheriting = asyncio.Semaphore(_MAX_SENDERS), asyncio.Semaphore(_MAX_INHERITING)

    async def read(request: Request, kind: type[Query]) -> tuple[Query, SharedCache]:
        fields = await request.json()
        query = await process_body(lambda: decode_body(fields, kind))
        if query.version != wire.FORMAT_VERSION:
            raise RequestError(f"this worker's transfer format is {wire.FORMAT_VERSION}", "version")
        if cache := next((each for each in caches() if each.identity == query.identity), None):
            return query, cache
        raise RequestError("no model here has the same weights and cache format", "identity")

    @router.post(kv_transfer.LOOKUP_PATH)
    async def lookup(request: Request) -> Response:
        """Tells another worker which of some KV blocks this one holds."""
        query, cache = await read(request, wire.LookupQuery)

        def mask(block_hash: bytes) -> int:
            return sum(1 << group for group in cache.groups if cache.holds((group, block_hash)))

        def masks() -> list[int]:
            # A prefill worker keeps its prefixes, to compute the next turn from them.
            cache.note_lookup(query.hashes, not (query.is_for_prefill or peers.role == "prefill"))
            return list(map(mask, query.hashes))

        return json_response(await process_body(masks))

    @router.post(kv_transfer.BLOCKS_PATH)
    async def blocks(request: Request) -> Response:
        """Streams KV blocks to another worker, from memory or the disk."""
        query, cache = await read(request, wire.BlocksQuery)

        async def records() -> AsyncIterator[bytes]:
            for keys in wire.in_pieces(query.keys, cache.block_bytes, _READ_BYTES):
                found = await cache.read(keys)
                cache.note_sent(keys[: len(found)])
                for key, data in zip(keys, found, strict=False):
                    await bandwidth.spend(len(data))
                    yield wire.record_header(cache.identity, key, data) + data.data
                    cache.sent_bytes.inc(len(data))
                if len(found) < len(keys):
                    return

        async def run(respond: Respond) -> None:
            try:
                await asyncio.wait_for(senders.acquire(), _SLOT_SECONDS)
            except TimeoutError:
                raise OverloadedError(f"it is sending to {_MAX_SENDERS} others") from None
            try:
                with suppress(TimeoutError):  # the other has given up by then, or is frozen
                    async with asyncio.timeout(2 * FETCH_SECONDS):
                        await respond(EventStream(records(), "application/octet-stream"))
            finally:
                senders.release()

        return CancellableResponse(run)

    @router.post(kv_transfer.HANDOVER_PATH)
    async def handover(request: Request) -> Response:
        """Pulls a cached prefix from a worker that is shutting down."""
        query, cache = await read(request, wire.HandoverQuery)

        async def run(respond: Respond) -> None:
            async with inheriting if query.prefixes else nullcontext():
                await respond(json_response(await inherit(peers, cache, query)))

        return CancellableResponse(run)

    return router


class SignedHeaders:
    """Middleware. It precedes the health checks, so a draining worker still learns of heirs."""

    def __init__(self, app: ASGIApp, peers: FleetPeers) -> None:
        self._app = app
        self._peers = peers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, key, plan = Headers(scope=scope), self._peers.fleet_key, TransferPlan()
        try:
            if (header := headers.get(kv_transfer.HEIRS_HEADER)) is not None:
                self._peers.heirs = read_signed_header(key, header, Heirs)
            if (header := headers.get(kv_transfer.PLAN_HEADER)) is not None:
                plan = read_signed_header(key, header, TransferPlan)
        except ForbiddenError as error:
            return await error_response(error, scope["path"])(scope, receive, send)
        current_plan.set(plan)  # always: a task may inherit that of its connection's last request
        return await self._app(scope, receive, send)
