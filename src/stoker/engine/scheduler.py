"""Decides which tokens of which sequences make up each step. Touches no tensors."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.engine.block_pool import BlockPool
from stoker.engine.disk.tier import DiskTier
from stoker.engine.prefix_cache import PrefixCache
from stoker.engine.sequence import Sequence


@dataclass(frozen=True)
class SchedulerLimits:
    block_size: int
    num_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_scored_tokens: int  # prompt tokens whose logits one step may ask for
    enable_prefix_caching: bool = True


@dataclass
class SchedulerCounters:
    """Totals since start."""

    preemptions: int = 0
    queried_tokens: int = 0  # looked up in the prefix cache
    hit_tokens: int = 0
    computed_tokens: int = 0
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Work(NamedTuple):
    """Compute the next `num_tokens` of a sequence."""

    sequence: Sequence
    num_tokens: int


@dataclass
class _Plan:
    token_budget: int
    score_budget: int
    work: list[Work] = field(default_factory=list)
    has_restored: bool = False  # blocks from disk, which take a bounded part of a step
    hashes_in_progress: set[bytes] = field(default_factory=set)


class Scheduler:
    """Decoding comes first, and prompts share what is left of the step's token budget.

    A sequence is admitted only with blocks for all of its tokens, so only decoding can run out.
    The youngest sequence then gives up its blocks, and later recomputes what the cache has lost.
    Callers must not add a sequence that could outgrow the whole pool.
    """

    def __init__(self, limits: SchedulerLimits, disk: DiskTier | None = None) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self.cache = PrefixCache(self.pool, limits.block_size, disk)
        self.counters = SchedulerCounters()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Between steps, wherever it is. What it computed stays cached."""
        if sequence.block_ids:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Work]:
        plan = _Plan(self.limits.max_num_batched_tokens, self.limits.max_scored_tokens)
        preemptions = self.counters.preemptions
        prefilling = self._schedule_decodes(plan)
        may_admit = self.counters.preemptions == preemptions  # else the pool is full
        if prefilling and may_admit:
            # Short prompts go beside a long one instead of waiting for its end.
            self._admit(plan, keep_budget=-(-plan.token_budget // 2))
        for sequence in prefilling:
            self._schedule_chunk(plan, sequence)
        if may_admit:
            self._admit(plan)
        return plan.work

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Records that tokens were computed, and caches the blocks that they filled."""
        filled = self._blocks_filled(sequence, num_tokens)
        sequence.num_computed += num_tokens
        self.counters.computed_tokens += num_tokens
        for index in filled:
            self.cache.publish(sequence, index)

    def make_room(self, sequence: Sequence, num_drafted: int) -> int:
        """For as many drafted tokens as fit in free blocks, which it returns. Preempts no one."""
        missing = self.blocks_for(len(sequence.token_ids) + num_drafted) - len(sequence.block_ids)
        sequence.block_ids += self.pool.allocate(min(max(missing, 0), self.pool.num_free))
        room = len(sequence.block_ids) * self.limits.block_size - len(sequence.token_ids)
        granted = min(num_drafted, room)
        self.counters.drafts += granted > 0
        self.counters.drafted_tokens += granted
        return granted

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.limits.block_size)

    def _schedule_decodes(self, plan: _Plan) -> list[Sequence]:
        """Returns the running sequences that are still in prefill."""
        prefilling = []
        # Preemption pops from the end of the list, which the loop then never reaches.
        for sequence in self.running:
            if sequence.num_pending > 1:
                prefilling.append(sequence)
            elif plan.token_budget and self._grow(sequence):
                plan.token_budget -= 1
                plan.work.append(Work(sequence, 1))
        return prefilling

    def _grow(self, sequence: Sequence) -> bool:
        """Makes room for its newest token. False if it had to be preempted itself."""
        if len(sequence.block_ids) * self.limits.block_size >= len(sequence.token_ids):
            return True
        while not self.pool.num_free:
            youngest = self.running.pop()
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self.counters.preemptions += 1
            if youngest is sequence:
                return False
        sequence.block_ids += self.pool.allocate(1)
        return True

    def _admit(self, plan: _Plan, keep_budget: int = 0) -> None:
        """In arrival order. With `keep_budget`, only whole prompts, and only leaving that much."""
        size = self.limits.block_size
        while self.waiting and plan.token_budget and len(self.running) < self.limits.max_num_seqs:
            sequence = self.waiting[0]
            cached, first_miss = self._find_prefix(sequence)
            num_uncached = len(sequence.token_ids) - len(cached) * size
            num_new_blocks = self.blocks_for(len(sequence.token_ids)) - len(cached)
            if (
                first_miss in plan.hashes_in_progress  # a step later it will be a hit
                or (keep_budget and num_uncached > plan.token_budget - keep_budget)
                or num_new_blocks + self.pool.count_idle(cached) > self.pool.num_free
            ):
                return
            if self.cache.can_restore(first_miss):
                if plan.has_restored:
                    return
                plan.has_restored = True
                self.cache.restore(sequence, cached)
                continue
            self.running.append(self.waiting.popleft())
            self.cache.note_hit(sequence, cached)
            self.pool.hold(cached)
            sequence.block_ids = cached + self.pool.allocate(num_new_blocks)
            sequence.num_computed = len(cached) * size
            if sequence.admitted_at is None:
                sequence.admitted_at = time.monotonic()
                # One that was begun on another worker can hit past the end of its prompt.
                sequence.num_cached_tokens = min(sequence.num_computed, sequence.num_prompt_tokens)
                self.counters.queried_tokens += sequence.num_prompt_tokens
                self.counters.hit_tokens += sequence.num_cached_tokens
            self._schedule_chunk(plan, sequence)

    def _find_prefix(self, sequence: Sequence) -> tuple[list[int], bytes | None]:
        """The cached blocks that it starts with, and the hash of the first that is missing."""
        blocks: list[int] = []
        size = self.limits.block_size
        for index in range(
            sequence.first_wanted // size if self.limits.enable_prefix_caching else 0
        ):
            block = self.pool.find(sequence.block_hash(index, size))
            if block is None:
                return blocks, sequence.block_hash(index, size)
            blocks.append(block)
        return blocks, None

    def _schedule_chunk(self, plan: _Plan, sequence: Sequence) -> None:
        num_tokens = min(sequence.num_pending, plan.token_budget)
        if sequence.first_wanted < len(sequence.token_ids) - 1:
            num_tokens = min(num_tokens, plan.score_budget)
            plan.score_budget -= num_tokens
        if num_tokens:
            plan.token_budget -= num_tokens
            plan.work.append(Work(sequence, num_tokens))
            plan.hashes_in_progress.update(
                sequence.block_hash(index, self.limits.block_size)
                for index in self._blocks_filled(sequence, num_tokens)
            )

    def _blocks_filled(self, sequence: Sequence, num_tokens: int) -> range:
        """Positions in its table of the blocks that the next tokens make cacheable."""
        if not self.limits.enable_prefix_caching:
            return range(0)
        size = self.limits.block_size
        return range(sequence.num_computed // size, (sequence.num_computed + num_tokens) // size)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_ids)
        sequence.block_ids = []
        sequence.num_computed = 0
