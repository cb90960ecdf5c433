"""Fills one sequence's blocks from KV connectors, while other sequences run."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from stoker.backends.base import BlockStorage
from stoker.engine.kv_cache.changes import BlockContent
from stoker.engine.kv_cache.connectors.base import KVSource
from stoker.protocol.arrays import Bytes
from stoker.protocol.errors import first_line

# Written into the cache between two steps, so that running sequences hardly notice. As much again
# is being fetched meanwhile.
STEP_BYTES = 2**25
PIECE_SECONDS = 10  # the longest wait for those bytes
_STALL_SECONDS = 2  # of that wait, after which other sequences do not queue behind it
# Writing mostly waits for pages of the cache that have never been touched. Each thread takes a run
# of neighbours, so that they seldom wait for the same huge page.
_NUM_WRITERS = 4
_WRITERS = ThreadPoolExecutor(_NUM_WRITERS, "stoker-kv-write")


class EmptyBlock(NamedTuple):
    """The block at `table[at]`, and what it is to hold."""

    table: list[int]
    at: int
    content: BlockContent


class BlockLoad:
    """Only `advance` writes to the cache, so a load may be dropped between any two steps."""

    def __init__(
        self, sources: Sequence[KVSource], storage: BlockStorage, blocks: list[EmptyBlock]
    ) -> None:
        """Each block comes from the first of `sources` that has it."""
        self.has_failed = False
        self.fault: str | None = None  # why the connector itself failed, unless it was only a miss
        self.is_stalled = False
        self.hashes = {block.content.block_hash for block in blocks}
        self._sources = sources
        self._storage = storage
        self._unasked = deque(blocks)
        self._pieces = deque([self._fetch_piece(), self._fetch_piece()])
        self._waiting_since = time.monotonic()

    @property
    def is_complete(self) -> bool:
        return not self.has_failed and not self._pieces[0]

    def advance(self) -> list[EmptyBlock]:
        """Writes the next piece if it has come, up to a lost block. Returns the blocks filled."""
        if not all(future.done() for _, future in self._pieces[0]):
            waited = time.monotonic() - self._waiting_since
            self.is_stalled = waited > _STALL_SECONDS
            if waited > PIECE_SECONDS:
                self.has_failed, self.fault = True, f"no answer in {PIECE_SECONDS} s"
            return []
        self._waiting_since, self.is_stalled = time.monotonic(), False
        fetched = []
        for block, future in self._pieces.popleft():
            try:
                data = future.result()
            except Exception as error:
                data, self.fault = None, first_line(error)
            if data is None:
                self.has_failed = True
                break
            fetched.append((block, data))
        if not self.has_failed:
            self._pieces.append(self._fetch_piece())
        length = max(-(-len(fetched) // _NUM_WRITERS), 1)
        runs = (fetched[at : at + length] for at in range(0, len(fetched), length))
        list(_WRITERS.map(self._write, runs))
        return [block for block, _ in fetched]

    def cancel(self) -> None:
        """So that the next load does not queue behind fetches that no one needs."""
        for piece in self._pieces:
            for _, future in piece:
                future.cancel()

    def _fetch_piece(self) -> list[tuple[EmptyBlock, Future[Bytes | None]]]:
        piece, num_bytes = [], 0
        while self._unasked and num_bytes < STEP_BYTES:
            block = self._unasked.popleft()
            holders = (each for each in self._sources if each.has(*block.content.key))
            piece.append((block, next(holders, self._sources[-1]).load(block.content)))
            num_bytes += self._storage.block_bytes[block.content.group]
        return piece

    def _write(self, run: list[tuple[EmptyBlock, Bytes]]) -> None:
        for (table, at, content), data in run:
            if len(data):
                self._storage.write_block(content.group, table[at], data)
