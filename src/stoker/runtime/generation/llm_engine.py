"""The engine between its input processor and output processors: requests in, deltas out."""

import logging
from collections.abc import Collection, Generator, Iterable, Mapping

from stoker.engine.adapters import Adapter
from stoker.engine.engine import Engine
from stoker.engine.sequence import Sequence
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.outputs import Delta
from stoker.protocol.request import GenerationRequest
from stoker.runtime.generation.adapters import AdapterReader
from stoker.runtime.generation.input_processor import InputProcessor
from stoker.runtime.generation.output_processor import OutputProcessor

logger = logging.getLogger(__name__)

Outcome = Delta | StokerError


class LLMEngine:
    """One thread adds, aborts and steps; any thread may use `input_processor`."""

    def __init__(
        self,
        engine: Engine,
        input_processor: InputProcessor,
        adapter_reader: AdapterReader,
        own_adapter: Adapter | None = None,
    ) -> None:
        """`own_adapter` was given as the model, so it answers whenever no other is asked for."""
        self.engine = engine
        self.input_processor = input_processor
        self.adapter_reader = adapter_reader
        self.own_adapter = own_adapter
        self._choices: dict[Sequence, OutputProcessor] = {}

    @property
    def is_busy(self) -> bool:
        return self.engine.is_busy

    def prepare(
        self, requests: Collection[GenerationRequest], adapters: Mapping[int, Adapter]
    ) -> dict[OutputProcessor, int]:
        """Each choice, with its request's number. Any thread may call it."""
        numbers: dict[OutputProcessor, int] = {}
        for number, request in enumerate(requests):
            adapter = adapters.get(number, self.own_adapter)
            try:
                numbers |= dict.fromkeys(self.input_processor.prepare(request, adapter), number)
            except RequestError as error:
                raise error.in_batch(number, len(requests)) from None
        return numbers

    def add_request(self, choices: Collection[OutputProcessor]) -> None:
        self._choices |= {choice.sequence: choice for choice in choices}
        self.engine.add_request(choice.sequence for choice in choices)

    def abort(self, choices: Iterable[OutputProcessor]) -> list[OutputProcessor]:
        """Returns those that were still unfinished."""
        unfinished = [choice for choice in choices if self._choices.pop(choice.sequence, None)]
        self.engine.abort(choice.sequence for choice in unfinished)
        return unfinished

    def reset(self) -> None:
        self._choices.clear()
        self.engine.reset()

    def close(self) -> None:
        self.engine.close()

    def run(
        self, requests: Collection[GenerationRequest], adapters: Mapping[int, Adapter] = {}
    ) -> Generator[tuple[int, Delta], None, None]:
        """Steps on the caller's thread, and yields each delta with its request's number.

        `adapters` are by that number too. Nothing starts unless every request is valid. Closing it
        aborts what is unfinished.
        """
        numbers = self.prepare(requests, adapters)
        try:
            self.add_request(numbers)
            while self.engine.is_busy:
                for choice, outcome in self.step():
                    if not isinstance(outcome, Delta):
                        raise outcome
                    yield numbers[choice], outcome
        except GeneratorExit:  # between steps, so the prefix cache can stay
            self.abort(numbers)
            raise
        finally:
            # Ctrl-C can land in the middle of a step's bookkeeping, so none of it is trusted.
            if self._choices or self.engine.is_busy:
                self.reset()

    def step(self) -> list[tuple[OutputProcessor, Outcome]]:
        outcomes: list[tuple[OutputProcessor, Outcome]] = []
        for output in self.engine.step():
            choice = self._choices[output.sequence]
            if output.failed or output.finish_reason:
                del self._choices[output.sequence]
            if output.error:
                outcomes.append((choice, output.error))
                continue
            if output.failed and (cause := _grammar_failure(output.sequence)):
                logger.warning("An answer is cut off, since its grammar cannot go on: %s", cause)
                output.finish_reason = "length"
            elif output.failed:
                cause = "the model's logits are not finite, or every token is ruled out"
                outcomes.append((choice, StokerError(f"no token can be sampled: {cause}")))
                continue
            delta = choice.process(output)
            if delta.finish_reason:
                self.abort([choice])
            outcomes.append((choice, delta))
        for sequence in self.engine.running:
            if sequence.prompt_logprobs:
                self._choices[sequence].prompt.catch_up(sequence.prompt_logprobs)
        return outcomes


def _grammar_failure(sequence: Sequence) -> str | None:
    """None if the grammar is not at fault. llguidance's own message would quote the answer."""
    if sequence.grammar is None:
        return None
    if sequence.grammar.failure:
        return "it has passed llguidance's limits, or allows no token"
    if sequence.num_generated < sequence.params.min_tokens:
        return "min_tokens rules out all that it allows"
    return None
