"""The step: schedule, run the model, sample."""

from dataclasses import dataclass

from stoker.core.arrays import Floats
from stoker.core.backend import Backend, Chunk, StepBatch
from stoker.core.draw import NO_TOKEN, draw_tokens
from stoker.core.outputs import FinishReason
from stoker.engine.sampler import prepare_draw, score
from stoker.engine.scheduler import Scheduler, SchedulerLimits, Work
from stoker.engine.sequence import Score, Sequence


@dataclass(slots=True)
class Update:
    """What a step gave one sequence. A finished or failed sequence has left the engine."""

    sequence: Sequence
    token_ids: list[int]
    scores: list[Score]  # one for each token, if logprobs were asked for
    finish_reason: FinishReason | None = None
    failed: bool = False  # its logits held no token to draw


class Engine:
    """Not thread-safe: one thread adds, removes and steps."""

    def __init__(self, backend: Backend, limits: SchedulerLimits) -> None:
        self._backend = backend
        self.scheduler = Scheduler(limits)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def reset(self) -> None:
        """Forgets every sequence and all that is cached."""
        self.scheduler = Scheduler(self.scheduler.limits)

    def step(self) -> list[Update]:
        work = self.scheduler.schedule()
        if not work:
            return []
        chunks = [self._chunk(item) for item in work]
        logits = self._backend.forward(StepBatch.from_chunks(chunks))

        ready: list[tuple[Sequence, int]] = []  # with the row that gives its next token
        end_row = 0
        for (sequence, num_tokens), chunk in zip(work, chunks, strict=True):
            start_row, end_row = end_row, end_row + chunk.num_wanted
            if sequence.prompt_scores is not None:
                _score_prompt(sequence, sequence.prompt_scores, logits[start_row:end_row])
            self.scheduler.advance(sequence, num_tokens)
            if not sequence.num_pending:
                ready.append((sequence, end_row - 1))

        updates = _sample(logits, ready)
        for update in updates:
            if update.finish_reason or update.failed:
                self.scheduler.remove(update.sequence)
        return updates

    def _chunk(self, work: Work) -> Chunk:
        sequence = work.sequence
        start, end = sequence.num_computed, sequence.num_computed + work.num_tokens
        return Chunk(
            sequence.token_ids[start:end],
            start,
            sequence.block_ids[: self.scheduler.blocks_for(end)],
            max(end - max(start, sequence.first_wanted), 0),
        )


def _score_prompt(sequence: Sequence, scores: list[Score], rows: Floats) -> None:
    """Each row scores the prompt token that follows it."""
    following = sequence.token_ids[len(scores) + 1 : sequence.num_prompt_tokens]
    num_top = sequence.params.prompt_logprobs or 0
    scores += (score(row, token, num_top) for row, token in zip(rows, following, strict=False))


def _sample(logits: Floats, ready: list[tuple[Sequence, int]]) -> list[Update]:
    unedited = {row: logits[row].copy() for seq, row in ready if seq.params.logprobs is not None}
    tokens = draw_tokens(logits, [prepare_draw(logits, row, sequence) for sequence, row in ready])
    updates = []
    for (sequence, row), token in zip(ready, tokens, strict=True):
        update = Update(sequence, [], [], failed=token == NO_TOKEN)
        updates.append(update)
        if sequence.max_tokens and not update.failed:
            sequence.token_ids.append(token)
            update.token_ids.append(token)
            if sequence.params.logprobs is not None:
                update.scores.append(score(unedited[row], token, sequence.params.logprobs))
        if update.token_ids and token in sequence.stop_token_ids:
            update.finish_reason = "stop"
        elif sequence.num_generated >= sequence.max_tokens:
            update.finish_reason = "length"
    return updates
