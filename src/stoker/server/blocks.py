"""One choice's deltas as a run of blocks, which is how the Responses and Messages APIs see it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from stoker.protocol.outputs import Delta, Usage

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # the answer was cut off inside it

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


Change = tuple[Literal["start", "grow", "end"], Block]


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []
        self.usage = Usage()
        self.reasoning_tokens = 0  # those of the deltas that held any
        self.last: Delta | None = None

    def add(self, delta: Delta) -> Iterator[Change]:
        """A block that grows has the new piece last. The usage is up to date from the first."""
        self.last = delta
        self.usage.completion_tokens += len(delta.token_ids)
        self.reasoning_tokens += len(delta.token_ids) if delta.reasoning else 0
        if delta.prompt is not None:
            self.usage.prompt_tokens = len(delta.prompt.token_ids)
            self.usage.cached_tokens = delta.prompt.num_cached_tokens
        self.usage = delta.usage or self.usage
        return self._changes(delta)

    def _changes(self, delta: Delta) -> Iterator[Change]:
        yield from self._grow("reasoning", delta.reasoning)
        yield from self._grow("text", delta.text)
        for call in delta.tool_calls:
            if call.name is not None:
                yield from self._start(Block("call", len(self.all), call.id or "", call.name))
            yield from self._grow("call", call.arguments)
        if delta.finish_reason is not None:
            if not self.all:  # clients expect something
                yield from self._start(Block("text", 0))
            self.all[-1].is_cut = delta.finish_reason == "length"
            yield "end", self.all[-1]

    def _grow(self, kind: Kind, piece: str) -> Iterator[Change]:
        if piece:
            if not self.all or self.all[-1].kind != kind:
                yield from self._start(Block(kind, len(self.all)))
            self.all[-1].pieces.append(piece)
            yield "grow", self.all[-1]

    def _start(self, block: Block) -> Iterator[Change]:
        if self.all:
            yield "end", self.all[-1]
        self.all.append(block)
        yield "start", block
