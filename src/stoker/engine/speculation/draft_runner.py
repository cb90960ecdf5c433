"""Runs a draft model, or an MTP head, on a KV cache of its own.

Each sequence has a shadow there, which shares its tokens, and prefixes with other shadows. A draft
model computes it only when drafts are wanted, so it costs a busy server nothing. An MTP head has
to follow every sequence, since the hidden states that it reads are not kept.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from stoker.backends.base import Backend, Chunk, HiddenStateBackend, StepBatch
from stoker.backends.logits import Logits
from stoker.engine.kv_cache.manager import KVCacheManager
from stoker.engine.kv_cache.prefix_cache import CacheHit
from stoker.engine.limits import SchedulerLimits
from stoker.engine.sequence import Sequence
from stoker.engine.speculation.proposer import Computed
from stoker.protocol.arrays import Floats
from stoker.protocol.kv_events.events import CacheGroup

_MAX_PENDING_ROWS = 64  # hidden states that a sequence keeps before the head takes them in


class DraftRunner:
    def __init__(
        self, backend: Backend, limits: SchedulerLimits, vocab_size: int, max_len: int
    ) -> None:
        self.vocab_size = vocab_size
        self.max_step_tokens = limits.max_num_batched_tokens
        self._backend = backend
        self._max_len = max_len
        self._cache = KVCacheManager(limits, backend, None)
        self._states = self._cache.pools.get(CacheGroup.STATE)
        self._shadows: dict[Sequence, Sequence] = {}
        self._spare_states: dict[Sequence, int] = {}  # copies, which drafted tokens may spoil

    def lag(self, sequence: Sequence) -> int | None:
        """Its tokens that are not computed here. None if it has no room, or has to wait."""
        shadow = self._shadow(sequence) if len(sequence.token_ids) < self._max_len else None
        return None if shadow is None else shadow.num_pending

    def catch_up(self, counts: dict[Sequence, int]) -> tuple[list[Sequence], Logits | None]:
        """Computes up to so many tokens of each, in one step.

        Returns those that now have no lag, and for each a row of logits for its next token.
        """
        chunks = {}
        for sequence, count in counts.items():
            shadow = self._shadows[sequence]
            start = shadow.num_computed
            end = self._cache.chunk_end(shadow, start + count)
            if (end := min(end, self._cache.extend(shadow, end))) > start:
                is_last = end == len(shadow.token_ids)
                chunks[sequence] = self._cache.chunk(shadow, shadow.token_ids[start:end], is_last)
        logits = self._forward(chunks, is_drafted=False)
        for sequence, chunk in chunks.items():
            self._cache.advance(self._shadows[sequence], len(chunk.token_ids))
        return [sequence for sequence, chunk in chunks.items() if chunk.num_wanted], logits

    def go_on(self, drafts: dict[Sequence, list[int]]) -> tuple[list[Sequence], Logits | None]:
        """Computes the last token of each draft, for now. Returns as `catch_up` does."""
        chunks = {}
        for sequence, draft in drafts.items():
            shadow = self._shadows[sequence]
            end = shadow.num_computed + len(draft)
            if end > min(self._cache.extend(shadow, end), self._max_len):
                continue
            if (state := self._spare_state(shadow)) is not None:
                whole = self._cache.chunk(shadow, draft, 1)
                chunks[sequence] = whole._replace(
                    token_ids=draft[-1:],
                    past_len=end - 1,
                    state_id=state,
                    earlier_ids=[*whole.earlier_ids, *draft[:-1]],
                )
        return list(chunks), self._forward(chunks, is_drafted=True)

    def end_drafts(self) -> None:
        if self._states:
            self._states.release(list(self._spare_states.values()))
        self._spare_states.clear()

    def observe(self, computed: Iterable[Computed]) -> None:
        """As `Proposer.observe`."""

    def release(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._cache.release(shadow)

    def _shadow(self, sequence: Sequence) -> Sequence | None:
        if sequence not in self._shadows:
            shadow = Sequence(sequence.prompt)
            shadow.token_ids = sequence.token_ids
            hit = self._cache.prefix_cache.find(shadow)
            if self._is_being_computed(hit) or not self._cache.fits(shadow, hit):
                return None
            self._cache.admit(shadow, hit)
            self._shadows[sequence] = shadow
        return self._shadows[sequence]

    def _is_being_computed(self, hit: CacheHit) -> bool:
        """Whether another shadow has yet to compute the next block, which can then be shared."""
        size, index = self._backend.block_size, hit.num_matched
        return hit.first_miss is not None and any(
            each.num_computed < (index + 1) * size < len(each.token_ids)
            and each.block_hash(index, size) == hit.first_miss
            for each in self._shadows.values()
        )

    def _spare_state(self, shadow: Sequence) -> int | None:
        if self._states is None:
            return 0
        if shadow not in self._spare_states and self._states.num_free:
            (self._spare_states[shadow],) = self._states.allocate(1)
            self._backend.copy_state(shadow.state_id, self._spare_states[shadow])
        return self._spare_states.get(shadow)

    def _forward(self, chunks: dict[Sequence, Chunk], is_drafted: bool) -> Logits | None:
        if not chunks:
            return None
        batch = StepBatch.from_chunks(chunks.values())
        batch.token_ids[batch.token_ids >= self.vocab_size] = 0  # models pad their tables unequally
        return self._backend.forward(batch)


@dataclass
class _HiddenStates:
    """The model's, for the positions up to `end` that the head has yet to take in."""

    end: int = 0
    rows: list[Floats] = field(default_factory=list)


