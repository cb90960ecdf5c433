"""Chooses a target for each request, and counts the load that results. No I/O and no clock."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from stoker.config.engine import PolicyName
from stoker.protocol.kv_events.events import CacheId
from stoker.router.placement import policies
from stoker.router.placement.kv_index.index import KVIndex, Match
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.policies import Candidate, PolicyContext
from stoker.router.placement.target import Target


@dataclass(frozen=True)
class RequestInfo:
    """What a policy needs to know of a request, beside its prompts."""

    num_sequences: int = 1
    max_tokens: int | None = None
    reads_cache: bool = True  # prompt logprobs need every token computed


class Lease:
    """One request's share of a target's load, until it is closed."""

    def __init__(
        self,
        candidate: Candidate,
        prompts: Mapping[PromptKeys, int],
        info: RequestInfo,
        now: float,
        on_close: Callable[[], None],
    ) -> None:
        """`prompts` maps each prompt to what `Target.assume` returned for it."""
        self.target = candidate.target
        self.num_tokens = candidate.num_tokens
        self.matched = candidate.matched
        self._prompts = prompts
        self._sent_at = now
        self._on_close = on_close
        self._num_sequences = info.num_sequences
        self._decode_work = policies.decode_work(info.num_sequences, info.max_tokens)
        self._is_prefilled = self._is_closed = False
        self._count(1)
        self.target.load.begin_prefill(self, candidate.num_tokens - candidate.matched, now)

    def end_prefill(self, now: float, *, is_timed: bool = True) -> None:
        """Call at the first token. Later calls do nothing.

        If `is_timed`, the time since the request was sent is a sample of the target's speed.
        """
        if self._is_prefilled or self._is_closed:
            return
        self._is_prefilled = True
        self.target.load.end_prefill(self, now, self.num_tokens - self.matched if is_timed else 0)
        for prompt in self._prompts:
            self.target.await_events(prompt, self._sent_at, now)

    def close(self, now: float) -> None:
        """Takes the request off its target's load. Later calls do nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        self._count(-1)
        self._on_close()
        if not self._is_prefilled:
            self.target.load.end_prefill(self, now)
            for prompt, num_kept in self._prompts.items():
                self.target.approximate_cache.retract(prompt, self._sent_at, num_kept)

    def _count(self, sign: int) -> None:
        load = self.target.load
        load.num_requests += sign
        load.num_sequences += sign * self._num_sequences
        load.decode_work += sign * self._decode_work


class Balancer:
    def __init__(self, index: KVIndex, policy: PolicyName) -> None:
        self._index = index
        self._policy = policies.POLICIES[policy]
        self._turn = 0
        self._sharers: Counter[int] = Counter()  # open leases, by the longest prefix they matched

    def place(
        self, prompts: Mapping[Target, Sequence[PromptKeys]], info: RequestInfo, now: float
    ) -> Lease:
        """`prompts` has the eligible targets, each with the prompts as it would tokenise them."""
        found: dict[tuple[str, PromptKeys], dict[CacheId, Match]] = {}

        def matches(target: Target, prompt: PromptKeys) -> dict[CacheId, Match]:
            if target.feed is None:
                return {}
            key = target.feed.cache.model, prompt
            if key not in found:
                found[key] = self._index.match(*key)
            return found[key]

        candidates = []
        for target, own_prompts in prompts.items():
            num_tokens = matched = 0
            saved = 0.0
            for prompt in own_prompts:
                num_tokens += prompt.num_tokens
                if info.reads_cache:
                    count, weighted = target.match(prompt, matches(target, prompt), now)
                    matched += count
                    saved += weighted
            candidates.append(Candidate(target, num_tokens, matched, num_tokens - saved))

        longest = max(candidates, key=lambda candidate: candidate.matched)
        prefix = prompts[longest.target][0].prefix_key(longest.matched) if longest.matched else 0
        costs = self._policy(candidates, PolicyContext(now, self._sharers[prefix] if prefix else 0))
        self._sharers[prefix] += 1
        ranked = zip(costs, candidates, strict=True)
        _, best = min(ranked, key=lambda pair: (pair[0], pair[1].target.last_turn))
        chosen = best.target
        self._turn += 1
        chosen.last_turn = self._turn
        num_kept = {p: chosen.assume(p, matches(chosen, p), now) for p in prompts[chosen]}
        _count_inflow(candidates, chosen, best.num_tokens - best.matched)
        return Lease(best, num_kept, info, now, partial(self._stop_sharing, prefix))

    def _stop_sharing(self, prefix: int) -> None:
        self._sharers[prefix] -= 1
        if not self._sharers[prefix]:
            del self._sharers[prefix]


def _count_inflow(candidates: Sequence[Candidate], chosen: Target, num_tokens: int) -> None:
    """Inflow decays as the fleet's caches turn over, so a fair share tends to a cache's size."""
    kept = math.exp(-num_tokens / sum(policies.cache_sizes(candidates)))
    for candidate in candidates:
        candidate.target.load.cache_inflow *= kept
    chosen.load.cache_inflow += num_tokens
