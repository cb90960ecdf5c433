"""Whatever answers a chat: a model in this process, or a server."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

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
        with closing(self._engine.run([request])) as deltas:
            for _, delta in deltas:
                num_tokens += len(delta.token_ids)
                on_piece(Piece(delta.text, delta.reasoning, delta.finish_reason, num_tokens))
