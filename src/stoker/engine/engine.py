"""The step: schedule, draft, run the model, sample."""

import time
from dataclasses import dataclass

from stoker.backends.base import Backend, Chunk, StepBatch
from stoker.backends.logits import Logits, LogprobsQuery, RowLogprobs
from stoker.backends.sampling import NO_TOKEN
from stoker.engine.kv_cache.connectors.disk.tier import DiskTier
from stoker.engine.limits import SchedulerLimits
from stoker.engine.pacing import FULL_STEPS, Pacer
from stoker.engine.sampler import prepare_draw, prepare_edit
from stoker.engine.scheduler import Scheduler, Work
from stoker.engine.sequence import Sequence
from stoker.engine.speculation.ngram import Lookup, StepCosts
from stoker.protocol.outputs import FinishReason

_POLL_SECONDS = 0.0005  # while every sequence waits for its grammar


@dataclass(slots=True)
class Update:
    """What a step gave one sequence. A finished or failed sequence has left the engine."""

    sequence: Sequence
    token_ids: list[int]
    scores: list[RowLogprobs]  # one for each token, if logprobs were asked for
    finish_reason: FinishReason | None = None
    failed: bool = False  # its logits held no token to draw


class Engine:
    """Not thread-safe: one thread adds, removes and steps."""

    def __init__(
        self,
        backend: Backend,
        limits: SchedulerLimits,
        speculate: bool = False,
        disk: DiskTier | None = None,
    ) -> None:
        self.backend = backend
        self._speculate = speculate and not limits.num_blocks.state  # which cannot be rolled back
        self._costs = StepCosts()
        self.scheduler = Scheduler(limits, backend, disk)
        self.pacer: Pacer | None = None  # set by a server, where requests can arrive during a step

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def reset(self) -> None:
        """Forgets every sequence and all that is cached in memory."""
        self.scheduler = Scheduler(self.scheduler.limits, self.backend, self.scheduler.cache.disk)

    def step(self) -> list[Update]:
        pace = self.pacer.pace(self.scheduler.groups) if self.pacer else FULL_STEPS
        work = self.scheduler.schedule(pace)
        if not work:
            time.sleep(_POLL_SECONDS)
            return []
        started_at = time.perf_counter()
        is_decoding = all(item.sequence.num_pending == 1 for item in work)
        drafts = self._draft(work, pace != FULL_STEPS) if self._speculate and is_decoding else {}
        chunks = [self._chunk(item, drafts.get(item.sequence, [])) for item in work]
        batch = StepBatch.from_chunks(chunks)
        logits = self.backend.forward(batch)

        ready: list[tuple[Sequence, int, list[int]]] = []  # with its next token's row, and draft
        end_row = 0
        for (sequence, num_tokens), chunk in zip(work, chunks, strict=True):
            start_row, end_row = end_row, end_row + chunk.num_wanted
            if sequence.prompt_scores is not None and sequence.is_scoring:
                sequence.prompt_scores += score_prompt(sequence, logits, range(start_row, end_row))
            self.scheduler.advance(sequence, num_tokens)
            if not sequence.num_pending:
                draft = drafts.get(sequence, [])
                ready.append((sequence, end_row - 1 - len(draft), draft))
        updates = self._sample(logits, ready)

        num_generated = sum(len(update.token_ids) for update in updates) if is_decoding else None
        seconds = time.perf_counter() - started_at
        self._costs.record(seconds, len(batch.token_ids), num_generated)
        if self.pacer:
            self.pacer.record(seconds, batch.positions)
        return updates

    def _draft(self, work: list[Work], is_paced: bool) -> dict[Sequence, list[int]]:
        min_chance = self._costs.min_chance(len(work))
        budget = self.scheduler.limits.max_num_batched_tokens - len(work)
        drafts = {}
        for sequence, _ in work if min_chance < 1 else ():
            if is_paced and not sequence.group.is_short:
                continue
            sequence.lookup = sequence.lookup or Lookup()
            draft = sequence.lookup.draft(sequence.token_ids, min_chance)
            if draft and sequence.guide is not None:
                draft = sequence.guide.allowed_prefix(draft)
            if draft:
                wanted = min(len(draft), budget, sequence.max_tokens - sequence.num_generated - 1)
                if wanted > 0 and (count := self.scheduler.make_room(sequence, wanted)):
                    drafts[sequence] = draft[:count]
                    budget -= count
        return drafts

    def _chunk(self, work: Work, draft: list[int]) -> Chunk:
        sequence = work.sequence
        start, end = sequence.num_computed, sequence.num_computed + work.num_tokens
        num_wanted = max(end - max(start, sequence.first_wanted), 0) + len(draft)
        return self.scheduler.cache.chunk(
            sequence, sequence.token_ids[start:end] + draft, num_wanted
        )

    def _sample(self, logits: Logits, ready: list[tuple[Sequence, int, list[int]]]) -> list[Update]:
        draws, edits = [], []
        for sequence, row, draft in ready:
            masks = sequence.guide.masks(draft) if sequence.guide else [None] * (len(draft) + 1)
            for count, mask in enumerate(masks):
                draws.append(prepare_draw(sequence, row + count, count))
                if edit := prepare_edit(sequence, row + count, draft[:count], mask):
                    edits.append(edit)
        tokens = logits.sample(draws, edits)
        updates = []
        wanted: list[tuple[list[RowLogprobs], LogprobsQuery]] = []
        end = 0
        for sequence, row, draft in ready:
            start, end = end, end + 1 + len(draft)
            update = self._accept(sequence, tokens[start:end], draft)
            if (num_top := sequence.params.logprobs) is not None:
                for at, token in enumerate(update.token_ids, row):
                    wanted.append((update.scores, LogprobsQuery(at, token, num_top)))
            if update.finish_reason or update.failed:
                self.scheduler.remove(sequence)
            updates.append(update)
        if wanted:
            found = logits.logprobs([query for _, query in wanted])
            for (scores, _), score in zip(wanted, found, strict=True):
                scores.append(score)
        return updates

    def _accept(self, sequence: Sequence, tokens: list[int], draft: list[int]) -> Update:
        """Each token was drawn supposing that the draft was right up to it."""
        update = Update(sequence, [], [])
        for count, token in enumerate(tokens):
            update.failed = token == NO_TOKEN
            if update.failed:
                break
            if sequence.max_tokens:
                sequence.token_ids.append(token)
                update.token_ids.append(token)
            if update.token_ids and (
                token in sequence.stop_token_ids
                or (sequence.guide and sequence.guide.advance(token))
            ):
                update.finish_reason = "stop"
            elif sequence.num_generated >= sequence.max_tokens:
                update.finish_reason = "length"
            if update.finish_reason or count == len(draft) or token != draft[count]:
                break
            self.scheduler.advance(sequence, 1)
            self.scheduler.counters.accepted_tokens += 1
        return update


def score_prompt(sequence: Sequence, logits: Logits, rows: range) -> list[RowLogprobs]:
    """The scores that it lacks, as far as the rows go. Each scores the token that follows it."""
    first = len(sequence.prompt_scores or ()) + 1
    following = sequence.prompt.token_ids[first : first + len(rows)]
    num_top = sequence.params.prompt_logprobs or 0
    queries = [LogprobsQuery(*pair, num_top) for pair in zip(rows, following, strict=False)]
    return logits.logprobs(queries) if queries else []
