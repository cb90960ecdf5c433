"""One place that a request can go: a worker, or one of its data-parallel ranks."""

from collections.abc import Mapping
from typing import NamedTuple

from stoker.protocol.kv_events.events import CacheId
from stoker.router.placement.approximate_prefix_cache import Assumptions
from stoker.router.placement.kv_events.feed import Feed
from stoker.router.placement.kv_index.index import Match
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.load import Load

_EVENT_DELAY_SECONDS = 2  # the longest that events are expected to trail an answer


class _Awaited(NamedTuple):
    """A prompt that has been computed, and whose events are due."""

    prompt: PromptKeys
    sent_at: float
    due_at: float


class Target:
    def __init__(self, block_size: int | None, cache_tokens: int | None, rank: int = 0) -> None:
        self.rank = rank
        self.block_size = block_size
        self.cache_tokens = cache_tokens
        self.feed: Feed | None = None
        self.load = Load()
        self.assumed = Assumptions(block_size, cache_tokens)
        self.last_turn = 0  # when it was last chosen, in the balancer's count of requests
        self._awaited: list[_Awaited] = []

    @property
    def is_exact(self) -> bool:
        """Whether events tell all that it holds."""
        return self.feed is not None and self.feed.is_exact

    def expect(
        self, prompt: PromptKeys, matches: Mapping[CacheId, Match], now: float
    ) -> tuple[int, float]:
        """The tokens that it would not compute, and their worth given the tiers they are on."""
        if self._awaited:
            self._settle(now)
        match = matches.get(self.feed.cache) if self.feed else None
        known, worth = match or (0, 0.0)
        matched = self.assumed.match(prompt, known, now)
        worth += matched - known
        if matched == prompt.num_tokens and matched:  # the last token is always computed
            matched -= self._reuse_step()
            worth *= matched / prompt.num_tokens
        return matched, worth

    def assume(self, prompt: PromptKeys, matches: Mapping[CacheId, Match], now: float) -> int:
        """Returns the tokens that stay assumed even if the request is abandoned."""
        match = matches.get(self.feed.cache) if self.feed and self.is_exact else None
        num_kept = 0 if self.is_exact else self.assumed.match(prompt, 0, now)
        self.assumed.add(prompt, match.num_tokens if match else 0, now)
        return num_kept

    def await_events(self, prompt: PromptKeys, sent_at: float, now: float) -> None:
        """Once it is computed: the assumption now holds only until events take over."""
        if self.is_exact:
            self._awaited.append(_Awaited(prompt, sent_at, now + _EVENT_DELAY_SECONDS))
            self._settle(now)

    def _settle(self, now: float) -> None:
        feed, waiting = self.feed, []
        for item in self._awaited:
            if feed and now < item.due_at and not feed.index.holds_prompt(feed.cache, item.prompt):
                waiting.append(item)
            else:
                self.assumed.retract(item.prompt, item.sent_at)
        self._awaited = waiting

    def _reuse_step(self) -> int:
        announced = self.feed.index.block_size(self.feed.cache) if self.feed else None
        return announced or self.block_size or 1
