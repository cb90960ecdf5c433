"""Hands the engine's KV events to the routers that follow this worker."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial

from stoker.engine.kv_cache.changes import Change, as_events
from stoker.engine.scheduler import Scheduler
from stoker.protocol.errors import UnavailableError
from stoker.protocol.kv_events.events import CacheCleared
from stoker.protocol.kv_events.publisher import Publisher
from stoker.protocol.kv_events.wire import encode_batch

MAX_FOLLOWERS = 256
_MAX_BACKLOG = 10_000  # batches; a follower that falls further behind starts over
_SNAPSHOT_BLOCKS_PER_BATCH = 1024
_KEEP_ALIVE_SECONDS = 20

Callback = Callable[[], None]
_Backlog = asyncio.Queue[bytes | None]  # None ends the stream


class EventHub:
    """`flush` belongs to the engine's thread; `follow` and `close` to the event loop."""

    def __init__(
        self,
        scheduler: Scheduler,
        publisher: Publisher | None,
        call_on_engine: Callable[[Callback], None],
        call_on_loop: Callable[[Callback], None],
    ) -> None:
        self._cache = scheduler.cache
        limits = scheduler.limits
        self._as_events = partial(
            as_events, block_size=limits.block_size, window_span=limits.window_span
        )
        self._publisher = publisher
        self._call_on_engine = call_on_engine
        self._call_on_loop = call_on_loop
        self._followers: dict[_Backlog, bool] = {}  # whether each has had its snapshot
        self._is_closed = False
        self._cache.take_changes()

    def flush(self) -> None:
        """After each step, and before its outputs, so that a router knows first."""
        changes = self._cache.take_changes()
        if not changes or not (self._followers or self._publisher):
            return
        events = self._as_events(changes)
        if self._publisher is not None:
            self._publisher.publish(encode_batch(events, reveals_prompts=True))
        if self._followers:
            self._call_on_loop(partial(self._fan_out, encode_batch(events)))

    def check_room(self) -> None:
        if len(self._followers) >= MAX_FOLLOWERS:
            raise UnavailableError(f"{MAX_FOLLOWERS} routers follow this worker already")

    async def follow(self) -> AsyncGenerator[bytes, None]:
        """A snapshot, an empty batch, and then each change."""
        backlog: _Backlog = asyncio.Queue()
        snapshot: list[Change] = []

        def begin() -> None:
            if backlog in self._followers:
                self._followers[backlog] = True
                backlog.put_nowait(b"")

        # Between steps, and queued on the loop like the batches, so none is missed or doubled.
        def take_snapshot() -> None:
            snapshot.extend(self._cache.snapshot())
            self._call_on_loop(begin)

        self._followers[backlog] = False
        try:
            self._call_on_engine(take_snapshot)
            if self._is_closed or await backlog.get() is None:
                return
            yield encode_batch([CacheCleared()])
            for start in range(0, len(snapshot), _SNAPSHOT_BLOCKS_PER_BATCH):
                part = snapshot[start : start + _SNAPSHOT_BLOCKS_PER_BATCH]
                yield encode_batch(self._as_events(part))
                await asyncio.sleep(0)
            snapshot.clear()
            payload: bytes | None = b""
            while payload is not None:
                yield payload
                try:
                    async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                        payload = await backlog.get()
                except TimeoutError:
                    payload = b""
        finally:
            self._followers.pop(backlog, None)

    def close(self) -> None:
        """Ends the streams, which would otherwise hold up a shutdown."""
        self._is_closed = True
        for backlog in self._followers:
            backlog.put_nowait(None)

    def _fan_out(self, payload: bytes) -> None:
        for backlog, has_snapshot in list(self._followers.items()):
            if backlog.qsize() >= _MAX_BACKLOG:
                del self._followers[backlog]
                backlog.put_nowait(None)
            elif has_snapshot:
                backlog.put_nowait(payload)
