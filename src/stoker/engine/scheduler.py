"""Decides which tokens of which sequences make up each step."""

import heapq
import itertools
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stoker.backends.base import BlockStorage
from stoker.engine.adapters import SlotScheduler
from stoker.engine.image_encoder import ImageEncoder
from stoker.engine.kv_cache.connectors.base import KVConnector, KVSource
from stoker.engine.kv_cache.manager import KVCacheManager
from stoker.engine.kv_cache.prefix_cache import CacheHit
from stoker.engine.limits import SchedulerLimits
from stoker.engine.pacing import FULL_STEPS, Pace
from stoker.engine.plan import StepPlan
from stoker.engine.policy import Policy
from stoker.engine.sequence import Sequence, SequenceGroup
from stoker.engine.waiting import WaitingQueue

_SHORT_COST = 128  # the most that a short request's prompt costs, as `Pace.token_cost` counts
_MAX_REFUSALS = 8  # in a step, since each may have looked up a long prefix


@dataclass
class SchedulerCounters:
    """Totals since start."""

    preemptions: int = 0
    queried_tokens: int = 0  # looked up in the prefix cache
    hit_tokens: int = 0
    loaded_tokens: int = 0  # from the disk or from other workers
    computed_tokens: int = 0
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduled(NamedTuple):
    """Compute the next `num_tokens` of a sequence."""

    sequence: Sequence
    num_tokens: int


