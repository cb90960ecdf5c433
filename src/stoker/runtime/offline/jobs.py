"""A job is a call's work for the engine, and what makes results of its outcomes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from stoker.engine.adapters import Adapter
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import RequestError
from stoker.protocol.outputs import Delta, join_deltas
from stoker.protocol.pooling import PoolingRequest
from stoker.protocol.request import GenerationRequest, Prompt, TextPrompt, TokenPrompt
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.offline.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    completion_output,
    empty_output,
)
from stoker.runtime.offline.stepper import Call
from stoker.runtime.pooling.worker import PoolingModel, pooling_sequences

R = TypeVar("R")


class Job(ABC, Generic[R]):
    """Making one checks all of its prompts, and starts nothing."""

    def __init__(self, numbers: dict[Any, int]) -> None:
        self.call: Call[Any] = Call(numbers)
        self.num_unfinished = len(numbers)

    @abstractmethod
    def take(self) -> tuple[int, R] | None:
        """Reads the call's next outcome. Returns the result that it completes, with its number."""


class GenerationJob(Job[RequestOutput]):
    """A result for each request."""

    def __init__(
        self,
        engine: LLMEngine,
        requests: Sequence[GenerationRequest],
        adapters: Mapping[int, Adapter],
    ) -> None:
        super().__init__(engine.prepare(requests, adapters))
        self._requests = requests
        self._deltas: dict[int, list[Delta]] = {number: [] for number in range(len(requests))}
        self._num_running = [request.num_choices for request in requests]

    def take(self) -> tuple[int, RequestOutput] | None:
        number, delta = self._next_delta()
        self._deltas[number].append(delta)
        if self._num_running[number]:
            return None
        choices = join_deltas(self._deltas.pop(number))
        outputs = list(map(completion_output, choices))
        return number, replace(self._empty_output(number, choices[0]), outputs=outputs)

    def _next_delta(self) -> tuple[int, Delta]:
        number, delta = self.call.take()
        if delta.finish_reason:
            self.num_unfinished -= 1
            self._num_running[number] -= 1
        return number, delta

    def _empty_output(self, number: int, first: Delta) -> RequestOutput:
        assert first.prompt is not None
        return empty_output(self._requests[number].prompts[0], first.prompt)


class StreamJob(GenerationJob):
    """A result for each delta of one request."""

    def __init__(
        self,
        engine: LLMEngine,
        requests: Sequence[GenerationRequest],
        adapters: Mapping[int, Adapter],
    ) -> None:
        if len(requests) != 1:
            raise RequestError(f"a stream takes one prompt or conversation, not {len(requests)}")
        super().__init__(engine, requests, adapters)
        self._empty: RequestOutput | None = None
        self._logprobs: dict[int, float | None] = {}  # cumulative, by choice

    def take(self) -> tuple[int, RequestOutput]:
        number, delta = self._next_delta()
        self._empty = self._empty or self._empty_output(number, delta)
        piece = completion_output(delta, self._logprobs.get(delta.index))
        self._logprobs[delta.index] = piece.cumulative_logprob
        return number, replace(self._empty, outputs=[piece], finished=not self.num_unfinished)


class EmbeddingJob(Job[EmbeddingRequestOutput]):
    """Each prompt is a request of its own, so the limits on a request do not bound a call."""

    def __init__(self, model: PoolingModel, prompts: Sequence[Prompt], **settings: Any) -> None:
        """`settings` are fields of a PoolingRequest."""
        self._head = model.head
        self._request = PoolingRequest(inputs=[""], **settings)
        self._head.check(self._request)
        self._inputs = []
        for number, prompt in enumerate(prompts):
            try:
                request = replace(self._request, inputs=[_embedded(prompt)])
                self._inputs += model.input_processor.read(request)
            except RequestError as error:
                message = str(error).replace("input[0]", "the input")
                named = RequestError(message, error.param, error.code)
                raise named.in_batch(number, len(prompts)) from None
        super().__init__(pooling_sequences(self._inputs, self._head))

    def take(self) -> tuple[int, EmbeddingRequestOutput]:
        hidden_states: Floats
        number, hidden_states = self.call.take()
        self.num_unfinished -= 1
        own = self._inputs[number]
        pooled = self._head.finish([self._head.pool(own, hidden_states)], [own], self._request, "")
        vector = EmbeddingOutput(pooled.values[0].tolist())
        return number, EmbeddingRequestOutput(own.token_ids.tolist(), vector)


def _embedded(prompt: Prompt) -> Any:
    if isinstance(prompt, TokenPrompt):
        return [each.item() if hasattr(each, "item") else each for each in prompt.token_ids]
    if not isinstance(prompt, TextPrompt) or prompt.images:
        raise RequestError("images cannot be embedded")
    try:
        prompt.text.encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt is not valid Unicode: it has a lone surrogate") from None
    return prompt.text
