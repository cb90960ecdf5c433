"""A placed request: the load that it puts on its target, and where its blocks come from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stoker.protocol.kv_transfer import MAX_SOURCES, TransferPlan
from stoker.router.placement import policies
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.policies import Candidate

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
        # As in a `TransferPlan`.
        self.num_reused_tokens = 0
        self.prefill_seconds: float | None = None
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
        if (prefill := self.prefill) is None:
            return TransferPlan(sources, num_reused_tokens=self.num_reused_tokens)
        return TransferPlan(
            sources,
            prefill.target.url,
            prefill.plan.sources,
            self.num_reused_tokens,
            self.prefill_seconds,
        )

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
