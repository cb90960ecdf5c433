"""Who holds each KV block, and which blocks can be found again by their content."""

import time
from collections.abc import Iterable, Sequence

from stoker.engine.kv_cache.changes import BlockChange, BlockContent, ChangeLog
from stoker.engine.kv_cache.idle_blocks import IdleBlocks

# With the time.monotonic of its last use, which is -inf for one that is to be evicted first.
CachedBlock = tuple[BlockContent, float]

# A chat leaves short branches behind, such as an answer that its next turn did not repeat. They
# are given up with a prefix that has moved, if the prefix is this many times as long as they are.
_MOVED_PER_BRANCH_BLOCK = 3


class BlockPool:
    """Each block is held (count > 0), idle (unheld but still cached), or empty."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        # A stack: reusing the latest block first leaves memory that is not needed untouched.
        self._empty = list(reversed(range(num_blocks)))
        self._idle = IdleBlocks()
        self.used_at, self.backdate = self._idle.used_at, self._idle.backdate
        self._reused: set[int] = set()  # a cached block's parent is among them if it is
        self._block_of_hash: dict[bytes, int] = {}
        # In the order of storing. A full-attention block is evicted after all that continue it,
        # so this order has each parent before its children.
        self._contents: dict[int, BlockContent] = {}
        self._children: dict[bytes | None, set[int]] = {}  # by their parent's hash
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
        return held + [(contents[block], at) for block, at in self._idle.by_recency()]

    def has_room_for(self, used_at: float) -> bool:
        """Whether a block can be allocated without evicting one that was used since then."""
        return bool(self._empty) or self._idle.next_used_at < used_at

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
            self._idle.discard(block)
            self._holders[block] += 1

    def allocate(self, count: int) -> list[int]:
        """`count` must not exceed `num_free`."""
        self._idle.num_allocated += max(count, 0)
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        self._reused.difference_update(blocks)
        return blocks

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        # Backwards, so that a prefix outlives its continuations, which are useless without it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block not in self._contents:
                self._empty.append(block)
            elif evict_first:
                self._idle.add_first(block)
            else:
                self._idle.add(block, block in self._reused)

    def mark_reused(self, blocks: Iterable[int]) -> None:
        """Keeps them longer. They must be held, and be the first blocks of a sequence."""
        self._reused.update(blocks)

    def touch(self, last_hash: bytes) -> None:
        """Counts that full-attention block, and all before it, as just used."""
        chain, block = [], self.find(last_hash)
        while block is not None:
            chain.append(block)
            block = self._parent(block)
        self.hold(chain)
        self.release(chain[::-1])

    def demote(self, last_hash: bytes, num_blocks: int) -> None:
        """Another worker now has the run of blocks that ends there, so these are evicted first.

        That stops short of any block that is held, or that a branch worth keeping continues.
        """
        demoted: list[int] = []  # each after all that continue it
        num_spare = 1 + num_blocks // _MOVED_PER_BRANCH_BLOCK
        block, came_from = self.find(last_hash), None
        for _ in range(num_blocks):
            if block is None or self._holders[block]:
                break
            if (branches := self._side_branches(block, came_from, num_spare)) is None:
                break
            num_spare -= len(branches)
            demoted += [*reversed(branches), block]
            block, came_from = self._parent(block), block
        self._reused.difference_update(demoted)
        for each in reversed(demoted):
            self._idle.add_first(each)

    def publish(self, block: int, content: BlockContent) -> int:
        """Makes a full block findable, and returns the block that its holder is to use.

        If that content is cached already, the holder moves to the cached block.
        """
        cached = self._block_of_hash.setdefault(content.block_hash, block)
        if cached == block:
            self._contents[block] = content
            self._children.setdefault(content.parent_hash, set()).add(block)
            self.changes.record(BlockChange(content, is_stored=True))
        else:
            self.hold([cached])
            self.release([block])
        return cached

    def snapshot(self) -> list[BlockChange]:
        """The changes that would fill an empty pool with what is cached now."""
        return [BlockChange(content, is_stored=True) for content in self._contents.values()]

    def _parent(self, block: int) -> int | None:
        return self.find(self._contents[block].parent_hash or b"")

    def _side_branches(self, root: int, skipped: int | None, most: int) -> list[int] | None:
        """All that continue `root` but through `skipped`, each before its children.

        None if there are more than `most`, or if one is held or has been reused.
        """
        found = [root]
        for parent in found:
            for block in self._children.get(self._contents[parent].block_hash, ()):
                if block == skipped:
                    continue
                if len(found) > most or self._holders[block] or block in self._reused:
                    return None
                found.append(block)
        return found[1:]

    def _evict(self) -> int:
        block = self._idle.pop()
        content = self._contents.pop(block)
        del self._block_of_hash[content.block_hash]
        siblings = self._children[content.parent_hash]
        siblings.remove(block)
        if not siblings:
            del self._children[content.parent_hash]
        self.changes.record(BlockChange(content, is_stored=False))
        return block
