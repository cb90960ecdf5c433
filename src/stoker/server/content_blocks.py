"""One choice's deltas as content blocks, the form of output in the Responses and Messages APIs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from stoker.protocol.outputs import Delta
from stoker.server.http_responses import UsageCounter

BlockType = Literal["reasoning", "text", "call"]


@dataclass
class ContentBlock:
    kind: BlockType
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_truncated: bool = False  # the output reached its limit, or failed, inside this block

    @property
    def text(self) -> str:
        """The block's text so far, or a tool call's arguments."""
        return "".join(self.pieces)


BlockEvent = tuple[Literal["start", "delta", "end"], ContentBlock]


class ContentBlocks:
    def __init__(self) -> None:
        self.all: list[ContentBlock] = []
        self.counter = UsageCounter()
        self.reasoning_tokens = 0  # the tokens of the deltas that held any reasoning
        self.last: Delta | None = None

    def add(self, delta: Delta) -> Iterator[BlockEvent]:
        """Counts the delta at once, and gives its events lazily. A "delta" adds `pieces[-1]`."""
        self.last = delta
        self.counter.add(delta)
        self.reasoning_tokens += len(delta.token_ids) if delta.reasoning else 0
        return self._events(delta)

    def _events(self, delta: Delta) -> Iterator[BlockEvent]:
        yield from self._append("reasoning", delta.reasoning)
        yield from self._append("text", delta.text)
        for call in delta.tool_calls:
            if call.name is not None:
                yield from self._start("call", call.id or "", call.name)
            yield from self._append("call", call.arguments)
        if delta.finish_reason is not None:
            if not self.all:  # clients expect at least one block
                yield from self._start("text")
            self.all[-1].is_truncated = delta.finish_reason == "length"
            yield "end", self.all[-1]

    def _append(self, kind: BlockType, piece: str) -> Iterator[BlockEvent]:
        if piece:
            if not self.all or self.all[-1].kind != kind:
                yield from self._start(kind)
            self.all[-1].pieces.append(piece)
            yield "delta", self.all[-1]

    def _start(self, kind: BlockType, call_id: str = "", name: str = "") -> Iterator[BlockEvent]:
        if self.all:
            yield "end", self.all[-1]
        self.all.append(ContentBlock(kind, len(self.all), call_id, name))
        yield "start", self.all[-1]
