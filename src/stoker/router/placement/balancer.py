"""Places requests on targets, and keeps count of what it has placed. No I/O and no clock."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from stoker.config.engine import PolicyName
from stoker.protocol.kv_events.events import CacheId
from stoker.router.placement.kv_index.index import KVIndex, Match
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.policies import POLICIES, Option, Situation, cache_sizes, decode_work
from stoker.router.placement.target import Target


@dataclass(frozen=True)
class Demand:
    """What a request asks for beside its prompts."""

    num_sequences: int = 1
    max_tokens: int | None = None
    reads_cache: bool = True  # prompt logprobs need every token computed


class Ticket:
    """One request's share of a target's load, until it is closed."""

    def __init__(
        self,
        option: Option,
        prompts: Mapping[PromptKeys, int],
        demand: Demand,
        now: float,
        on_close: Callable[[], None],
    ) -> None:
        """`prompts` has what `Target.assume` returned for each."""
        self.target = option.target
        self.num_tokens = option.num_tokens
        self.matched = option.matched
        self._prompts = prompts
        self._sent_at = now
        self._on_close = on_close
        self._num_sequences = demand.num_sequences
        self._decode_work = decode_work(demand.num_sequences, demand.max_tokens)
        self._is_answered = self._is_closed = False
        self._count(1)
        self.target.load.begin_prefill(self, option.num_tokens - option.matched, now)

    def answered(self, now: float) -> None:
        """At the first token. Later calls do nothing."""
        if self._is_answered or self._is_closed:
            return
        self._is_answered = True
        self.target.load.end_prefill(self, now, self.num_tokens - self.matched)
        for prompt in self._prompts:
            self.target.await_events(prompt, self._sent_at, now)

    def close(self, now: float) -> None:
        """Later calls do nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        self._count(-1)
        self._on_close()
        if not self._is_answered:
            self.target.load.end_prefill(self, now)
            for prompt, num_kept in self._prompts.items():
                self.target.assumed.retract(prompt, self._sent_at, num_kept)

    def _count(self, sign: int) -> None:
        load = self.target.load
        load.num_requests += sign
        load.num_sequences += sign * self._num_sequences
        load.decode_work += sign * self._decode_work


class Balancer:
    def __init__(self, index: KVIndex, policy: PolicyName) -> None:
        self._index = index
        self._policy = POLICIES[policy]
        self._turn = 0
        self._sharers: Counter[int] = Counter()  # open tickets, by the longest prefix they matched

    def place(
        self, candidates: Mapping[Target, Sequence[PromptKeys]], demand: Demand, now: float
    ) -> Ticket:
        """`candidates` has the prompts as each target would tokenise them."""
        found: dict[tuple[str, PromptKeys], dict[CacheId, Match]] = {}

        def matches(target: Target, prompt: PromptKeys) -> dict[CacheId, Match]:
            if target.feed is None:
                return {}
            key = target.feed.cache.model, prompt
            if key not in found:
                found[key] = self._index.match(*key)
            return found[key]

        options = []
        for target, prompts in candidates.items():
            num_tokens = matched = 0
            saved = 0.0
            for prompt in prompts:
                num_tokens += prompt.num_tokens
                if demand.reads_cache:
                    count, worth = target.expect(prompt, matches(target, prompt), now)
                    matched += count
                    saved += worth
            options.append(Option(target, num_tokens, matched, num_tokens - saved))

        longest = max(options, key=lambda option: option.matched)
        prefix = candidates[longest.target][0].prefix_key(longest.matched) if longest.matched else 0
        costs = self._policy(options, Situation(now, self._sharers[prefix] if prefix else 0))
        self._sharers[prefix] += 1
        _, best = min(zip(costs, options, strict=True), key=lambda o: (o[0], o[1].target.last_turn))
        chosen = best.target
        self._turn += 1
        chosen.last_turn = self._turn
        assumed = {p: chosen.assume(p, matches(chosen, p), now) for p in candidates[chosen]}
        _count_intake(options, chosen, best.num_tokens - best.matched)
        return Ticket(best, assumed, demand, now, partial(self._stop_sharing, prefix))

    def _stop_sharing(self, prefix: int) -> None:
        self._sharers[prefix] -= 1
        if not self._sharers[prefix]:
            del self._sharers[prefix]


def _count_intake(options: Sequence[Option], chosen: Target, num_tokens: int) -> None:
    """Intake fades as the whole fleet's cache turns over, so a fair share settles at a cacheful."""
    kept = math.exp(-num_tokens / sum(cache_sizes(options)))
    for option in options:
        option.target.load.intake *= kept
    chosen.load.intake += num_tokens