class MtpRunner(DraftRunner):
    """An MTP head reads each token with the model's hidden state of the token before it.

    Where there is none, it reads zeros: at the first token, and where the model's cache spared it
    tokens that the head's cache lacks. That can only make drafts worse.
    """

    def __init__(
        self,
        target: HiddenStateBackend,
        head: HiddenStateBackend,
        limits: SchedulerLimits,
        vocab_size: int,
        max_len: int,
    ) -> None:
        super().__init__(head, limits, vocab_size, max_len)
        self._target, self._head = target, head
        self._pending: dict[Sequence, _HiddenStates] = {}
        self._own: dict[Sequence, Floats] = {}  # the head's latest, which a draft goes on from

    def observe(self, computed: Iterable[Computed]) -> None:
        due = []
        for sequence, position, rows in computed:
            pending = self._pending.setdefault(sequence, _HiddenStates())
            pending.rows += list(self._target.hidden_outputs[rows.start : rows.stop].copy())
            pending.end = position + len(rows)
            if len(pending.rows) >= _MAX_PENDING_ROWS:
                due.append(sequence)
        for sequence in due:
            pending = self._pending[sequence]
            # The last token is left for the draft, which needs its logits.
            end = min(pending.end, len(sequence.token_ids) - 1)
            for _ in range(len(pending.rows) // self.max_step_tokens + 2):
                if (shadow := self._shadow(sequence)) and shadow.num_computed < end:
                    self.catch_up({sequence: min(end - shadow.num_computed, self.max_step_tokens)})
            del pending.rows[:-2]

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._pending.pop(sequence, None)

    def end_drafts(self) -> None:
        super().end_drafts()
        self._own.clear()

    def _forward(self, chunks: dict[Sequence, Chunk], is_drafted: bool) -> Logits | None:
        inputs = iter(self._head.hidden_inputs)
        for sequence, chunk in chunks.items():
            pending = self._pending.get(sequence, _HiddenStates())
            first = chunk.past_len - 1 - (pending.end - len(pending.rows))
            for at in range(first, first + len(chunk.token_ids)):
                known = pending.rows[at] if 0 <= at < len(pending.rows) else np.float32(0)
                next(inputs)[:] = self._own[sequence] if is_drafted else known
            if not is_drafted:
                del pending.rows[: max(first + len(chunk.token_ids), 0)]
        logits = super()._forward(chunks, is_drafted)
        wanted = [sequence for sequence, chunk in chunks.items() if chunk.num_wanted]
        self._own.update(zip(wanted, self._head.hidden_outputs[: len(wanted)].copy(), strict=True))
        return logits
