"""The proposer that asks a smaller model, or an MTP head, where n-gram lookup is not sure.

The draft samples with the sequence's own settings and random numbers. So wherever the two models
agree on the odds, they also draw the same token, at any temperature.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from stoker.backends.logits import Logits, LogprobsQuery
from stoker.engine.logits_processors import logits_processors
from stoker.engine.sampler import sampling_input
from stoker.engine.sequence import Sequence
from stoker.engine.speculation.draft_runner import DraftRunner
from stoker.engine.speculation.ngram import NgramProposer
from stoker.engine.speculation.proposer import Computed, DraftCosts, blend

_SURE_LOOKUP = 0.6  # a lookup that gives two tokens with this chance is taken, since it is free
_FIRST_ACCEPTANCE = 0.6
_SLOW_RATE = 0.03  # of learning, for what all sequences share, and for hope to return
_CONFIDENCE_LEVELS = 8
_FEW_TOKENS = 16  # are caught up whatever they cost, and take about as long as one
_LEAST_SAVING = 0.3  # of a sequence's remaining time, which a long catch-up must not exceed


@dataclass(slots=True)
class _Record:
    """How a sequence's drafts have fared. All guesses count, whether or not they were sent."""

    acceptance: float = _FIRST_ACCEPTANCE  # of a token, if those before it were right
    position: int = 0  # of the first guess
    guesses: list[int] = field(default_factory=list)
    levels: list[int] = field(default_factory=list)  # of the draft model's confidence in each
    chance: float = 1  # that all the guesses are right


class _Timing:
    """Seconds that are measured only when the work is done. So that one stall cannot end all
    drafting, they count for a little less each time that they have been a reason not to draft."""

    def __init__(self) -> None:
        self._average: float | None = None
        self._trust = 1.0

    @property
    def seconds(self) -> float:
        return self._trust * (self._average or 0)

    def record(self, seconds: float) -> None:
        if self._average is None or seconds < self._average / 2:
            self._average = seconds
        self._average, self._trust = blend(self._average, min(seconds, 2 * self._average)), 1

    def doubt(self) -> None:
        self._trust *= 1 - _SLOW_RATE


