"""Whatever answers a chat: a model in this process, or a server."""

import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.protocol.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stoker.runtime.generation.llm_engine import LLMEngine

Message = Mapping[str, Any]


class Piece(NamedTuple):
    """What an answer gained."""

    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    num_tokens: int | None = None  # of the whole answer so far, where that is known


class ChatModel(Protocol):
    name: str

    def answer(self, messages: Sequence[Message], on_piece: Callable[[Piece], None]) -> None:
        """Raises StokerError. Ctrl-C stops the answer, and is raised too."""


class LocalModel:
    def __init__(self, name: str, engine: "LLMEngine", params: SamplingParams) -> None:
        self.name = name
        self._engine = engine
        self._params = params

    def answer(self, messages: Sequence[Message], on_piece: Callable[[Piece], None]) -> None:
        request, num_tokens = GenerationRequest([ChatPrompt(messages)], self._params), 0
        with _HeldInterrupt() as interrupt, closing(self._engine.run([request])) as deltas:
            for _, delta in deltas:
                num_tokens += len(delta.token_ids)
                on_piece(Piece(delta.text, delta.reasoning, delta.finish_reason, num_tokens))
                interrupt.between_tokens()


class _HeldInterrupt:
    """Once an answer has begun, Ctrl-C waits for the next token. A second one does not.

    One that cuts a step short empties the prefix cache, and so the whole chat is computed again.
    """

    def __init__(self) -> None:
        self._is_holding = self._is_due = False

    def __enter__(self) -> Self:
        self._earlier = signal.getsignal(signal.SIGINT)
        if self._earlier is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self._earlier is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._earlier)

    def between_tokens(self) -> None:
        self._is_holding = True
        if self._is_due:
            raise KeyboardInterrupt

    def _handle(self, *_: object) -> None:
        if self._is_due or not self._is_holding:
            raise KeyboardInterrupt
        self._is_due = True
