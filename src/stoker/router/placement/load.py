"""The work that a worker has, as far as the router can tell, and how fast it does it."""

from dataclasses import dataclass, field

_MIN_TIMED_TOKENS = 256  # a shorter prefill mostly measures overhead
_SPEED_HALF_LIFE_SECONDS = 300
_MAX_DONE_SHARE = 0.9  # of a prefill that is overdue


@dataclass
class Load:
    """Work is counted in tokens of prefill. Times are the caller's clock, in seconds."""

    num_requests: int = 0
    num_sequences: int = 0
    prefill_tokens: int = 0
    decode_work: int = 0
    num_other_sequences: float = 0  # sent by someone else, as the worker last reported
    intake: float = 0  # tokens newly cached of late, which pushed as many out
    # Recent prefills, which fade with age.
    timed_tokens: float = 0
    timed_seconds: float = 0
    _timed_at: float = 0
    _prefills: dict[object, int] = field(default_factory=dict)  # tokens by request, oldest first
    _prefill_began_at: float = 0  # for the oldest

    def backlog(self, now: float, seconds_per_token: float | None) -> float:
        """Tokens that wait for prefill, less the part of the oldest that should be done by now."""
        if not self._prefills or not seconds_per_token:
            return self.prefill_tokens
        done = (now - self._prefill_began_at) / seconds_per_token
        oldest = next(iter(self._prefills.values()))
        return self.prefill_tokens - min(done, _MAX_DONE_SHARE * oldest)

    def begin_prefill(self, request: object, num_tokens: int, now: float) -> None:
        if not self._prefills:
            self._prefill_began_at = now
        self._prefills[request] = num_tokens
        self.prefill_tokens += num_tokens

    def end_prefill(self, request: object, now: float, num_computed: int = 0) -> None:
        """Does nothing a second time. `num_computed` is 0 if the request was abandoned."""
        if request not in self._prefills:
            return
        if next(iter(self._prefills)) is request:
            if num_computed >= _MIN_TIMED_TOKENS:
                self.fade(now)
                self.timed_tokens += num_computed
                self.timed_seconds += now - self._prefill_began_at
            self._prefill_began_at = now
        self.prefill_tokens -= self._prefills.pop(request)

    def fade(self, now: float) -> None:
        """So that a worker that once looked slow is tried again."""
        if now > self._timed_at + 1:
            kept = 0.5 ** ((now - self._timed_at) / _SPEED_HALF_LIFE_SECONDS)
            self.timed_tokens *= kept
            self.timed_seconds *= kept
            self._timed_at = now
