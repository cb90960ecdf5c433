"""Fetches the blocks that the model thread asks for, from one peer, on the event loop."""

import asyncio
from collections import deque
from concurrent.futures import Future
from contextlib import aclosing, suppress
from typing import NamedTuple

from stoker.engine.kv_cache.changes import BlockKey
from stoker.engine.kv_cache.connectors.block_load import PIECE_SECONDS
from stoker.protocol.arrays import Bytes
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import CacheGroup
from stoker.runtime.generation.shared_cache import SharedCache
from stoker.transfer.peer import Peer
from stoker.transfer.wire import MAX_BLOCKS

# A slow peer must be a miss before the engine takes it for a fault of all its connectors.
FETCH_SECONDS = 0.8 * PIECE_SECONDS


class _Wanted(NamedTuple):
    key: BlockKey
    result: Future[Bytes | None]
    deadline: float  # by the loop's clock


class PeerPull:
    """A `Pull`. The engine asks for only a few pieces ahead, which bounds its memory."""

    def __init__(self, peer: Peer, cache: SharedCache) -> None:
        self._peer = peer
        self._cache = cache
        self._loop = asyncio.get_running_loop()
        self._wanted: deque[_Wanted] = deque()
        self._task: asyncio.Task[None] | None = None
        self._has_missed = False

    @property
    def has_failed(self) -> bool:
        return self._has_missed or self._peer.is_resting

    def fetch(self, key: BlockKey) -> Future[Bytes | None]:
        wanted = _Wanted(key, Future(), self._loop.time() + FETCH_SECONDS)
        self._wanted.append(wanted)
        with suppress(RuntimeError):  # at shutdown, the loop closes first
            self._loop.call_soon_threadsafe(self._start)
        return wanted.result

    def _start(self) -> None:
        if self._wanted and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._wanted:
            taken = (self._wanted.popleft() for _ in range(min(len(self._wanted), MAX_BLOCKS)))
            batch = deque(each for each in taken if not each.result.cancelled())
            try:
                if batch and not self._has_missed:
                    with suppress(StokerError):
                        await self._fetch(batch)
            finally:
                for each in batch:
                    if each.result.set_running_or_notify_cancel():
                        self._has_missed = True
                        each.result.set_result(None)

    async def _fetch(self, batch: deque[_Wanted]) -> None:
        """Takes each block off the batch as it comes."""
        began_at = came_at = self._loop.time()
        num_blocks = 0
        blocks = self._peer.blocks(self._cache, [each.key for each in batch], batch[0].deadline)
        try:
            async with aclosing(blocks):
                async for data in blocks:
                    key, result, _ = batch.popleft()
                    came_at = self._loop.time()
                    num_blocks += key[0] is CacheGroup.FULL
                    if result.set_running_or_notify_cancel():
                        result.set_result(data)
                    elif all(each.result.cancelled() for each in batch):
                        return
        finally:
            # A silence after the last block is this peer's failure, and not the speed of pulls.
            self._cache.record_pull(num_blocks * self._cache.block_size, came_at - began_at)
