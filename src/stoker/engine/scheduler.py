"""Decides which tokens of which sequences make up each step."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.core.backend import BlockStorage
from stoker.engine.cache import Cache
from stoker.engine.disk.tier import DiskTier
from stoker.engine.limits import SchedulerLimits
from stoker.engine.sequence import Sequence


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

    When a sequence has no room for its next token, the youngest gives up its blocks, and later
    recomputes what the cache has lost. Callers must not add one that could outgrow the whole cache.
    """

    def __init__(
        self,
        limits: SchedulerLimits,
        storage: BlockStorage | None = None,
        disk: DiskTier | None = None,
    ) -> None:
        self.limits = limits
        self.cache = Cache(limits, storage, disk)
        self.counters = SchedulerCounters()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Between steps, wherever it is. What it computed stays cached."""
        if sequence.block_ids:
            self.running.remove(sequence)
            self.cache.release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Work]:
        plan = _Plan(self.limits.max_num_batched_tokens, self.limits.max_scored_tokens)
        preemptions = self.counters.preemptions
        prefilling = self._schedule_decodes(plan)
        may_admit = self.counters.preemptions == preemptions  # else a pool is full
        if prefilling and may_admit:
            # Short prompts go beside a long one instead of waiting for its end.
            self._admit(plan, keep_budget=-(-plan.token_budget // 2))
        for sequence in prefilling:
            self._schedule_chunk(plan, sequence)
        if may_admit:
            self._admit(plan)
        return plan.work

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Records that tokens were computed."""
        self.counters.computed_tokens += num_tokens
        self.cache.advance(sequence, num_tokens)

    def make_room(self, sequence: Sequence, num_drafted: int) -> int:
        """For as many drafted tokens as fit in free blocks, which it returns. Preempts no one."""
        length = len(sequence.token_ids)
        granted = min(num_drafted, self.cache.extend(sequence, length + num_drafted) - length)
        self.counters.drafts += granted > 0
        self.counters.drafted_tokens += granted
        return granted

    def _schedule_decodes(self, plan: _Plan) -> list[Sequence]:
        """Returns the running sequences that are still in prefill."""
        prefilling = []
        # Preemption pops from the end of the list, which the loop then never reaches.
        for sequence in self.running:
            if not plan.token_budget or not self._grow(sequence):
                break
            if sequence.num_pending > 1:
                prefilling.append(sequence)
            else:
                plan.token_budget -= 1
                plan.work.append(Work(sequence, 1))
        return prefilling

    def _grow(self, sequence: Sequence) -> bool:
        """Makes room for its next token. False if it had to be preempted itself."""
        while self.cache.extend(sequence, sequence.num_computed + 1) <= sequence.num_computed:
            youngest = self.running.pop()
            self.cache.release(youngest)
            self.waiting.appendleft(youngest)
            self.counters.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self, plan: _Plan, keep_budget: int = 0) -> None:
        """In arrival order. With `keep_budget`, only whole prompts, and only leaving that much."""
        prefixes = self.cache.prefixes
        while self.waiting and plan.token_budget and len(self.running) < self.limits.max_num_seqs:
            sequence = self.waiting[0]
            hit = prefixes.find(sequence)
            # A block that is being computed will be a hit a step later.
            if hit.first_miss in plan.hashes_in_progress or not self.cache.fits(sequence, hit):
                return
            if length := prefixes.on_disk(sequence, hit):
                if plan.has_restored:
                    return
                plan.has_restored = prefixes.restore(sequence, length)
                if plan.has_restored:
                    continue
            num_uncached = len(sequence.token_ids) - hit.length * self.limits.block_size
            if keep_budget and num_uncached > plan.token_budget - keep_budget:
                return
            self.running.append(self.waiting.popleft())
            self.cache.admit(sequence, hit)
            if sequence.admitted_at is None:
                sequence.admitted_at = time.monotonic()
                # One that was begun on another worker can hit past the end of its prompt.
                sequence.num_cached_tokens = min(sequence.num_computed, sequence.num_prompt_tokens)
                self.counters.queried_tokens += sequence.num_prompt_tokens
                self.counters.hit_tokens += sequence.num_cached_tokens
            self._schedule_chunk(plan, sequence)

    def _schedule_chunk(self, plan: _Plan, sequence: Sequence) -> None:
        start = sequence.num_computed
        is_scored = sequence.first_wanted < len(sequence.token_ids) - 1
        budget = min(plan.token_budget, plan.score_budget) if is_scored else plan.token_budget
        end = self.cache.chunk_end(sequence, start + min(sequence.num_pending, budget))
        if num_tokens := min(end, self.cache.extend(sequence, end)) - start:
            plan.token_budget -= num_tokens
            plan.score_budget -= num_tokens * is_scored
            plan.work.append(Work(sequence, num_tokens))
            plan.hashes_in_progress.update(
                sequence.block_hash(index, self.limits.block_size)
                for index in self.cache.blocks_filled(sequence, num_tokens)
            )
