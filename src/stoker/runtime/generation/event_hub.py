"""Hands the engine's KV events to the routers that follow this worker."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial

from stoker.engine.engine import Engine
from stoker.engine.kv_cache.changes import BlockChange, as_events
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
    """`flush` belongs to the model thread; `follow` and `close` to the event loop."""

    def __init__(
        self,
        engine: Engine,
        publisher: Publisher | None,
        between_steps: Callable[[Callback], None],
        call_on_loop: Callable[[Callback], None],
    ) -> None:
        self._engine = engine
        limits = engine.limits
        self._as_events = partial(
            as_events, block_size=limits.block_size, window_span=limits.window_span
        )
        self._publisher = publisher
        self._between_steps = between_steps
        self._call_on_loop = call_on_loop
        self._followers: dict[_Backlog, bool] = {}  # whether each has had its snapshot
        self._is_closed = False
        self._engine.take_cache_changes()

    def flush(self) -> None:
        """To be called after each step, before its outputs go out, so that a router knows first."""
        changes = self._engine.take_cache_changes()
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
        """Yields a snapshot of the cache, an empty batch, and then each step's events."""
        backlog: _Backlog = asyncio.Queue()
        snapshot: list[BlockChange] = []

        def begin() -> None:
            if backlog in self._followers:
                self._followers[backlog] = True
                backlog.put_nowait(b"")

        # Between steps, and queued on the loop like the batches, so none is missed or doubled.
        def take_snapshot() -> None:
            snapshot.extend(self._engine.cache_snapshot())
            self._call_on_loop(begin)

        self._followers[backlog] = False
        try:
            self._between_steps(take_snapshot)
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
