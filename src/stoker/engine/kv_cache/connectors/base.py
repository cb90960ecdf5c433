"""The interface of a KV connector: a place beyond the back end's memory that holds KV blocks."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from stoker.engine.kv_cache.changes import BlockChange, BlockContent, BlockKey, ChangeLog
from stoker.protocol.arrays import Bytes
from stoker.protocol.kv_events.events import CacheGroup


class ConnectorStats(NamedTuple):
    num_bytes: int  # held now
    num_failed_loads: int  # blocks, since start


class KVSource(Protocol):
    """The half of a connector that loads, which is all that other workers' caches offer.

    It deals in the bytes of blocks, named by their hashes, and never sees a block id. It is called
    on the model thread, between steps, and must neither raise nor wait: a block that cannot be had
    is a miss.
    """

    def has(self, group: CacheGroup, block_hash: bytes) -> bool: ...

    def load(self, content: BlockContent) -> Future[Bytes | None]:
        """Starts to fetch a block. Once that has given None, `has` must deny the block.

        The future may be cancelled. If it raises or is late, nothing is loaded for a while.
        """


class KVConnector(KVSource, Protocol):
    """It also stores blocks. Any thread may call `stats` and `close`, and for another worker's
    sake `peek` and `load`.
    """

    changes: ChangeLog  # what it stores and evicts, for KV events

    def peek(self, key: BlockKey) -> BlockContent | None:
        """What `load` takes to fetch that block, if it is held."""

    def save(self, run: Sequence[BlockContent], read: Callable[[BlockContent], Bytes]) -> None:
        """Is offered blocks that it lacks, each continuing the one before, and keeps as many of
        the first as it likes. `read` copies one out of memory, and works only during the call.
        """

    def touch(self, group: CacheGroup, block_hash: bytes) -> None:
        """A sequence is using that block and all before it."""

    def snapshot(self) -> list[BlockChange]:
        """All that it holds, each block after the one that it continues."""

    def stats(self) -> ConnectorStats: ...

    def close(self) -> None:
        """When its model is unloaded, on any thread. Ends its writes, and frees what it holds."""
