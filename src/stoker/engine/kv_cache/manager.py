"""Gives sequences their blocks of each kind, and keeps what they computed for later ones.

With windows or recurrent state, a prefix is of use only where those are cached too. They are kept
longest at a sequence's *stops*, the likeliest places for another to start: where it started, where
it parted from earlier prompts, and just before its prompt's end. Elsewhere they are evicted first.
"""

from stoker.backends.base import BlockStorage, Chunk
from stoker.engine.kv_cache.block_pool import BlockPool
from stoker.engine.kv_cache.changes import Change
from stoker.engine.kv_cache.connectors.disk.tier import DiskTier
from stoker.engine.kv_cache.prefix_cache import Hit, PrefixCache
from stoker.engine.limits import SchedulerLimits
from stoker.engine.sequence import Sequence
from stoker.protocol.kv_events.events import CacheGroup


class KVCacheManager:
    def __init__(
        self, limits: SchedulerLimits, storage: BlockStorage | None, disk: DiskTier | None
    ) -> None:
        """`storage` is needed only for recurrent state."""
        self.pools = {
            kind: BlockPool(count) for kind in CacheGroup if (count := limits.num_blocks[kind])
        }
        self.disk = disk
        self.prefixes = PrefixCache(limits, self.pools, disk)
        self._limits = limits
        self._storage = storage
        self._full = self.pools[CacheGroup.FULL]
        self._windows = self.pools.get(CacheGroup.WINDOW)
        self._states = self.pools.get(CacheGroup.STATE)

    @property
    def usage(self) -> float:
        """The share that running sequences hold, of the pool that is fullest."""
        return max(1 - pool.num_free / pool.num_blocks for pool in self.pools.values())

    def fits(self, sequence: Sequence, hit: Hit) -> bool:
        limits = self._limits
        num_new = limits.blocks_for(len(sequence.token_ids)) - hit.length
        in_window = limits.window_span + 2 - len(hit.blocks.get(CacheGroup.WINDOW, ()))
        wanted = (num_new, min(num_new, in_window), 1)
        return all(
            wanted[kind] + pool.count_idle(hit.blocks[kind]) <= pool.num_free
            for kind, pool in self.pools.items()
        )

    def admit(self, sequence: Sequence, hit: Hit) -> None:
        """It gets full-attention blocks for all of its tokens, and window blocks as it goes."""
        size = self._limits.block_size
        for kind, pool in self.pools.items():
            pool.hold(hit.blocks[kind])
        self.prefixes.save(sequence, hit.length)
        num_new = self._limits.blocks_for(len(sequence.token_ids)) - hit.length
        sequence.block_ids = hit.blocks[CacheGroup.FULL] + self._full.allocate(num_new)
        sequence.num_computed = sequence.checkpointed_at = hit.length * size
        if self._windows:
            sequence.window_block_ids = list(hit.blocks[CacheGroup.WINDOW])
            sequence.first_window_block = hit.length - len(sequence.window_block_ids)
        if self._states and self._storage:
            (sequence.state_id,) = self._states.allocate(1)
            for checkpoint in hit.blocks[CacheGroup.STATE]:
                self._storage.copy_state(checkpoint, sequence.state_id)
                self._states.release([checkpoint])
        if len(self.pools) > 1 and self._limits.enable_prefix_caching:
            # A chat's next turn repeats the prompt but for its last few tokens.
            near_end = max(sequence.num_prompt_tokens - size // 2, 0) // size
            sequence.stops = sorted({hit.length, hit.num_matched, near_end})

    def extend(self, sequence: Sequence, num_tokens: int) -> int:
        """Towards room for `num_tokens` in all, from free blocks. Returns the room that it has."""
        wanted = self._limits.blocks_for(num_tokens)
        if (room := len(sequence.block_ids)) < wanted:
            sequence.block_ids += self._full.allocate(min(wanted - room, self._full.num_free))
            room = len(sequence.block_ids)
        if self._windows:
            held, first = sequence.window_block_ids, sequence.first_window_block
            missing = min(wanted, room) - first - len(held)
            held += self._windows.allocate(min(missing, self._windows.num_free))
            room = min(room, first + len(held))
        return room * self._limits.block_size

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """At most `end`. A state can be copied only between steps, so a chunk ends where one is."""
        if not (self._states and sequence.stops):
            return end
        size, interval = self._limits.block_size, self._limits.checkpoint_interval
        start = sequence.num_computed
        stop = next((at * size for at in sequence.stops if at * size > start), end)
        end = min(end, stop, start + 2 * interval)
        boundary = end // size * size
        is_due = boundary > start and boundary >= sequence.checkpointed_at + interval
        return boundary if is_due and end < len(sequence.token_ids) else end

    def chunk(self, sequence: Sequence, token_ids: list[int], num_wanted: int) -> Chunk:
        """Of the tokens that follow those computed."""
        start, held = sequence.num_computed, sequence.window_block_ids
        count = self._limits.blocks_for(start + len(token_ids))
        windows = (held[:1] * sequence.first_window_block + held)[:count] if held else None
        blocks = sequence.block_ids[:count]
        return Chunk(token_ids, start, blocks, num_wanted, windows, sequence.state_id)

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Caches the blocks that these tokens filled, and frees those that they left behind."""
        filled = self.blocks_filled(sequence, num_tokens)
        sequence.num_computed += num_tokens
        for index in filled:
            self._publish(sequence, index)
        if filled:
            self.prefixes.write(sequence, CacheGroup.FULL, filled)
        if self._windows and filled:
            # As they come: a whole window can be more than the disk takes at once.
            kept = (index for index in filled if self._is_kept(sequence, index))
            self.prefixes.write(sequence, CacheGroup.WINDOW, kept)
        if self._states and filled and not sequence.num_computed % self._limits.block_size:
            self._checkpoint(self._states, sequence, filled.stop)
        for stop in sequence.stops:
            if stop - 1 in filled:
                self.prefixes.save(sequence, stop)
        if self._windows:
            self._slide(self._windows, sequence)

    def blocks_filled(self, sequence: Sequence, num_tokens: int) -> range:
        """Positions in its table of the blocks that the next tokens make cacheable."""
        if not self._limits.enable_prefix_caching:
            return range(0)
        size = self._limits.block_size
        return range(sequence.num_computed // size, (sequence.num_computed + num_tokens) // size)

    def release(self, sequence: Sequence) -> None:
        self._full.release(sequence.block_ids)
        if self._windows:
            self._windows.release(sequence.window_block_ids)
        if self._states:
            self._states.release([sequence.state_id])
        sequence.block_ids, sequence.window_block_ids = [], []
        sequence.num_computed = 0

    def snapshot(self) -> list[Change]:
        """The changes that would fill an empty cache with what is here now."""
        changes = [change for tier in self._tiers() for change in tier.snapshot()]
        return sorted(changes, key=_kind)

    def take_changes(self) -> list[Change]:
        """Since the last call. None are kept before the first."""
        return sorted((each for tier in self._tiers() for each in tier.changes.take()), key=_kind)

    def _tiers(self) -> list[BlockPool | DiskTier]:
        return [*self.pools.values(), *([self.disk] if self.disk else [])]

    def _publish(self, sequence: Sequence, index: int) -> None:
        content = sequence.block_content(index, self._limits.block_size, CacheGroup.FULL)
        sequence.block_ids[index] = self._full.publish(sequence.block_ids[index], content)
        if self._windows:
            held, at = sequence.window_block_ids, index - sequence.first_window_block
            held[at] = self._windows.publish(held[at], content._replace(kind=CacheGroup.WINDOW))

    def _checkpoint(self, states: BlockPool, sequence: Sequence, length: int) -> None:
        is_stop, limits = length in sequence.stops, self._limits
        is_due = sequence.num_computed >= sequence.checkpointed_at + limits.checkpoint_interval
        if not (is_stop or is_due) or not states.num_free or self._storage is None:
            return
        sequence.checkpointed_at = sequence.num_computed
        content = sequence.block_content(length - 1, limits.block_size, CacheGroup.STATE)
        if (block := states.find(content.block_hash)) is None:
            (block,) = states.allocate(1)
            self._storage.copy_state(sequence.state_id, block)
            states.release([states.publish(block, content)], evict_first=not is_stop)
        elif is_stop:
            states.hold([block])
            states.release([block])

    def _slide(self, windows: BlockPool, sequence: Sequence) -> None:
        span = self._limits.window_span
        while sequence.first_window_block < sequence.num_computed // self._limits.block_size - span:
            is_kept = self._is_kept(sequence, sequence.first_window_block)
            windows.release([sequence.window_block_ids.pop(0)], evict_first=not is_kept)
            sequence.first_window_block += 1

    def _is_kept(self, sequence: Sequence, index: int) -> bool:
        """Whether a start at one of its stops needs that window block."""
        return any(stop - self._limits.window_span <= index < stop for stop in sequence.stops)


def _kind(change: Change) -> CacheGroup:
    """An index knows the other kinds' blocks only by the full-attention ones, which go first."""
    return change.content.kind
