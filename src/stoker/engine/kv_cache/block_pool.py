"""Who holds each KV block, and which blocks can be found again by their content."""

import math
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from stoker.engine.kv_cache.changes import BlockChange, BlockContent, ChangeLog

# With the time.monotonic of its last use, which is -inf for one that is to be evicted first.
CachedBlock = tuple[BlockContent, float]


class BlockPool:
    """Each block is held (count > 0), idle (unheld but still cached), or empty."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        # A stack: reusing the latest block first leaves memory that is not needed untouched.
        self._empty = list(reversed(range(num_blocks)))
        # With the time of its last use. The next to be evicted comes first.
        self._idle: OrderedDict[int, float] = OrderedDict()
        self._block_of_hash: dict[bytes, int] = {}
        # In the order of storing. A full-attention block is evicted after all that continue it,
        # so this order has each parent before its children.
        self._contents: dict[int, BlockContent] = {}
        self.changes = ChangeLog()

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of_hash.get(block_hash)

    def __getitem__(self, block_hash: bytes) -> int:
        return self._block_of_hash[block_hash]

    def peek(self, block_hash: bytes) -> tuple[int, BlockContent] | None:
        """As `find`, but on any thread. The content is a new object each time that it is cached."""
        block = self._block_of_hash.get(block_hash, -1)
        content = self._contents.get(block)
        return (block, content) if content and content.block_hash == block_hash else None

    def by_recency(self) -> list[CachedBlock]:
        """What is cached, the latest used first."""
        now, contents = time.monotonic(), self._contents
        held = [(content, now) for block, content in contents.items() if self._holders[block]]
        return held + [(contents[block], at) for block, at in reversed(self._idle.items())]

    def has_room_for(self, used_at: float) -> bool:
        """Whether a block can be allocated without evicting one that was used since then."""
        return bool(self._empty) or next(iter(self._idle.values()), math.inf) < used_at

    def count_unheld(self, blocks: Iterable[int | None]) -> int:
        """How many of the free blocks `claim` would take."""
        return sum(block is None or block in self._idle for block in blocks)

    def claim(self, blocks: Sequence[int | None]) -> list[int]:
        """Shares the cached blocks, and allocates a block in place of each None."""
        self.hold(block for block in blocks if block is not None)
        return [self.allocate(1)[0] if block is None else block for block in blocks]

    def hold(self, blocks: Iterable[int]) -> None:
        """Shares cached blocks."""
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] += 1

    def allocate(self, count: int) -> list[int]:
        """`count` must not exceed `num_free`."""
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        used_at = -math.inf if evict_first else time.monotonic()
        # Backwards, so that a prefix outlives its continuations, which are useless without it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._contents:
                self._idle[block] = used_at
                self._idle.move_to_end(block, last=not evict_first)
            else:
                self._empty.append(block)

    def publish(self, block: int, content: BlockContent) -> int:
        """Makes a full block findable, and returns the block that its holder is to use.

        If that content is cached already, the holder moves to the cached block.
        """
        cached = self._block_of_hash.setdefault(content.block_hash, block)
        if cached == block:
            self._contents[block] = content
            self.changes.record(BlockChange(content, is_stored=True))
        else:
            self.hold([cached])
            self.release([block])
        return cached

    def snapshot(self) -> list[BlockChange]:
        """The changes that would fill an empty pool with what is cached now."""
        return [BlockChange(content, is_stored=True) for content in self._contents.values()]

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        content = self._contents.pop(block)
        del self._block_of_hash[content.block_hash]
        self.changes.record(BlockChange(content, is_stored=False))
        return block
