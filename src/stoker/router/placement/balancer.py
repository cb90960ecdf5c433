"""Chooses a target for each request, and counts the load that results. No I/O and no clock."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from stoker.config.engine import DEFAULT_MAX_LOCAL_PREFILL_TOKENS, PolicyName
from stoker.protocol.kv_events.events import CacheId
from stoker.protocol.kv_transfer import MAX_SOURCES, TransferPlan
from stoker.router.placement import policies
from stoker.router.placement.kv_index.index import KVIndex, Match
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.policies import Candidate, PolicyContext, PrefillSpeeds
from stoker.router.placement.target import Target
from stoker.router.placement.transfers import best_holders, plan_move

_MAX_TIMED_MOVE_SHARE = 0.1  # of a prefill that is to tell how fast its target computes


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
        now: float,
        on_close: Callable[[], None],
        info: RequestInfo,
        prefill: "Lease | None",
    ) -> None:
        """`prompts` maps each prompt to what `Target.assume` returned for it.

        `prefill` is on the target that computes the prompt for this one. It ends with the prefill.
        """
        self.target = candidate.target
        self.num_tokens = candidate.num_tokens
        self.move = candidate.move
        self.prefill = prefill
        # Expected to be cached: on the target, or on one that it pulls from.
        self.matched: int = prefill.matched if prefill else candidate.matched + self.move.num_tokens
        self._prompts = prompts
        self._sent_at = now
        self._on_close = on_close
        self._num_sequences = info.num_sequences
        self._decode_work = policies.decode_work(info.num_sequences, info.max_tokens)
        self._is_prefilled = self._is_closed = False
        self._count(1)
        if prefill is None:
            work = self.num_tokens - self.matched + round(self.move.cost)
            self.target.load.begin_prefill(self, work, now)

    @property
    def plan(self) -> TransferPlan:
        sources = tuple(each.url for each in self.move.sources[:MAX_SOURCES])
        if self.prefill is None:
            return TransferPlan(sources)
        return TransferPlan(sources, self.prefill.target.url, self.prefill.plan.sources)

    def end_prefill(self, now: float, *, is_timed: bool = True) -> None:
        """Call at the first token. Later calls do nothing.

        If `is_timed`, the time since the request was sent is a sample of the target's speed.
        """
        if self._is_prefilled or self._is_closed:
            return
        self._is_prefilled = True
        if self.prefill is not None:
            self.prefill.end_prefill(now, is_timed=is_timed)
            self.prefill.close(now)
        is_timed &= self.move.cost < _MAX_TIMED_MOVE_SHARE * (self.num_tokens - self.matched)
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
        if self.prefill is not None:
            self.prefill.close(now)
        if not self._is_prefilled:
            self.target.load.end_prefill(self, now)
            for prompt, num_kept in self._prompts.items():
                self.target.approximate_cache.retract(prompt, self._sent_at, num_kept)

    def _count(self, sign: int) -> None:
        load = self.target.load
        load.num_requests += sign
        load.num_sequences += sign * self._num_sequences
        load.decode_work += sign * self._decode_work


Prompts = Mapping[Target, Sequence[PromptKeys]]  # as each target would tokenise them


class _Matches:
    """What each target has cached of one request."""

    def __init__(self, index: KVIndex, prompts: Prompts, info: RequestInfo, now: float) -> None:
        self.prompts = prompts
        self._index = index
        self._found: dict[tuple[str, PromptKeys], dict[CacheId, Match]] = {}
        # For each prompt: its matched tokens, and the same weighted by their tiers.
        self._matched = {
            target: [target.match(p, self.indexed(target, p), now) for p in own if info.reads_cache]
            for target, own in prompts.items()
        }
        self.held = {target: self._held(target) for target in prompts if target.transfer}
        self._holders = best_holders(self.held)

    def indexed(self, target: Target, prompt: PromptKeys) -> dict[CacheId, Match]:
        if target.feed is None:
            return {}
        key = target.feed.cache.model, prompt
        if key not in self._found:
            self._found[key] = self._index.match(*key)
        return self._found[key]

    def candidate(self, target: Target, speeds: PrefillSpeeds) -> Candidate:
        num_tokens = sum(prompt.num_tokens for prompt in self.prompts[target])
        counts = [count for count, _ in self._matched[target]]
        saved = sum(weighted for _, weighted in self._matched[target])
        held, speed = self.held.get(target, ()), speeds.seconds_per_token(target)
        move = plan_move(target, held, counts, self._holders, speed)
        return Candidate(target, num_tokens, sum(counts), num_tokens - saved, move)

    def _held(self, target: Target) -> list[int]:
        pairs = zip(self.prompts[target], self._matched[target], strict=False)
        return [target.held(self.indexed(target, prompt), count) for prompt, (count, _) in pairs]


class Balancer:
    def __init__(
        self,
        index: KVIndex,
        policy: PolicyName,
        max_local_prefill_tokens: int = DEFAULT_MAX_LOCAL_PREFILL_TOKENS,
    ) -> None:
        self._index = index
        self._policy = policies.POLICIES[policy]
        self._max_local_prefill_tokens = max_local_prefill_tokens
        self._turn = 0
        self._sharers: Counter[int] = Counter()  # open leases, by the longest prefix they matched

    def place(
        self, prompts: Prompts, info: RequestInfo, now: float, others: Prompts | None = None
    ) -> Lease:
        """`prompts` has the eligible targets. `others` can still send blocks, or compute them."""
        matches = _Matches(self._index, {**(others or {}), **prompts}, info, now)
        speeds = PrefillSpeeds(matches.prompts, now)
        decoders = [each for each in prompts if each.role != "prefill"] or list(prompts)
        best, lease = self._choose(decoders, matches, speeds, now)
        prefill = None
        if info.reads_cache and (prefillers := self._prefillers(best, matches)):
            prefill = self._choose(prefillers, matches, speeds, now)[1](RequestInfo(1, 0), None)
        return lease(info, prefill)

    def _prefillers(self, best: Candidate, matches: _Matches) -> list[Target]:
        """Those that may compute the prompt for the chosen target. None, if it is to do so."""
        target = best.target
        if target.transfer is None or target.role == "prefill":
            return []
        # A prompt that it is only about to have may be waiting for a prefill worker itself.
        at_hand = sum(matches.held[target]) + best.move.num_pulled
        if best.num_tokens - at_hand <= self._max_local_prefill_tokens:
            return []
        identity = target.transfer.identity
        peers = [
            each for each in matches.held if each.transfer and each.transfer.identity == identity
        ]
        if own := [each for each in peers if each.role == "prefill"]:
            return own
        return [each for each in peers if each.role == "both"] if target.role == "decode" else []

    def _choose(
        self, targets: list[Target], matches: _Matches, speeds: PrefillSpeeds, now: float
    ) -> tuple[Candidate, Callable[[RequestInfo, Lease | None], Lease]]:
        """Returns the best candidate, and what makes its lease."""
        candidates = [matches.candidate(target, speeds) for target in targets]
        prompts = matches.prompts
        longest = max(candidates, key=lambda candidate: candidate.matched)
        prefix = prompts[longest.target][0].prefix_key(longest.matched) if longest.matched else 0
        context = PolicyContext(now, self._sharers[prefix] if prefix else 0, speeds)
        ranked = zip(self._policy(candidates, context), candidates, strict=True)
        _, best = min(ranked, key=lambda pair: (pair[0], pair[1].target.last_turn))
        self._sharers[prefix] += 1
        chosen = best.target
        self._turn += 1
        chosen.last_turn = self._turn
        num_kept = {p: chosen.assume(p, matches.indexed(chosen, p), now) for p in prompts[chosen]}
        _count_inflow(candidates, chosen, best.num_tokens - best.matched)
        return best, partial(Lease, best, num_kept, now, partial(self._stop_sharing, prefix))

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