class DraftModelProposer:
    def __init__(self, runner: DraftRunner, lookup: NgramProposer, vocab_size: int) -> None:
        """`vocab_size` is the checking model's."""
        self._runner = runner
        self._lookup = lookup
        self._vocab_size = vocab_size
        self._records: dict[Sequence, _Record] = defaultdict(_Record)
        # How often a guess was right, by the probability that the draft model gave it.
        self._accuracy = [
            (level + 1.5) / (_CONFIDENCE_LEVELS + 1) for level in range(_CONFIDENCE_LEVELS)
        ]
        self._step_time = _Timing()  # of the draft model, with few tokens
        self._token_time = _Timing()  # with many

    def propose(self, sequences: list[Sequence], costs: DraftCosts) -> list[list[int]]:
        sure = [max(chance, _SURE_LOOKUP) for chance in costs.min_chances]
        found = self._lookup.propose(sequences, costs._replace(min_chances=sure))
        drafts = dict(zip(sequences, found, strict=True))
        for sequence in sequences:
            self._check_guesses(sequence)
        unsure = [each for each in sequences if len(drafts[each]) < min(2, len(sure))]
        try:
            drafts |= self._draft(unsure, costs)
        finally:
            self._runner.end_drafts()
        return list(drafts.values())

    def observe(self, computed: Iterable[Computed]) -> None:
        self._runner.observe(computed)

    def release(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self._lookup.release(sequence)
        self._runner.release(sequence)

    def _draft(self, sequences: list[Sequence], costs: DraftCosts) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {}
        started_at = time.perf_counter()
        counts = self._plan_catch_up(self._worth_a_guess(sequences, costs), costs)
        active, logits = self._runner.catch_up(counts)
        num_tokens = sum(counts.values())
        while logits is not None:
            for sequence in (active := self._guess(active, logits)):
                record = self._records[sequence]
                if record.chance >= costs.min_chances[len(record.guesses) - 1]:
                    drafts[sequence] = list(record.guesses)
            self._record_time(time.perf_counter() - started_at, num_tokens)
            started_at, active = time.perf_counter(), self._worth_a_guess(active, costs)
            active, logits = self._runner.go_on({s: self._records[s].guesses for s in active})
            num_tokens = len(active)
        return drafts

    def _worth_a_guess(self, sequences: list[Sequence], costs: DraftCosts) -> list[Sequence]:
        """Those for which one more is likely to save more than it takes to make and to check."""
        saving = costs.token_seconds * len(sequences)  # they share the draft model's step
        making = self._step_time.seconds / saving if saving else 0
        worth = []
        for sequence in sequences:
            record = self._records[sequence]
            count, remaining = len(record.guesses), sequence.max_tokens - sequence.num_generated
            has_ended = count and record.guesses[-1] in sequence.stop_token_ids
            if count >= min(len(costs.min_chances), remaining - 1) or has_ended:
                continue
            if record.chance * record.acceptance >= costs.min_chances[count] + making:
                worth.append(sequence)
            elif not count:  # the text may change, and only a guess would show it
                record.acceptance = blend(record.acceptance, 1, _SLOW_RATE / 3)
                self._step_time.doubt()
        return worth

    def _plan_catch_up(self, sequences: list[Sequence], costs: DraftCosts) -> dict[Sequence, int]:
        """A long prompt is taken in over several steps, each of which it at most doubles."""
        room, each = self._runner.max_step_tokens, self._token_time.seconds
        spare = int(costs.step_seconds / each) if each else 2 * _FEW_TOKENS
        counts = {}
        for sequence in sequences:
            if not (lag := self._runner.lag(sequence)):
                continue
            remaining = (sequence.max_tokens - sequence.num_generated) * costs.token_seconds
            if lag > _FEW_TOKENS and lag * each > _LEAST_SAVING * remaining:
                self._token_time.doubt()
                continue
            if count := min(lag, max(spare, _FEW_TOKENS + 1), room):
                counts[sequence] = count
                spare, room = spare - count, room - count
        return counts

    def _guess(self, sequences: list[Sequence], logits: Logits) -> list[Sequence]:
        """Adds a token to each one's guesses, from its row. Returns those that got one."""
        inputs, processors = [], []
        for row, sequence in enumerate(sequences):
            guesses = self._records[sequence].guesses
            inputs.append(sampling_input(sequence, row, len(guesses)))
            has_all_tokens = self._runner.vocab_size >= self._vocab_size
            if has_all_tokens and (found := logits_processors(sequence, row, guesses)):
                processors.append(found)
        tokens = logits.sample(inputs, processors) if inputs else []
        queries = [
            LogprobsQuery(row, token, 0)
            for row, token in enumerate(tokens)
            if 0 <= token < self._vocab_size
        ]
        for query, answer in zip(queries, logits.logprobs(queries) if queries else [], strict=True):
            record = self._records[sequences[query.row]]
            confidence = math.exp(answer.logprob) if answer.logprob <= 0 else 0  # it may be NaN
            level = min(int(confidence * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
            record.guesses.append(query.token_id)
            record.levels.append(level)
            record.chance *= self._accuracy[level]
        return [sequences[query.row] for query in queries]

    def _check_guesses(self, sequence: Sequence) -> None:
        """Against the tokens that came, and then forgets them."""
        record = self._records[sequence]
        actual = sequence.token_ids[record.position : record.position + len(record.guesses)]
        for guess, level, token in zip(record.guesses, record.levels, actual, strict=False):
            record.acceptance = blend(record.acceptance, guess == token, 2 * _SLOW_RATE)
            self._accuracy[level] = blend(self._accuracy[level], guess == token, _SLOW_RATE)
            if guess != token:
                break
        self._records[sequence] = _Record(record.acceptance, len(sequence.token_ids))

    def _record_time(self, seconds: float, num_tokens: int) -> None:
        if num_tokens > _FEW_TOKENS:
            self._token_time.record(seconds / num_tokens)
        else:
            self._step_time.record(seconds)
