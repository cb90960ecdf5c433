"""Keeps steps quick while short requests are about.

A step cannot be interrupted, so a request that arrives waits for the one that is running. Large
requests therefore get only an allowance of each step. It is measured in prompt tokens at the start
of a context, and learnt from the clock: a device that takes no longer for a full step than for a
few tokens is never held back.
"""

import math
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from stoker.engine.sequence import Sequence, SequenceGroup
from stoker.protocol.arrays import Ints

_STEP_RATIO = 2.5  # a paced step's time, over that of the quickest, which only reads the weights
# How long short requests are expected after the last. One that met no large request may well have
# come from the client that sends the next, who gains nothing from pacing.
_SECONDS_AFTER_ALONE = 1.0
_SECONDS_AFTER_MEETING = 30.0
_LEAST_DOUBLING_LENGTH = 1024


class Pace(NamedTuple):
    allowance: float  # for all requests that are not short, together
    doubling_length: float = 2048  # the context at which attention doubles the cost of a token

    def token_cost(self, sequence: Sequence, position: int) -> float:
        """Work on a row of logits costs about as much as the token itself."""
        params = sequence.params
        is_last = position >= len(sequence.token_ids) - 1
        has_extras = sequence.needs_prompt_logprobs or (
            is_last and bool(sequence.grammar or sequence.bad_words or params.logprobs is not None)
        )
        return 1 + has_extras + position / self.doubling_length


FULL_STEPS = Pace(math.inf)


class Pacer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._paced_until = -math.inf
        # The least seconds seen, which other programs' load cannot inflate.
        self._per_step = self._per_token = self._per_attended = math.inf

    def record(self, seconds: float, positions: Ints) -> None:
        """Learns from a step's time and the positions of its tokens."""
        self._per_step = min(self._per_step, seconds)
        self._per_token = min(self._per_token, seconds / len(positions))
        self._per_attended = min(self._per_attended, seconds / (int(positions.sum()) + 1))

    def pace(self, groups: Collection[SequenceGroup]) -> Pace:
        """The next step's allowance, given the requests that are running or waiting."""
        now, num_short = self._clock(), sum(group.is_short for group in groups)
        has_large = num_short < len(groups)
        if num_short:
            seconds = _SECONDS_AFTER_MEETING if has_large else _SECONDS_AFTER_ALONE
            self._paced_until = max(self._paced_until, now + seconds)
        if not has_large or now >= self._paced_until or not 0 < self._per_step < math.inf:
            return FULL_STEPS
        # A large batch gains more from throughput than its next member from a quick step. So pacing
        # fades as more requests run, and with default limits it is gone at sixteen.
        num_running = sum(group.num_running > 0 for group in groups)
        return Pace(
            max(_STEP_RATIO * self._per_step / self._per_token, num_running**2),
            max(self._per_token / self._per_attended, _LEAST_DOUBLING_LENGTH),
        )
