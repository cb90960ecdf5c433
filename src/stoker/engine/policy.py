"""Whose turn it is: the order of prompts and of decoding, and who gives way when room runs out."""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from stoker.engine.limits import SchedulerLimits
from stoker.engine.sequence import Sequence, SequenceGroup
from stoker.engine.waiting import Order

MAX_PASSES = 8  # later requests that may start before the oldest, until it is overdue


class Claim(NamedTuple):
    """How strong a sequence's right to run is. The lower, the stronger."""

    level: int  # its priority, where that is strict
    num_siblings: int  # other sequences of its request that are running


class Policy:
    def __init__(self, limits: SchedulerLimits) -> None:
        self._limits = limits

    @property
    def orders(self) -> list[Order]:
        """A waiting request can be next only if it leads in one: by age, priority or size."""
        return [
            lambda group: (self.level(group), group.arrival),
            lambda group: (group.priority, group.arrival),
            lambda group: (self.level(group), *_by_size(group, group.num_uncached)),
        ]

    def level(self, group: SequenceGroup) -> int:
        return group.priority if self._limits.is_priority_strict else 0

    def claim(self, sequence: Sequence) -> Claim:
        group = sequence.group
        return Claim(self.level(group), group.num_running - bool(sequence.block_ids))

    def adapter_levels(self, running: Iterable[Sequence]) -> dict[str, int]:
        """The best level among the sequences of each adapter, by its digest."""
        levels: dict[str, int] = {}
        for sequence in running:
            if digest := sequence.adapter_digest:
                level = self.level(sequence.group)
                levels[digest] = min(level, levels.get(digest, level))
        return levels

    def decode_order(self, decoding: list[Sequence]) -> list[Sequence]:
        """One of each request, then a second of each, and so on; the longest unserved first."""
        taken: dict[SequenceGroup, int] = {}
        rounds = {}
        for sequence in sorted(decoding, key=attrgetter("last_step")):
            taken[sequence.group] = count = taken.get(sequence.group, 0) + 1
            rounds[sequence] = self.level(sequence.group), count
        return sorted(rounds, key=rounds.__getitem__)

    def prompt_order(self, prompts: Iterable[Sequence]) -> list[Sequence]:
        """The strongest claims first, and among those the shortest prompts."""

        def key(sequence: Sequence) -> tuple[object, ...]:
            group = sequence.group
            done = sequence.num_computed if sequence.block_ids else group.num_cached
            return self.claim(sequence), _by_size(group, len(sequence.token_ids) - done)

        return sorted(prompts, key=key)

    def oldest(self, prompts: list[Sequence]) -> Sequence:
        """The earliest arrival among the prompts with the strongest claim."""
        return min(prompts, key=lambda each: (self.claim(each), each.group.arrival))

    def senior(self, prompts: list[Sequence]) -> Sequence:
        """The prompt that is sure of half of what prompts get, however many are shorter."""
        if (oldest := self.oldest(prompts)).group.times_passed >= MAX_PASSES:
            return oldest
        return min(
            prompts, key=lambda each: (self.claim(each), each.group.priority, each.group.arrival)
        )

    def weakest(self, running: list[Sequence]) -> Sequence:
        """The latest sequence of the request that runs the most, or else of the youngest."""
        return max(reversed(running), key=lambda each: (self.claim(each), each.group.arrival))

    def victim(
        self, sequence: Sequence, running: list[Sequence], num_waiting: int
    ) -> Sequence | None:
        """Who must give way to a waiting sequence. No rule lets the victim take its place back."""
        if not running:
            return None
        group, claim, weakest = sequence.group, self.claim(sequence), self.weakest(running)
        if self.claim(weakest) > claim:
            return weakest
        peers = [each for each in running if self.claim(each) == claim]
        if claim.num_siblings or not peers:
            return None
        if group.times_passed >= 2 * MAX_PASSES and all(
            each.group.arrival > group.arrival for each in peers
        ):
            return weakest  # going first was not enough, and all that run have passed it
        # In a long queue, taking turns would only make every answer late.
        is_queue_short = num_waiting <= self._limits.max_num_seqs // 4
        if group.is_short and sequence.admitted_at is None and is_queue_short:
            return next((each for each in reversed(peers) if self._has_had_turn(each)), None)
        return None

    def _has_had_turn(self, sequence: Sequence) -> bool:
        """A turn is long enough to outweigh what is computed again after it."""
        lost = 0 if self._limits.enable_prefix_caching else sequence.admitted_length
        num_generated = len(sequence.token_ids) - sequence.admitted_length
        return num_generated >= max(self._limits.turn_tokens, lost)


def _by_size(group: SequenceGroup, num_tokens: int) -> tuple[int, ...]:
    """Unless it is strict, no priority passes a short request."""
    return not group.is_short, group.priority, num_tokens, group.arrival
