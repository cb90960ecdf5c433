"""The engine, for token ids: `add_request`, `abort`, `step` and `stats`.

A step reads: schedule, draft, run the model, sample. A pooling sequence takes hidden states in
place of sampling. Last, the vision tower does whatever work the schedule has granted it.
"""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stoker.backends.base import (
    AdapterSlots,
    Backend,
    BackendCounters,
    Chunk,
    StateRollback,
    StepBatch,
)
from stoker.engine.image_encoder import ImageEncoder
from stoker.engine.kv_cache.changes import BlockChange
from stoker.engine.kv_cache.connectors.base import ConnectorStats, KVConnector, KVSource
from stoker.engine.kv_cache.exchange import BlockExchange
from stoker.engine.limits import SchedulerLimits
from stoker.engine.pacing import FULL_STEPS, Pace, Pacer
from stoker.engine.sampler import EngineOutput, NextToken, prompt_logprobs, sample
from stoker.engine.scheduler import Scheduled, Scheduler, SchedulerCounters
from stoker.engine.sequence import Sequence
from stoker.engine.speculation.proposer import Computed, Proposer, StepCosts
from stoker.protocol.arrays import Floats

_POLL_SECONDS = 0.0005  # while every sequence waits for its grammar, its blocks or its pixels


class EngineStats(NamedTuple):
    num_running: int  # sequences
    num_waiting: int
    kv_cache_usage: float  # the share of blocks that running sequences hold
    scheduler: SchedulerCounters
    backend: BackendCounters
    connector: ConnectorStats | None
    num_encoded_tiles: int | None = None  # by the vision tower, if there is one


