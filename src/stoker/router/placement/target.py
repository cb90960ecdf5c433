"""One place that a request can go: a worker, or one of its data-parallel ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.protocol.kv_events.events import CacheId
from stoker.protocol.kv_transfer import TransferStatus, WorkerRole
from stoker.router.placement.approximate_prefix_cache import ApproximatePrefixCache
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_index.index import Match
from stoker.router.placement.kv_index.keys import PromptKeys

_EVENT_DELAY_SECONDS = 2  # the longest that events are expected to trail an answer
_MIN_TIMED_TOKENS = 256  # a shorter prefill mostly measures overhead
_SPEED_HALF_LIFE_SECONDS = 300
_MAX_DONE_SHARE = 0.9  # of a prefill that is overdue


@dataclass
class Load:
    """A target's work in flight and its speed. Work is in tokens of prefill, time in seconds."""

    num_requests: int = 0
    num_sequences: int = 0
    prefill_tokens: int = 0
    decode_work: int = 0
    num_other_sequences: float = 0  # sent by someone else, as the worker last reported
    cache_inflow: float = 0  # tokens cached recently, which evicted as many
    # Recent prefills, which decay with age.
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
                self.decay(now)
                self.timed_tokens += num_computed
                self.timed_seconds += now - self._prefill_began_at
            self._prefill_began_at = now
        self.prefill_tokens -= self._prefills.pop(request)

    def decay(self, now: float) -> None:
        """Discounts old timings, so that a worker that once looked slow is tried again."""
        if now > self._timed_at + 1:
            kept = 0.5 ** ((now - self._timed_at) / _SPEED_HALF_LIFE_SECONDS)
            self.timed_tokens *= kept
            self.timed_seconds *= kept
            self._timed_at = now


class _PendingPrompt(NamedTuple):
    """A prompt that has been computed, and whose events are due."""

    prompt: PromptKeys
    sent_at: float
    due_at: float


class Target:
    def __init__(
        self, block_size: int | None, cache_tokens: int | None, rank: int = 0, url: str = ""
    ) -> None:
        self.url = url  # its worker's
        self.rank = rank
        self.block_size = block_size
        self.cache_tokens = cache_tokens
        self.feed: EventFeed | None = None
        self.transfer: TransferStatus | None = None  # None: its blocks do not move
        self.load = Load()
        self.approximate_cache = ApproximatePrefixCache(block_size, cache_tokens)
        self.last_turn = 0  # when it was last chosen, in the balancer's count of requests
        self._pending: list[_PendingPrompt] = []

    @property
    def is_exact(self) -> bool:
        """Whether the KV index knows every block that the target holds."""
        return self.feed is not None and self.feed.is_exact

    @property
    def role(self) -> WorkerRole:
        return self.transfer.role if self.transfer else "both"

    def held(self, matches: Mapping[CacheId, Match], matched: int) -> int:
        """Those of `matched` tokens that it has now, rather than once its queue has run."""
        if not (self.feed and self.is_exact):
            return matched
        indexed = matches.get(self.feed.cache)
        return min(indexed.num_tokens, matched) if indexed else 0

    def match(
        self, prompt: PromptKeys, matches: Mapping[CacheId, Match], now: float
    ) -> tuple[int, float]:
        """The prompt's cached tokens, and the same count weighted by the tiers they are on."""
        if self._pending:
            self._retract_settled(now)
        indexed = matches.get(self.feed.cache) if self.feed else None
        num_indexed, weighted = indexed or (0, 0.0)
        matched = self.approximate_cache.match(prompt, num_indexed, now)
        weighted += matched - num_indexed
        if matched == prompt.num_tokens and matched:  # the last token is always computed
            matched -= self._block_size()
            weighted *= matched / prompt.num_tokens
        return matched, weighted

    def assume(self, prompt: PromptKeys, matches: Mapping[CacheId, Match], now: float) -> int:
        """Adds the prompt to the approximate cache.

        Returns the tokens that were there before, and so stay even if the request is abandoned.
        """
        is_exact = self.is_exact and not prompt.is_estimate
        indexed = matches.get(self.feed.cache) if self.feed and is_exact else None
        num_kept = 0 if is_exact else self.approximate_cache.match(prompt, 0, now)
        self.approximate_cache.add(prompt, indexed.num_tokens if indexed else 0, now)
        return num_kept

    def await_events(self, prompt: PromptKeys, sent_at: float, now: float) -> None:
        """Call after prefill: the prompt leaves the approximate cache once its events arrive."""
        if self.is_exact and not prompt.is_estimate:
            self._pending.append(_PendingPrompt(prompt, sent_at, now + _EVENT_DELAY_SECONDS))
            self._retract_settled(now)

    def _retract_settled(self, now: float) -> None:
        feed, waiting = self.feed, []
        for item in self._pending:
            if feed and now < item.due_at and not feed.index.holds_prompt(feed.cache, item.prompt):
                waiting.append(item)
            else:
                self.approximate_cache.retract(item.prompt, item.sent_at)
        self._pending = waiting

    def _block_size(self) -> int:
        announced = self.feed.index.block_size(self.feed.cache) if self.feed else None
        return announced or self.block_size or 1
