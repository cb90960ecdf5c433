"""The engine, speaking text."""

import logging
from collections.abc import Collection, Generator, Iterable

from stoker.engine.engine import Engine
from stoker.engine.sequence import Sequence
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.outputs import Delta
from stoker.protocol.request import GenerationRequest
from stoker.runtime.generation.input_processor import InputProcessor
from stoker.runtime.generation.output_processor import OutputProcessor

logger = logging.getLogger(__name__)

Outcome = Delta | StokerError


class LLMEngine:
    """One thread adds, cancels and steps; any thread may use `admission`."""

    def __init__(self, engine: Engine, admission: InputProcessor) -> None:
        self.engine = engine
        self.admission = admission
        self._choices: dict[Sequence, OutputProcessor] = {}

    def add(self, choices: Iterable[OutputProcessor]) -> None:
        for choice in choices:
            self._choices[choice.sequence] = choice
            self.engine.scheduler.add(choice.sequence)

    def cancel(self, choices: Iterable[OutputProcessor]) -> list[OutputProcessor]:
        """Returns those that were still unfinished."""
        unfinished = [choice for choice in choices if self._choices.pop(choice.sequence, None)]
        for choice in unfinished:
            self.engine.scheduler.remove(choice.sequence)
        return unfinished

    def run(
        self, requests: Collection[GenerationRequest]
    ) -> Generator[tuple[int, Delta], None, None]:
        """Steps on the caller's thread, and yields each delta with its request's number.

        Nothing starts unless every request is valid. Closing it cancels what is unfinished.
        """
        numbers: dict[OutputProcessor, int] = {}
        for number, request in enumerate(requests):
            try:
                numbers |= dict.fromkeys(self.admission.prepare(request), number)
            except RequestError as error:
                raise error.in_batch(number, len(requests)) from None
        try:
            self.add(numbers)
            while self.engine.is_busy:
                for choice, outcome in self.step():
                    if not isinstance(outcome, Delta):
                        raise outcome
                    yield numbers[choice], outcome
        finally:
            # Ctrl-C can land in the middle of a step's bookkeeping, so none of it is trusted.
            if self._choices or self.engine.is_busy:
                self._choices.clear()
                self.engine.reset()

    def step(self) -> list[tuple[OutputProcessor, Outcome]]:
        outcomes: list[tuple[OutputProcessor, Outcome]] = []
        for update in self.engine.step():
            choice = self._choices[update.sequence]
            if update.failed or update.finish_reason:
                del self._choices[update.sequence]
            if update.failed and (cause := _grammar_failure(update.sequence)):
                logger.warning("An answer is cut off, since its grammar cannot go on: %s", cause)
                update.finish_reason = "length"
            elif update.failed:
                cause = "the model's logits are not finite, or every token is ruled out"
                outcomes.append((choice, StokerError(f"no token can be sampled: {cause}")))
                continue
            delta = choice.absorb(update)
            if delta.finish_reason:
                self.cancel([choice])
            outcomes.append((choice, delta))
        for sequence in self.engine.scheduler.running:
            if sequence.prompt_scores:
                self._choices[sequence].prompt.catch_up(sequence.prompt_scores)
        return outcomes


def _grammar_failure(sequence: Sequence) -> str | None:
    """In our words, since llguidance's quote the answer. None if the grammar is not at fault."""
    if sequence.guide is None:
        return None
    if sequence.guide.failure:
        return "it has passed llguidance's limits, or allows no token"
    if sequence.num_generated < sequence.params.min_tokens:
        return "min_tokens rules out all that it allows"
    return None
