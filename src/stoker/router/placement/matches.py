"""What each target has cached of one request, and what it could pull from the others."""

from collections.abc import Mapping, Sequence

from stoker.protocol.kv_events.events import CacheId
from stoker.router.placement.kv_index.index import KVIndex, Match
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.policies import Candidate, PrefillSpeeds
from stoker.router.placement.target import Target
from stoker.router.placement.transfers import NO_MOVE, best_holders, plan_move

Prompts = Mapping[Target, Sequence[PromptKeys]]  # as each target would tokenise them


class Matches:
    def __init__(self, index: KVIndex, prompts: Prompts, reads_cache: bool, now: float) -> None:
        self.prompts = prompts
        self._index = index
        self._found: dict[tuple[str, PromptKeys], dict[CacheId, Match]] = {}
        self._matched: dict[Target, list[int]] = {}  # tokens of each prompt
        self._saved: dict[Target, float] = {}  # all of those, weighted by their tiers
        self.held: dict[Target, list[int]] = {}  # as `Target.held`, where blocks can move
        for target, own in prompts.items():
            counts, held, saved = [], [], 0.0
            for prompt in own if reads_cache else ():
                indexed = self.indexed(target, prompt)
                count, weighted = target.match(prompt, indexed, now)
                counts.append(count)
                saved += weighted
                if target.transfer:
                    held.append(count and target.held(indexed, count))
            self._matched[target], self._saved[target] = counts, saved
            if target.transfer:
                self.held[target] = held
        self._holders = best_holders(self.held, self._matched)

    def indexed(self, target: Target, prompt: PromptKeys) -> dict[CacheId, Match]:
        if target.feed is None:
            return {}
        key = target.feed.cache.model, prompt
        if key not in self._found:
            self._found[key] = self._index.match(*key)
        return self._found[key]

    def candidate(self, target: Target, speeds: PrefillSpeeds) -> Candidate:
        num_tokens = sum(prompt.num_tokens for prompt in self.prompts[target])
        counts, move = self._matched[target], NO_MOVE
        if self._holders and (held := self.held.get(target)):
            move = plan_move(target, held, counts, self._holders, speeds.seconds_per_token(target))
        return Candidate(target, num_tokens, sum(counts), num_tokens - self._saved[target], move)
