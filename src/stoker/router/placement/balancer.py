"""Chooses a target for each request, and counts the load that results. No I/O and no clock."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from stoker.config.engine import DEFAULT_MAX_LOCAL_PREFILL_TOKENS, PolicyName
from stoker.router.placement import policies
from stoker.router.placement.approximate_prefix_cache import ApproximatePrefixCache
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.lease import Lease, RequestInfo
from stoker.router.placement.matches import Matches, Prompts
from stoker.router.placement.policies import Candidate, PolicyContext, PrefillSpeeds
from stoker.router.placement.target import Target

# The prompts of a fleet whose blocks move are remembered coarsely, for longer than they are cached.
_HISTORY_BLOCK_SIZE, _HISTORY_TOKENS = 512, 2**26
# A prefill worker whose queue is longer than the answering worker's by this much is passed over.
_PREFILL_WAIT_SECONDS = 30
# It may then take that long, and this many times what is expected, before it is given up on.
_PREFILL_PATIENCE = 4
_DOUBLING_TOKENS = 4096  # the depth at which attention about doubles a token's cost
_UNTIMED_SECONDS = 0.01  # for a token, before any prefill has been timed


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
        self._history = ApproximatePrefixCache(_HISTORY_BLOCK_SIZE, _HISTORY_TOKENS)
        self._sharers: Counter[int] = Counter()  # open leases, by the longest prefix they matched

    def place(
        self, prompts: Prompts, info: RequestInfo, now: float, others: Prompts | None = None
    ) -> Lease:
        """`prompts` has the eligible targets. `others` can still send blocks."""
        matches = Matches(self._index, {**(others or {}), **prompts}, info.reads_cache, now)
        speeds = PrefillSpeeds(matches.prompts, now)
        decoders = [each for each in prompts if each.role != "prefill"] or list(prompts)
        best, make_lease = self._choose(decoders, matches, speeds, now)
        prefill = None
        if info.reads_cache and (prefillers := self._prefillers(best, prompts, matches, speeds)):
            prefill = self._choose(prefillers, matches, speeds, now)[1](RequestInfo(1, 0), None)
        lease = make_lease(info, prefill)
        if prefill is not None:
            depth = 1 + prefill.num_tokens / _DOUBLING_TOKENS
            expected = _backlog_seconds(prefill.target, speeds) * depth
            lease.prefill_seconds = round(_PREFILL_WAIT_SECONDS + _PREFILL_PATIENCE * expected)
        if best.target.transfer:
            lease.num_reused_tokens = self._remember(prompts[best.target], lease.matched, now)
        return lease

    def _remember(self, prompts: Sequence[PromptKeys], matched: int, now: float) -> int:
        """Returns how many tokens of each of the prompts had been asked for before."""
        seen = min((self._history.match(prompt, 0, now) for prompt in prompts), default=0)
        for prompt in prompts:
            self._history.add(prompt, 0, now)
        return max(seen, matched) if len(prompts) == 1 else seen

    def _prefillers(
        self, best: Candidate, eligible: Prompts, matches: Matches, speeds: PrefillSpeeds
    ) -> list[Target]:
        """Those that may compute the prompt for the chosen target. None, if it is to do so."""
        target = best.target
        if (own := target.transfer) is None or target.role == "prefill":
            return []
        # A prompt that it is only about to have may be waiting for a prefill worker itself.
        at_hand = sum(matches.held[target]) + best.move.num_pulled
        if best.num_tokens - at_hand <= self._max_local_prefill_tokens:
            return []
        longest_wait = _PREFILL_WAIT_SECONDS + _backlog_seconds(target, speeds)
        peers = [
            each
            for each in eligible
            if each.transfer
            and each.transfer.identity == own.identity
            and each.url not in own.avoided
            and _backlog_seconds(each, speeds) <= longest_wait
        ]
        if prefillers := [each for each in peers if each.role == "prefill"]:
            return prefillers
        return [each for each in peers if each.role == "both"] if target.role == "decode" else []

    def _choose(
        self, targets: list[Target], matches: Matches, speeds: PrefillSpeeds, now: float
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
        _count_inflow(candidates, best, context)
        return best, partial(Lease, best, num_kept, now, partial(self._stop_sharing, prefix))

    def _stop_sharing(self, prefix: int) -> None:
        self._sharers[prefix] -= 1
        if not self._sharers[prefix]:
            del self._sharers[prefix]


def _backlog_seconds(target: Target, speeds: PrefillSpeeds) -> float:
    return target.load.prefill_tokens * (speeds.seconds_per_token(target) or _UNTIMED_SECONDS)


def _count_inflow(candidates: Sequence[Candidate], best: Candidate, context: PolicyContext) -> None:
    """Inflow decays as the fleet's caches turn over, so a fair share tends to a cache's size."""
    num_tokens, num_freed = best.num_tokens - best.matched, 0.0
    # A source evicts first what has moved, unless it still needs it.
    sources = best.move.sources
    is_move = len(sources) == 1 and "prefill" not in (sources[0].role, best.target.role)
    if is_move and not context.num_sharers:
        num_freed = min(best.move.num_tokens, sources[0].load.cache_inflow)
        sources[0].load.cache_inflow -= num_freed
    kept = math.exp((num_freed - num_tokens) / sum(policies.cache_sizes(candidates)))
    for candidate in candidates:
        candidate.target.load.cache_inflow *= kept
    best.target.load.cache_inflow += num_tokens
