"""The KV cache manager: gives sequences their blocks, and keeps what they computed for later ones.

With windows or recurrent state, a prefix is of use only where those are cached too. They are kept
longest at a sequence's *resume points*, the likeliest places for another to start: where it
started, where it parted from earlier prompts, at the end of its images, and just before its
prompt's end. Elsewhere they are evicted first.
"""

import logging
import time
from typing import NamedTuple

from stoker.backends.base import BlockStorage, Chunk
from stoker.engine.kv_cache.block_pool import BlockPool
from stoker.engine.kv_cache.changes import BlockChange
from stoker.engine.kv_cache.connectors.base import KVConnector, KVSource
from stoker.engine.kv_cache.connectors.block_load import BlockLoad, EmptyBlock
from stoker.engine.kv_cache.prefix_cache import CacheHit, PrefixCache
from stoker.engine.limits import SchedulerLimits
from stoker.engine.sequence import Sequence
from stoker.models.ops import MAX_NGRAM
from stoker.protocol.kv_events.events import CacheGroup

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 60  # after a connector's fault, or every prompt in turn would wait for the next


class _Loading(NamedTuple):
    sequence: Sequence
    load: BlockLoad
    checkpoints: list[int]  # the state block that it will start from, if the model has state


class KVCacheManager:
    def __init__(
        self,
        limits: SchedulerLimits,
        storage: BlockStorage | None,
        connector: KVConnector | None,
        peers: KVSource | None = None,
    ) -> None:
        """`storage` is needed only for recurrent state, and with a connector."""
        self.pools = {
            group: BlockPool(count) for group in CacheGroup if (count := limits.num_blocks[group])
        }
        self.prefix_cache = PrefixCache(limits, self.pools, storage, connector)
        self._limits = limits
        self._storage = storage
        self._connector = connector
        self._sources = [each for each in (connector, peers) if each is not None]
        self._loading: _Loading | None = None  # one at a time, so a shared prefix is loaded once
        self.load_waiters: set[Sequence] = set()  # those that need the next load
        self._paused_until = 0.0
        self._full = self.pools[CacheGroup.FULL]
        self._windows = self.pools.get(CacheGroup.WINDOW)
        self._states = self.pools.get(CacheGroup.STATE)

    @property
    def usage(self) -> float:
        """The share that running sequences hold, of the pool that is fullest."""
        return max(1 - pool.num_free / pool.num_blocks for pool in self.pools.values())

    @property
    def loading(self) -> Sequence | None:
        """The sequence that waits for blocks from a connector."""
        return self._loading.sequence if self._loading else None

    def external_hit(self, sequence: Sequence, hit: CacheHit) -> CacheHit | None:
        """A hit that the connectors make longer than the one in memory."""
        if not self._sources or time.monotonic() < self._paused_until:
            return None
        load = self._loading.load if self._loading else None
        if load and load.is_stalled and hit.first_miss not in load.hashes:
            return None  # one slow peer must not hold up every other prefix
        longer = self.prefix_cache.find(sequence, self._sources)
        return longer if longer.length > hit.length else None

    def fits(self, sequence: Sequence, hit: CacheHit) -> bool:
        limits = self._limits
        num_new = limits.blocks_for(len(sequence.token_ids)) - hit.length
        in_window = limits.window_span + 2 - len(hit.blocks.get(CacheGroup.WINDOW, ()))
        wanted = (num_new, min(num_new, in_window), 1)
        return all(
            wanted[group] + pool.count_unheld(hit.blocks[group]) <= pool.num_free
            for group, pool in self.pools.items()
        )

    def admit(self, sequence: Sequence, hit: CacheHit) -> None:
        """It gets full-attention blocks for all of its tokens, and window blocks as it goes.

        If a connector has some of the hit, it is then `loading`.
        """
        size = self._limits.block_size
        tables = {group: pool.claim(hit.blocks[group]) for group, pool in self.pools.items()}
        self.prefix_cache.save_prefix(sequence, hit.length)
        empty = [
            EmptyBlock(tables[group], at, sequence.block_content(index, size, group))
            for group, blocks in hit.blocks.items()
            for at, index in enumerate(range(hit.length - len(blocks), hit.length))
            if blocks[at] is None
        ]
        num_new = self._limits.blocks_for(len(sequence.token_ids)) - hit.length
        sequence.block_ids = tables[CacheGroup.FULL]
        sequence.block_ids += self._full.allocate(num_new)
        sequence.num_computed = sequence.checkpointed_at = hit.length * size
        if self._windows:
            sequence.window_block_ids = tables[CacheGroup.WINDOW]
            sequence.first_window_block = hit.length - len(sequence.window_block_ids)
        if self._states:
            (sequence.state_id,) = self._states.allocate(1)
        checkpoints = tables.get(CacheGroup.STATE, [])
        if empty and self._storage:
            load = BlockLoad(self._sources, self._storage, empty)
            self._loading, sequence.is_loading = _Loading(sequence, load, checkpoints), True
        else:
            self._restore_state(sequence, checkpoints)
        if len(self.pools) > 1 and self._limits.enable_prefix_caching:
            # A chat's next turn repeats the prompt but for its last few tokens.
            near_end = max(sequence.num_prompt_tokens - size // 2, 0) // size
            points = {hit.length, hit.num_matched, near_end}
            if sequence.images:  # another question about them starts here
                points.add(min(sequence.images.tiles(0)[-1].end // size, near_end))
            sequence.resume_points = sorted(points)

    def advance_load(self) -> tuple[int, bool]:
        """Caches the blocks that have come. Returns their tokens, and whether the rest are lost.

        If they are, the caller must release the sequence.
        """
        assert self._loading is not None
        sequence, load, checkpoints = self._loading
        was_stalled, filled = load.is_stalled, load.advance()
        if load.is_stalled and not was_stalled:
            self.load_waiters.clear()
        for table, at, content in filled:
            table[at] = self.pools[content.group].publish(table[at], content)
        if load.is_complete:
            # What came from another worker is not on this one's disk yet.
            self.prefix_cache.save_prefix(
                sequence, sequence.num_computed // self._limits.block_size
            )
            self._restore_state(sequence, checkpoints)
            self._end_load(self._loading)
        elif load.fault:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            logger.warning("Loading no KV blocks for %d s: %s", _PAUSE_SECONDS, load.fault)
        num_blocks = sum(block.content.group is CacheGroup.FULL for block in filled)
        return num_blocks * self._limits.block_size, load.has_failed

    def extend(self, sequence: Sequence, num_tokens: int) -> int:
        """Adds free blocks, until `num_tokens` fit in all. Returns how many tokens do fit."""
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
        """Where its next chunk must end, at `end` or before: a recurrent state can be copied only
        between steps, so a chunk is cut where a copy is due.
        """
        if not (self._states and sequence.resume_points):
            return end
        size, interval = self._limits.block_size, self._limits.checkpoint_interval
        start = sequence.num_computed
        point = next((at * size for at in sequence.resume_points if at * size > start), end)
        end = min(end, point, start + 2 * interval)
        boundary = end // size * size
        is_due = boundary > start and boundary >= sequence.checkpointed_at + interval
        return boundary if is_due and end < len(sequence.token_ids) else end

    def draft_end(self, sequence: Sequence, end: int) -> int:
        """As `chunk_end`, for a decoding sequence: a draft does not pass where a copy is due."""
        if not (self._states and sequence.resume_points):
            return end
        due = max(
            sequence.checkpointed_at + self._limits.checkpoint_interval, len(sequence.token_ids)
        )
        return min(end, self._limits.blocks_for(due) * self._limits.block_size)

    def chunk(self, sequence: Sequence, token_ids: list[int], num_wanted: int) -> Chunk:
        """Its share of a step, given the tokens that follow those that are computed."""
        start, held = sequence.num_computed, sequence.window_block_ids
        count = self._limits.blocks_for(start + len(token_ids))
        windows = (held[:1] * sequence.first_window_block + held)[:count] if held else None
        blocks = sequence.block_ids[:count]
        earlier = sequence.token_ids[max(start - MAX_NGRAM, 0) : start]
        return Chunk(
            token_ids, start, blocks, num_wanted, windows, sequence.state_id, earlier_ids=earlier
        )

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Caches the blocks that these tokens filled, and frees those that they left behind."""
        filled = self.blocks_filled(sequence, num_tokens)
        sequence.num_computed += num_tokens
        for index in filled:
            self._publish(sequence, index)
        if filled:
            self.prefix_cache.save_blocks(sequence, CacheGroup.FULL, filled)
        if self._windows and filled:
            # As they come: a whole window can be more than a connector takes at once.
            kept = (index for index in filled if self._is_kept(sequence, index))
            self.prefix_cache.save_blocks(sequence, CacheGroup.WINDOW, kept)
        if self._states and filled and not sequence.num_computed % self._limits.block_size:
            self._checkpoint(self._states, sequence, filled.stop)
        for point in sequence.resume_points:
            if point - 1 in filled:
                self.prefix_cache.save_prefix(sequence, point)
        if self._windows:
            self._slide(self._windows, sequence)

    def blocks_filled(self, sequence: Sequence, num_tokens: int) -> range:
        """Positions in its table of the blocks that the next tokens make cacheable."""
        if not self._limits.enable_prefix_caching:
            return range(0)
        size = self._limits.block_size
        return range(sequence.num_computed // size, (sequence.num_computed + num_tokens) // size)

    def release(self, sequence: Sequence) -> None:
        if self._loading and self._loading.sequence is sequence:
            if self._states:
                self._states.release(self._loading.checkpoints)
            self._end_load(self._loading)
        num_reused = sequence.num_reused_tokens // self._limits.block_size
        self._full.mark_reused(sequence.block_ids[:num_reused])
        self._full.release(sequence.block_ids)
        if self._windows:
            self._windows.release(sequence.window_block_ids)
        if self._states:
            self._states.release([sequence.state_id])
        sequence.block_ids, sequence.window_block_ids = [], []
        sequence.num_computed = 0

    def snapshot(self) -> list[BlockChange]:
        """The changes that would fill an empty cache with what is here now."""
        changes = [change for tier in self._tiers() for change in tier.snapshot()]
        return sorted(changes, key=_group)

    def take_changes(self) -> list[BlockChange]:
        """Blocks stored and evicted since the last call. None are kept before the first."""
        return sorted((each for tier in self._tiers() for each in tier.changes.take()), key=_group)

    def _tiers(self) -> list[BlockPool | KVConnector]:
        return [*self.pools.values(), *([self._connector] if self._connector else [])]

    def _end_load(self, loading: _Loading) -> None:
        loading.load.cancel()
        self._loading, loading.sequence.is_loading = None, False
        self.load_waiters.clear()

    def _restore_state(self, sequence: Sequence, checkpoints: list[int]) -> None:
        if checkpoints and self._states and self._storage:
            self._storage.copy_state(checkpoints[0], sequence.state_id)
            self._states.release(checkpoints)

    def _publish(self, sequence: Sequence, index: int) -> None:
        content = sequence.block_content(index, self._limits.block_size, CacheGroup.FULL)
        sequence.block_ids[index] = self._full.publish(sequence.block_ids[index], content)
        if self._windows:
            held, at = sequence.window_block_ids, index - sequence.first_window_block
            held[at] = self._windows.publish(held[at], content._replace(group=CacheGroup.WINDOW))

    def _checkpoint(self, states: BlockPool, sequence: Sequence, length: int) -> None:
        is_resume_point, limits = length in sequence.resume_points, self._limits
        is_due = sequence.num_computed >= sequence.checkpointed_at + limits.checkpoint_interval
        if not (is_resume_point or is_due) or not states.num_free or self._storage is None:
            return
        sequence.checkpointed_at = sequence.num_computed
        content = sequence.block_content(length - 1, limits.block_size, CacheGroup.STATE)
        if (block := states.find(content.block_hash)) is None:
            (block,) = states.allocate(1)
            self._storage.copy_state(sequence.state_id, block)
            states.release([states.publish(block, content)], evict_first=not is_resume_point)
        elif is_resume_point:
            states.hold([block])
            states.release([block])

    def _slide(self, windows: BlockPool, sequence: Sequence) -> None:
        span = self._limits.window_span
        while sequence.first_window_block < sequence.num_computed // self._limits.block_size - span:
            is_kept = self._is_kept(sequence, sequence.first_window_block)
            windows.release([sequence.window_block_ids.pop(0)], evict_first=not is_kept)
            sequence.first_window_block += 1

    def _is_kept(self, sequence: Sequence, index: int) -> bool:
        """Whether a start at one of its resume points needs that window block."""
        return any(at - self._limits.window_span <= index < at for at in sequence.resume_points)


def _group(change: BlockChange) -> CacheGroup:
    """An index knows the other groups' blocks only by the full-attention ones, which go first."""
    return change.content.group
