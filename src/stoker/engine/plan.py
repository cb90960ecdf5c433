"""A step while it is being scheduled: the tokens given out, and what is left of its budgets."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from stoker.engine.pacing import Pace
from stoker.engine.policy import Claim
from stoker.engine.sequence import Sequence

_FEWEST_PACED_TOKENS = 4  # of a prompt: fewer take as long, since each chunk reads its context


@dataclass
class StepPlan:
    pace: Pace
    # What is left of each budget.
    token_budget: int
    logprob_budget: int
    allowance: float
    work: dict[Sequence, int] = field(default_factory=dict)
    may_admit: bool = True
    awaiting_image: Sequence | None = None  # the first whose image the tower is to work on
    refused: set[Sequence] = field(default_factory=set)
    unmet_claim: Claim | None = None  # the best claim that had to wait: no worse is admitted
    hashes_in_progress: set[bytes] = field(default_factory=set)

    def room_for(self, sequence: Sequence) -> int:
        """The most tokens that the budgets leave for that sequence."""
        room = self.token_budget
        if sequence.needs_prompt_logprobs:
            room = min(room, self.logprob_budget)
        if sequence.group.is_short or self.allowance == math.inf:
            return room
        if self.allowance <= 0:
            return 0
        return min(
            room, max(math.ceil(self.allowance / self._cost(sequence)), _FEWEST_PACED_TOKENS)
        )

    def add(self, sequence: Sequence, num_tokens: int) -> None:
        self.work[sequence] = num_tokens
        self.logprob_budget -= min(num_tokens * sequence.needs_prompt_logprobs, self.logprob_budget)
        self.spend(sequence, num_tokens)

    def spend(self, sequence: Sequence, num_tokens: int) -> None:
        """On its tokens, or on as much work for its images."""
        self.token_budget -= num_tokens
        if not sequence.group.is_short and self.allowance < math.inf:
            self.allowance -= num_tokens * self._cost(sequence)

    @contextmanager
    def keeping_half(self) -> Iterator[None]:
        """Half of what is left of the budgets is out of reach meanwhile."""
        tokens, logprobs = -(-self.token_budget // 2), -(-self.logprob_budget // 2)
        allowance = self.allowance / 2 if 0 < self.allowance < math.inf else 0
        self._grow(-tokens, -logprobs, -allowance)
        yield
        self._grow(tokens, logprobs, allowance)
        self.allowance = max(self.allowance, allowance)  # even after one costly token

    def _grow(self, tokens: int, logprobs: int, allowance: float) -> None:
        self.token_budget += tokens
        self.logprob_budget += logprobs
        self.allowance += allowance

    def _cost(self, sequence: Sequence) -> float:
        return self.pace.token_cost(sequence, sequence.num_computed)