class Scheduler:
    """Decoding and prompts are each sure of half of a step, and take what the other leaves.

    `Policy` says whose turn it is. A sequence that has to give way loses its blocks, and later
    recomputes what the cache has lost. Callers must not add one that could outgrow the whole cache.
    """

    def __init__(
        self,
        limits: SchedulerLimits,
        storage: BlockStorage | None = None,
        connector: KVConnector | None = None,
        on_release: Callable[[Sequence], None] | None = None,
        encoder: ImageEncoder | None = None,
        peers: KVSource | None = None,
    ) -> None:
        """`on_release` is told of each sequence that gives up its blocks."""
        self.limits = limits
        self.cache = KVCacheManager(limits, storage, connector, peers)
        self._on_release = on_release
        self._encoder = encoder
        self._whole_tile_step = -1  # the latest in which a tile went before all else
        self.counters = SchedulerCounters()
        self.slots = SlotScheduler(limits.max_loras, limits.adapter_turn_steps)
        self._policy = Policy(limits)
        self.waiting = WaitingQueue(self._policy.orders)
        self.running: list[Sequence] = []  # in the order of admission
        self._arrivals = itertools.count(1)
        self._step = 0
        self._reserved_step = -1  # the latest that was kept for short requests

    @property
    def groups(self) -> set[SequenceGroup]:
        """The requests that are running or waiting."""
        return {sequence.group for sequence in self.running}.union(self.waiting.by_group)

    def add(self, sequence: Sequence) -> None:
        if not sequence.group.arrival:
            self._register(sequence)
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes out a running or waiting sequence, between steps. Its blocks stay cached."""
        if not sequence.block_ids:
            self.waiting.remove(sequence)
            return
        self._release(sequence)
        if sequence.group in self.waiting.by_group:  # its other choices go to the back
            self.waiting.send_back(sequence.group, next(self._arrivals))

    def schedule(self, pace: Pace = FULL_STEPS) -> list[Scheduled]:
        self._step += 1
        limits = self.limits
        plan = StepPlan(
            pace, limits.max_num_batched_tokens, limits.max_logprob_tokens, pace.allowance
        )
        if self._step == self._reserved_step and pace.allowance < plan.token_budget / 2:
            plan.allowance = 0
        if not limits.enable_chunked_prefill:
            return self._schedule_whole_prompts(plan)
        self._advance_load()
        self._grow_running(plan)
        if limits.max_loras:
            self.slots.begin_step(self._policy.adapter_levels(self.running))
        self._schedule_whole_tile(plan)
        decoding = self._policy.decode_order([s for s in self.running if s.is_decoding])
        with plan.keeping_half():
            self._schedule_decodes(plan, decoding)
        self._schedule_prompts(plan)
        self._schedule_decodes(plan, decoding)
        if (awaiting := plan.awaiting_image) and awaiting.block_ids:
            self._grant(plan, awaiting, plan.room_for(awaiting))
        for sequence in plan.work:
            sequence.last_step = self._step
        # Back ends are quickest with the sequences of one token side by side.
        return sorted(map(Scheduled._make, plan.work.items()), key=lambda work: work.num_tokens > 1)

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Records that tokens were computed."""
        self.counters.computed_tokens += num_tokens
        self.cache.advance(sequence, num_tokens)
        if sequence.tile_outputs and self._encoder:
            self._encoder.forget_computed(sequence)

    def make_room(self, sequence: Sequence, num_drafted: int) -> int:
        """Gives it free blocks for a draft, preempting no one. Returns the tokens that fit."""
        length = len(sequence.token_ids)
        end = self.cache.draft_end(sequence, length + num_drafted)
        granted = min(end, self.cache.extend(sequence, end)) - length
        self.counters.drafts += granted > 0
        self.counters.drafted_tokens += granted
        return granted

    def accept_draft(self, sequence: Sequence, num_tokens: int) -> None:
        """Records that drafted tokens were right, and so have been computed."""
        self.advance(sequence, num_tokens)
        self.counters.accepted_tokens += num_tokens

    def _register(self, first: Sequence) -> None:
        first.group.arrival = next(self._arrivals)
        self._classify(first)

    def _classify(self, first: Sequence) -> None:
        """Notes how much its request has to compute. It must not be in the waiting queue."""
        group, level, hit = first.group, self._policy.level, self.cache.prefix_cache.find(first)
        hit = self.cache.external_hit(first, hit) or hit
        group.num_cached = hit.length * self.limits.block_size
        group.num_uncached = len(first.token_ids) - group.num_cached
        cost = group.num_uncached * FULL_STEPS.token_cost(first, group.num_cached)
        cost += self._encoder.cost(first, group.num_cached) if self._encoder else 0
        group.is_short = group.size == 1 and cost <= _SHORT_COST
        if self.limits.is_priority_strict:  # no request is paced for the sake of a worse one
            for each in self.running:
                group.is_short &= level(group) <= level(each.group)
                each.group.is_short &= level(each.group) <= level(group)
        # Paced requests sit out the step that gives it its first token, but never two in a row.
        if group.is_short and self._reserved_step < self._step:
            self._reserved_step = self._step + 1

    def _advance_load(self) -> None:
        if (sequence := self.cache.loading) is None:
            return
        num_tokens, has_failed = self.cache.advance_load()
        self.counters.loaded_tokens += num_tokens
        if has_failed:  # it starts over, from what it has loaded
            self._release(sequence)
            if sequence.group not in self.waiting.by_group:
                self._classify(sequence)
            self.waiting.add(sequence, is_next=True)
        elif not sequence.is_loading:
            self._record_start(sequence)

    def _grow_running(self, plan: StepPlan) -> None:
        """Makes room for the next token of each running sequence."""
        for sequence in list(self.running):
            end = self._whole_tile_end(sequence) or sequence.num_computed + 1
            while sequence.block_ids and self.cache.extend(sequence, end) < end:
                self._preempt(plan, self._policy.weakest(self.running))
                plan.may_admit = False

    def _whole_tile_end(self, sequence: Sequence) -> int | None:
        """The end of an encoded tile that is its next, and that must be computed in one chunk."""
        images = sequence.images
        if not (self._encoder and images and images.are_whole and (tile := sequence.next_tile)):
            return None
        return tile.end if self._encoder.ready_until(sequence, tile.end) == tile.end else None

    def _schedule_whole_tile(self, plan: StepPlan) -> None:
        """It may need all of a step, so it goes first, but never in two steps running."""
        if self._encoder is None or self._whole_tile_step == self._step - 1:
            return
        for sequence in self._policy.prompt_order(s for s in self.running if s.next_tile):
            end = self._whole_tile_end(sequence)
            if end and self.cache.extend(sequence, end) >= end and self._is_ready(sequence):
                self._add_chunk(plan, sequence, end - sequence.num_computed)
                self._whole_tile_step = self._step
                return

    def _schedule_decodes(self, plan: StepPlan, decoding: list[Sequence]) -> None:
        for sequence in decoding:
            is_due = sequence.block_ids and sequence not in plan.work
            if is_due and plan.room_for(sequence) and self._is_ready(sequence):
                plan.add(sequence, 1)

    def _schedule_prompts(self, plan: StepPlan) -> None:
        """The shortest go first, with up to half of the budget. The senior one has the rest."""
        policy = self._policy
        prefilling = [sequence for sequence in self.running if not sequence.is_decoding]
        heads = self.waiting.heads(self.limits.max_num_seqs - len(self.running) + 1)
        if not (prompts := policy.prompt_order(prefilling + heads)):
            return
        oldest, senior = policy.oldest(prompts), policy.senior(prompts)
        self._admit(plan, senior)
        with plan.keeping_half():
            for sequence in prompts[: prompts.index(senior)]:
                self._schedule_chunk(plan, sequence)
        line = [senior, *prompts]
        while line:
            for sequence in line:
                self._schedule_chunk(plan, sequence)
            # Then the next choice of each request that has just started one.
            started = dict.fromkeys(sequence.group for sequence in line if sequence in plan.work)
            line = [queue[0] for group in started if (queue := self.waiting.by_group.get(group))]
        if oldest not in plan.work:
            oldest.group.times_passed += sum(sequence in plan.work for sequence in heads)

    def _schedule_whole_prompts(self, plan: StepPlan) -> list[Scheduled]:
        """The senior request's next prompt, and the longest waiting prompts that are no longer.

        Attention pads them all to the first one's length, so the budget counts each as that long.
        Each request's prompts must have been added longest first.
        """
        if not (heads := self.waiting.heads(1)):
            return []
        first = self._policy.senior(heads)
        count = max(plan.token_budget // first.num_prompt_tokens, 1)

        def shortness(sequence: Sequence) -> int:
            return -sequence.num_prompt_tokens

        runs = (
            itertools.islice(queue, bisect_left(queue, shortness(first), key=shortness), None)
            for queue in self.waiting.by_group.values()
        )
        others = (each for each in heapq.merge(*runs, key=shortness) if each is not first)
        prompts = [first, *itertools.islice(others, count - 1)]
        return [Scheduled(each, each.num_pending) for each in prompts if self._admit(plan, each)]

    def _schedule_chunk(self, plan: StepPlan, sequence: Sequence) -> None:
        if sequence in plan.work or not self._admit(plan, sequence):
            return
        if not (room := plan.room_for(sequence)) or not self._is_ready(sequence):
            return
        start = sequence.num_computed
        end = self.cache.chunk_end(sequence, start + min(sequence.num_pending, room))
        if (images := sequence.images) and self._encoder:
            ready = self._encoder.ready_until(sequence, end)
            if ready < end and plan.awaiting_image is None:
                # Its tokens understate its work, so it leaves half to the prompts after it.
                plan.awaiting_image = sequence
                self._grant(plan, sequence, (room - (ready - start) + 1) // 2)
            whole = images.tiles(start, ready) if images.are_whole else []
            end = max(whole[0].start, start) if whole else ready
        if num_tokens := min(end, self.cache.extend(sequence, end)) - start:
            self._add_chunk(plan, sequence, num_tokens)

    def _grant(self, plan: StepPlan, sequence: Sequence, num_tokens: int) -> None:
        if self._encoder and self._encoder.grant(sequence, num_tokens):
            plan.spend(sequence, num_tokens)

    def _add_chunk(self, plan: StepPlan, sequence: Sequence, num_tokens: int) -> None:
        plan.add(sequence, num_tokens)
        plan.hashes_in_progress.update(
            sequence.block_hash(index, self.limits.block_size)
            for index in self.cache.blocks_filled(sequence, num_tokens)
        )

    def _is_ready(self, sequence: Sequence) -> bool:
        return self.slots.claim(sequence.adapter) and sequence.is_ready

    def _admit(self, plan: StepPlan, sequence: Sequence) -> bool:
        """Returns whether it is running now."""
        if sequence.block_ids:
            return True
        if not plan.may_admit or sequence in plan.refused or not plan.room_for(sequence):
            return False
        if sequence in self.cache.load_waiters:  # not looked up again, so no refusal
            return False
        if plan.unmet_claim is not None and self._policy.claim(sequence) > plan.unmet_claim:
            return False
        if (hit := self._find_start(plan, sequence)) is None:
            plan.refused.add(sequence)
            plan.may_admit = len(plan.refused) < _MAX_REFUSALS
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.cache.admit(sequence, hit)
        sequence.group.num_running += 1
        sequence.admitted_length = len(sequence.token_ids)
        if not sequence.is_loading:
            self._record_start(sequence)
        return True

    def _record_start(self, sequence: Sequence) -> None:
        if sequence.admitted_at is None:
            sequence.admitted_at = time.monotonic()
            # One that was begun on another worker can hit past the end of its prompt.
            most = sequence.max_cached_tokens
            sequence.num_cached_tokens = min(
                sequence.num_computed, sequence.num_prompt_tokens if most is None else most
            )
            self.counters.queried_tokens += sequence.num_prompt_tokens
            self.counters.hit_tokens += sequence.num_cached_tokens

    def _find_start(self, plan: StepPlan, sequence: Sequence) -> CacheHit | None:
        """Where a waiting sequence starts, or None if it has to wait. May preempt others."""
        hit = self.cache.prefix_cache.find(sequence)
        if self._is_being_computed(plan, sequence, hit):
            return None
        external = self.cache.external_hit(sequence, hit)
        if external and (loading := self.cache.loading):
            if self._policy.level(sequence.group) >= self._policy.level(loading.group):
                self.cache.load_waiters.add(sequence)
                return None
            self._preempt(plan, loading)
        while len(self.running) >= self.limits.max_num_seqs or not self.cache.fits(sequence, hit):
            victim = self._policy.victim(sequence, self.running, len(self.waiting.by_group))
            if victim is None:
                plan.unmet_claim = self._policy.claim(sequence)
                return None
            self._preempt(plan, victim)
        return external if external and self.cache.fits(sequence, external) else hit

    def _is_being_computed(self, plan: StepPlan, sequence: Sequence, hit: CacheHit) -> bool:
        """Whether another is at work on its prompt's logprobs or its next block, to be shared."""
        if sequence.needs_prompt_logprobs:
            return any(each.prompt_logprobs is sequence.prompt_logprobs for each in self.running)
        if hit.first_miss is None or hit.first_miss in plan.hashes_in_progress:
            return hit.first_miss is not None
        # A short one waits for no block that is not in this very step.
        size, index = self.limits.block_size, hit.num_matched
        return not sequence.group.is_short and any(
            index in self.cache.blocks_filled(each, each.num_pending)[:1]
            and each.block_hash(index, size) == hit.first_miss
            for each in self.running
        )

    def _preempt(self, plan: StepPlan, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.add(sequence, is_next=True)
        plan.work.pop(sequence, None)
        plan.refused.add(sequence)
        self.counters.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence)
        sequence.group.num_running -= 1
        sequence.group.times_passed = 0
        sequence.counts = None
        if sequence.pooling is not None:
            sequence.pooling.hidden_states = []
        if self._encoder is not None:
            self._encoder.release(sequence)
        if self._on_release is not None:
            self._on_release(sequence)