class Engine:
    """One thread adds, aborts and steps. Any thread may ask for `stats`."""

    def __init__(
        self,
        backend: Backend,
        limits: SchedulerLimits,
        proposer: Proposer | None = None,
        connector: KVConnector | None = None,
        encoder: ImageEncoder | None = None,
    ) -> None:
        self.backend = backend
        self.limits = limits
        self.connector = connector
        self._encoder = encoder
        self._peers: KVSource | None = None
        self.pacer: Pacer | None = None  # set by a server, where requests can arrive during a step
        has_state = bool(limits.num_blocks.state)
        self._rollback = backend if has_state and isinstance(backend, StateRollback) else None
        self._proposer = None if has_state and self._rollback is None else proposer
        self._costs = StepCosts()
        self._in_slot: dict[int, str] = {}  # the digests of the adapters that the back end holds
        self.scheduler = self._new_scheduler()

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def running(self) -> Iterable[Sequence]:
        return self.scheduler.running

    def add_request(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.add(sequence)

    def abort(self, sequences: Iterable[Sequence]) -> None:
        """They must be unfinished. What they computed stays cached, and they may be added again."""
        for sequence in sequences:
            self.scheduler.remove(sequence)

    def reset(self) -> None:
        """Forgets every sequence and all that the model has cached in memory."""
        for owner in filter(None, [self._proposer, self._encoder]):
            for sequence in self.scheduler.running:
                owner.release(sequence)
        self.scheduler = self._new_scheduler()

    def share_cache(self, peers: KVSource) -> BlockExchange:
        """Lets it load other workers' blocks, and them its own. It is reset, for the last time."""
        self._peers = peers
        self.reset()
        return BlockExchange(self.scheduler.cache.pools, self.backend, self.connector)

    def close(self) -> None:
        """After its last step. Ends the threads and the locks of its parts, which may take time."""
        for part in filter(None, [self.connector, self._encoder]):
            part.close()

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            len(scheduler.running),
            len(scheduler.waiting),
            scheduler.cache.usage,
            scheduler.counters,
            self.backend.counters(),
            self.connector.stats() if self.connector else None,
            self._encoder.num_encoded if self._encoder else None,
        )

    def take_cache_changes(self) -> list[BlockChange]:
        """Blocks stored and evicted since the last call. None are kept before the first."""
        return self.scheduler.cache.take_changes()

    def cache_snapshot(self) -> list[BlockChange]:
        return self.scheduler.cache.snapshot()

    def step(self) -> list[EngineOutput]:
        pace = self.pacer.pace(self.scheduler.groups) if self.pacer else FULL_STEPS
        scheduled = self.scheduler.schedule(pace)
        outputs = self._run(scheduled, pace) if scheduled else []
        if self._encoder and self._encoder.has_budget:
            if failure := self._encoder.work():
                self.scheduler.remove(failure[0])
                outputs.append(EngineOutput(failure[0], failed=True, error=failure[1]))
        elif not scheduled:
            time.sleep(_POLL_SECONDS)
        return outputs

    def _run(self, scheduled: list[Scheduled], pace: Pace) -> list[EngineOutput]:
        self._fill_slots(scheduled)
        drafting_at = time.perf_counter()
        is_decoding = all(each.sequence.is_decoding for each in scheduled)
        drafts = self._draft(scheduled, pace != FULL_STEPS) if is_decoding else {}
        started_at = time.perf_counter()
        chunks = [self._chunk(each, drafts.get(each.sequence, [])) for each in scheduled]
        batch = StepBatch.from_chunks(chunks)
        logits = self.backend.forward(batch)

        outputs: list[EngineOutput] = []
        due: list[NextToken] = []
        rows, hidden = range(0), None
        for (sequence, num_tokens), chunk in zip(scheduled, chunks, strict=True):
            rows = range(rows.stop, rows.stop + chunk.num_wanted)
            if sequence.prompt_logprobs is not None and sequence.needs_prompt_logprobs:
                sequence.prompt_logprobs += prompt_logprobs(sequence, logits, rows)
            self.scheduler.advance(sequence, num_tokens)
            if sequence.pooling is not None:
                hidden = logits.to_array() if hidden is None else hidden
                outputs += _pooled(sequence, hidden[rows.start : rows.stop])
            elif not sequence.num_pending:
                draft = drafts.get(sequence, [])
                due.append(NextToken(sequence, rows.stop - 1 - len(draft), draft))
        if due:
            outputs += sample(logits, due)
        if drafts:
            self._accept_drafts(scheduled, outputs)
        if self._proposer:
            self._proposer.observe(_computed(scheduled, chunks))
        for output in outputs:
            if output.finish_reason or output.failed:
                self.scheduler.remove(output.sequence)

        num_generated = sum(len(output.token_ids) for output in outputs) if is_decoding else None
        seconds = time.perf_counter() - started_at
        self._costs.record(seconds, len(batch.token_ids), num_generated, started_at - drafting_at)
        if self.pacer:
            self.pacer.record(seconds, batch.positions)
        return outputs

    def _new_scheduler(self) -> Scheduler:
        on_release = self._proposer.release if self._proposer else None
        return Scheduler(
            self.limits, self.backend, self.connector, on_release, self._encoder, self._peers
        )

    def _fill_slots(self, scheduled: list[Scheduled]) -> None:
        for adapter in filter(None, (sequence.adapter for sequence, _ in scheduled)):
            slot = self.scheduler.slots.slot_of(adapter)
            if self._in_slot.get(slot) != adapter.digest:
                assert isinstance(self.backend, AdapterSlots)
                self._in_slot.pop(slot, None)  # Ctrl-C may leave it with parts of both
                self.backend.set_adapter(slot, adapter.changes)
                self._in_slot[slot] = adapter.digest

    def _draft(self, scheduled: list[Scheduled], is_paced: bool) -> dict[Sequence, list[int]]:
        most = self.limits.max_drafting_seqs
        if self._proposer is None or (most is not None and len(scheduled) > most):
            return {}
        if not (costs := self._costs.for_drafts(len(scheduled), self.limits.max_draft_tokens)):
            return {}
        sequences = [each for each, _ in scheduled if each.group.is_short or not is_paced]
        budget = self.limits.max_num_batched_tokens - len(scheduled)
        drafts = {}
        proposals = self._proposer.propose(sequences, costs)
        for sequence, draft in zip(sequences, proposals, strict=True):
            if draft and sequence.grammar is not None:
                draft = sequence.grammar.allowed_prefix(draft)
            wanted = min(len(draft), budget, sequence.max_tokens - sequence.num_generated - 1)
            if wanted > 0 and (count := self.scheduler.make_room(sequence, wanted)):
                drafts[sequence] = draft[:count]
                budget -= count
        return drafts

    def _accept_drafts(self, scheduled: list[Scheduled], outputs: list[EngineOutput]) -> None:
        counts = {each.sequence: max(len(each.token_ids) - 1 + each.failed, 0) for each in outputs}
        if self._rollback:
            self._rollback.accept_drafts([counts[sequence] for sequence, _ in scheduled])
        for sequence, count in counts.items():
            self.scheduler.accept_draft(sequence, count)

    def _chunk(self, scheduled: Scheduled, draft: list[int]) -> Chunk:
        sequence = scheduled.sequence
        start, end = sequence.num_computed, sequence.num_computed + scheduled.num_tokens
        first = max(start, sequence.first_wanted)
        token_ids = sequence.token_ids[start:end] + draft
        if (pooling := sequence.pooling) is None:
            chunk = self.scheduler.cache.chunk(
                sequence, token_ids, max(end - first, 0) + len(draft)
            )
            if images := sequence.images:
                chunk = images.fill(chunk, sequence.tile_outputs)
            if adapter := sequence.adapter:
                chunk = chunk._replace(adapter_slot=self.scheduler.slots.slot_of(adapter))
            return chunk._replace(num_drafted=len(draft)) if draft and self._rollback else chunk
        num_wanted = max(min(end, pooling.positions.stop) - first, 0)
        segments = None if pooling.segment_ids is None else pooling.segment_ids[start:end].tolist()
        chunk = self.scheduler.cache.chunk(sequence, token_ids, num_wanted)
        return chunk._replace(first_wanted=first - start, segment_ids=segments)


def _computed(scheduled: list[Scheduled], chunks: list[Chunk]) -> Iterator[Computed]:
    row = 0
    for (sequence, _), chunk in zip(scheduled, chunks, strict=True):
        count = sequence.num_computed - chunk.past_len
        yield Computed(sequence, chunk.past_len, range(row, row + count))
        row += len(chunk.token_ids)


def _pooled(sequence: Sequence, hidden_states: Floats) -> list[EngineOutput]:
    """Keeps a chunk's hidden states, and after the last chunk returns those of all."""
    assert sequence.pooling is not None
    kept = sequence.pooling.hidden_states
    if sequence.num_pending:
        kept.append(hidden_states.copy())  # the next step overwrites the back end's
        return []
    hidden_states = np.concatenate([*kept, hidden_states])
    return [EngineOutput(sequence, finish_reason="stop", hidden_states=hidden_states)]
