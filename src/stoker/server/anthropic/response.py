"""Deltas as a Messages API message, or as its stream of events."""

import uuid
from collections.abc import AsyncIterator

import pydantic_core

from stoker.protocol.client_json import Json
from stoker.protocol.errors import StokerError
from stoker.protocol.outputs import Delta
from stoker.server.content_blocks import BlockEvent, ContentBlock, ContentBlocks
from stoker.server.errors import describe_for_anthropic
from stoker.server.http_responses import named_event

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesWriter:
    def __init__(self, model: str) -> None:
        self._blocks = ContentBlocks()
        self._stop_reasons = _STOP_REASONS
        self._header = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def note_max_tokens_lowered(self) -> None:
        """Makes a stop for length say that the context ended, not the client's `max_tokens`."""
        self._stop_reasons = _STOP_REASONS | {"length": "model_context_window_exceeded"}

    async def full_response(self, deltas: AsyncIterator[Delta]) -> Json:
        async for delta in deltas:
            list(self._blocks.add(delta))
        content = list(map(_content, self._blocks.all))
        return {**self._header, "content": content, **self._ending(), "usage": self._usage()}

    async def stream_events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        """`message_start` waits for the first delta, which brings the prompt's token counts."""
        try:
            async for delta in deltas:
                is_first, block_events = self._blocks.last is None, self._blocks.add(delta)
                if is_first:
                    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                    message = {**self._header, **empty, "usage": self._usage()}
                    yield named_event("message_start", {"message": message})
                if events := b"".join(map(_event, block_events)):
                    yield events
        except StokerError as error:
            yield named_event("error", describe_for_anthropic(error)[1])
        else:
            yield named_event("message_delta", {"delta": self._ending(), "usage": self._usage()})
            yield named_event("message_stop", {})

    def _ending(self) -> Json:
        last = self._blocks.last
        assert last is not None and last.finish_reason is not None
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        return {"stop_reason": self._stop_reasons[last.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """In this API, `input_tokens` leaves out the cached tokens."""
        counts = self._blocks.counter.usage
        return {
            "input_tokens": counts.prompt_tokens - counts.cached_tokens,
            "cache_read_input_tokens": counts.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.completion_tokens,
        }


def _event(event: BlockEvent) -> bytes:
    phase, block = event
    if phase == "end":
        return named_event("content_block_stop", {"index": block.index})
    if phase == "start":
        started = {"index": block.index, "content_block": _content(block)}
        return named_event("content_block_start", started)
    kind, key = _DELTAS[block.kind]
    delta = {"type": kind, key: block.pieces[-1]}
    return named_event("content_block_delta", {"index": block.index, "delta": delta})


def _content(block: ContentBlock) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:  # a call that was cut off has the arguments that are whole
        arguments = pydantic_core.from_json(block.text or "{}", allow_partial=True)
    except ValueError as error:
        raise StokerError(f"the arguments for {block.name} are not JSON: {error}") from None
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
