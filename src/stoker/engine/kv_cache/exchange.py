"""The KV cache as other workers see it: they read its blocks, and hand theirs over to it."""

import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from stoker.backends.base import BlockStorage
from stoker.engine.kv_cache.block_pool import BlockPool, CachedBlock
from stoker.engine.kv_cache.changes import BlockContent, BlockKey
from stoker.engine.kv_cache.connectors.base import KVConnector
from stoker.engine.kv_cache.prefix_cache import read_block
from stoker.protocol.arrays import Bytes
from stoker.protocol.kv_events.events import CacheGroup

_MAX_EXPECTED_RUNS = 1024  # beyond which the oldest is forgotten, as one that no peer pulled


class Run(NamedTuple):
    """Full-attention blocks, each continuing the one before."""

    last_hash: bytes
    num_blocks: int


class Prefix(NamedTuple):
    # Its full-attention blocks from the first on, and then any window blocks and states.
    contents: list[BlockContent]
    used_at: float  # of its last block, by time.monotonic


class BlockExchange:
    """Each method says on which threads it may be called."""

    def __init__(
        self,
        pools: Mapping[CacheGroup, BlockPool],
        storage: BlockStorage,
        connector: KVConnector | None,
    ) -> None:
        self.groups = list(pools)
        self.block_bytes = storage.block_bytes
        self.can_read_during_step: bool = getattr(storage, "can_read_during_step", False)
        self._pools = pools
        self._storage = storage
        self._connector = connector
        self._expected: OrderedDict[bytes, int] = OrderedDict()  # runs, the oldest first
        self._lock = threading.Lock()  # over those

    def is_in_memory(self, key: BlockKey) -> bool:
        """On any thread."""
        return key[0] in self._pools and self._pools[key[0]].find(key[1]) is not None

    def holds(self, key: BlockKey) -> bool:
        """On any thread."""
        return self.is_in_memory(key) or bool(self._connector and self._connector.peek(key))

    def read(self, key: BlockKey) -> Bytes | None:
        """From memory. Between steps, or on any thread if `can_read_during_step`.

        A cached block is written to only after its eviction. So if the very same entry is there
        before and after the copy, the copy is whole.
        """
        group, block_hash = key
        if group not in self._pools or not (before := self._pools[group].peek(block_hash)):
            return None
        data = read_block(self._storage, group, before[0])
        after = self._pools[group].peek(block_hash)
        return data if after and after[1] is before[1] else None

    def load(self, key: BlockKey) -> Future[Bytes | None] | None:
        """From the connector, if it has the block. On any thread."""
        if self._connector is None or (content := self._connector.peek(key)) is None:
            return None
        return self._connector.load(content)

    def runs_of(self, hashes: Iterable[bytes]) -> list[Run]:
        """What is in memory of those blocks, which come each after its parent. On any thread."""
        lengths: dict[bytes, int] = {}
        parents = set()
        for block_hash in hashes:
            if found := self._pools[CacheGroup.FULL].peek(block_hash):
                parents.add(parent := found[1].parent_hash or b"")
                lengths[block_hash] = lengths.get(parent, 0) + 1
        return [Run(*run) for run in lengths.items() if run[0] not in parents]

    def touch(self, runs: Iterable[Run]) -> None:
        """Keeps them from being evicted while a peer's pull waits its turn. Between steps."""
        for run in runs:
            self._pools[CacheGroup.FULL].touch(run.last_hash)

    def expect_move(self, runs: Iterable[Run]) -> None:
        """A peer pulls in pieces, and only its lookup tells which is the last. On any thread."""
        with self._lock:
            self._expected.update(runs)
            while len(self._expected) > _MAX_EXPECTED_RUNS:
                self._expected.popitem(last=False)

    def take_moved(self, sent: Iterable[BlockKey]) -> list[Run]:
        """The expected runs that those blocks complete. On any thread."""
        hashes = (block_hash for group, block_hash in sent if group is CacheGroup.FULL)
        with self._lock:
            return [Run(each, count) for each in hashes if (count := self._expected.pop(each, 0))]

    def demote(self, runs: Iterable[Run]) -> None:
        """Makes them the first to be evicted, as far as nothing here needs them. Between steps."""
        for run in runs:
            self._pools[CacheGroup.FULL].demote(*run)

    def hot_prefixes(self) -> Iterator[Prefix]:
        """Each that no other continues, the latest used first.

        The call belongs between steps. What it returns may be read later, on any thread.
        """
        return _prefixes([pool.by_recency() for pool in self._pools.values()])

    def adopt(self, prefixes: Sequence[Prefix], blocks: Mapping[BlockKey, Bytes]) -> int:
        """Caches those of their blocks that are given. They keep the times of their last use, and
        evict only what was used before. The hottest must come first. Between steps.

        Returns for how many of the first prefixes there was room.
        """
        # Each block that is held meanwhile, after its parent, with the time of its last use.
        held: dict[CacheGroup, dict[int, float]] = {group: {} for group in self._pools}
        refused = (at for at, each in enumerate(prefixes) if not self._adopt(each, blocks, held))
        count = next(refused, len(prefixes))
        for group, times in held.items():
            self._pools[group].release(list(times))
            self._pools[group].backdate(times)
        return count

    def _adopt(
        self,
        prefix: Prefix,
        blocks: Mapping[BlockKey, Bytes],
        held: dict[CacheGroup, dict[int, float]],
    ) -> bool:
        """Whether there was room for the full-attention blocks, without which none is of use."""
        for content in prefix.contents:
            pool, times = self._pools[content.group], held[content.group]
            if (block := pool.find(content.block_hash)) is not None:
                if block not in times:
                    times[block] = max(pool.used_at(block), prefix.used_at)
                    pool.hold([block])
            elif content.key in blocks and pool.has_room_for(prefix.used_at):
                (block,) = pool.allocate(1)
                if len(data := blocks[content.key]):
                    self._storage.write_block(content.group, block, data)
                times[pool.publish(block, content)] = prefix.used_at
            elif content.group is CacheGroup.FULL:
                return content.key not in blocks
        return True


def _prefixes(pools: Sequence[list[CachedBlock]]) -> Iterator[Prefix]:
    full, *others = pools
    by_hash = {content.block_hash: content for content, _ in full}
    parents = {content.parent_hash for content, _ in full}
    beside: defaultdict[bytes, list[CachedBlock]] = defaultdict(list)
    for blocks in others:
        for block in blocks:
            beside[block[0].block_hash].append(block)
    for last, used_at in full:
        if last.block_hash in parents:
            continue
        chain = [last]
        while parent := by_hash.get(chain[-1].parent_hash or b""):
            chain.append(parent)
        if chain[-1].parent_hash is None:
            # The nearest to its end first, since those pools are small.
            rest = [each for content in chain for each in beside.get(content.block_hash, ())]
            # Those at resume points, and the last state, from which a stream can go on.
            state = next((each for each, _ in rest if each.group is CacheGroup.STATE), None)
            kept = (each for each, at in rest if at > -math.inf or each is state)
            yield Prefix([*reversed(chain), *kept], used_at)
