"""Deltas as a Responses API response, or as its stream of events."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import pydantic_core

from stoker.protocol.client_json import Json
from stoker.protocol.errors import StokerError
from stoker.protocol.outputs import Delta
from stoker.server.content_blocks import BlockEvent, ContentBlock, ContentBlocks
from stoker.server.http_responses import named_event
from stoker.server.openai.responses_api.request import ResponsesBody
from stoker.server.openai.responses_api.tools import ToolSet

# By the kind of block, or for a call by the type of its tool.
_ID_PREFIXES = {
    "reasoning": "rs",
    "text": "msg",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature"}
_ECHOED |= {"tool_choice", "tools", "top_p", "previous_response_id", "store"}


class ResponsesWriter:
    def __init__(
        self, body: ResponsesBody, model: str, tool_set: ToolSet, save: Callable[[Json], None]
    ) -> None:
        """`save` is given the final response, before the client is."""
        self._tool_set, self._save = tool_set, save
        self._id = uuid.uuid4().hex
        self._blocks = ContentBlocks()
        self._numbers = itertools.count()
        self._header = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **{name: getattr(body, name) for name in _ECHOED},
            "text": {"format": body.text.get("format") or {"type": "text"}},
            "truncation": "disabled",
        }

    async def full_response(self, deltas: AsyncIterator[Delta]) -> Json:
        async for delta in deltas:
            list(self._blocks.add(delta))
        response = self._response(self._final_status())
        self._save(response)
        return response

    async def stream_events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        status, failure = "cancelled", None
        try:
            for name in ("created", "in_progress"):
                yield self._event(name, response=self._response("in_progress"))
            async for delta in deltas:
                block_events = self._blocks.add(delta)
                if events := b"".join(
                    event for each in block_events for event in self._events(each)
                ):
                    yield events
            status = self._final_status()
        except StokerError as error:
            status, failure = "failed", {"code": "server_error", "message": str(error)}
        finally:
            # A client that stopped the stream has seen its items' ids, and may refer to them.
            if status in ("cancelled", "failed") and self._blocks.all:
                self._blocks.all[-1].is_truncated = True
            response = self._response(status) | {"error": failure}
            self._save(response)
        yield self._event(status, response=response)

    def _events(self, event: BlockEvent) -> Iterator[bytes]:
        phase, block = event
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if phase == "start":
            item = self._item(block) | {"status": "in_progress"}
            item |= {} if block.kind == "call" else {"content": []}
            yield self._event("output_item.added", output_index=block.index, item=item)
        inner_events = self._call_events if block.kind == "call" else self._text_events
        yield from inner_events(event, place)
        if phase == "end":
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _text_events(self, event: BlockEvent, place: Json) -> Iterator[bytes]:
        phase, block = event
        name, place = _TEXT_EVENTS[block.kind], place | {"content_index": 0}
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if phase == "start":
            yield self._event("content_part.added", **place, part=_part(block))
        elif phase == "delta":
            yield self._event(f"{name}.delta", **place, delta=block.pieces[-1], **logprobs)
        else:
            yield self._event(f"{name}.done", **place, text=block.text, **logprobs)
            yield self._event("content_part.done", **place, part=_part(block))

    def _call_events(self, event: BlockEvent, place: Json) -> Iterator[bytes]:
        phase, block = event
        client_tool = self._tool_set.client_tool(block.name)
        match client_tool.type, phase:
            case "function", "delta":
                yield self._event("function_call_arguments.delta", **place, delta=block.pieces[-1])
            case "function", "end":
                call = {"name": client_tool.name, "arguments": block.text}
                yield self._event("function_call_arguments.done", **place, **call)
            case "custom", "end":  # in one piece, since the model writes it inside JSON
                text = _custom_input(block)
                yield self._event("custom_tool_call_input.delta", **place, delta=text)
                yield self._event("custom_tool_call_input.done", **place, input=text)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        numbered = {"sequence_number": next(self._numbers), **fields}
        return named_event(f"response.{kind}", numbered)

    def _final_status(self) -> str:
        return "incomplete" if self._blocks.all[-1].is_truncated else "completed"

    def _response(self, status: str) -> Json:
        counts = self._blocks.counter.usage
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": counts.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._blocks.reasoning_tokens},
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }
        return {
            **self._header,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": list(map(self._item, self._blocks.all)),
            "usage": None if status == "in_progress" else usage,
        }

    def _item_id(self, block: ContentBlock) -> str:
        kind = self._tool_set.client_tool(block.name).type if block.kind == "call" else block.kind
        return f"{_ID_PREFIXES[kind]}_{self._id}{block.index}"

    def _item(self, block: ContentBlock) -> Json:
        item = {
            "id": self._item_id(block),
            "status": "incomplete" if block.is_truncated else "completed",
        }
        if block.kind == "call":
            return {**item, "call_id": block.call_id, **self._call(block)}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}

    def _call(self, block: ContentBlock) -> Json:
        kind, name, namespace = self._tool_set.client_tool(block.name)
        if kind == "tool_search":
            arguments = _arguments(block) or {}
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        names = {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            return {"type": "custom_tool_call", **names, "input": _custom_input(block)}
        return {"type": "function_call", **names, "arguments": block.text}


def _arguments(call: ContentBlock) -> Any:
    """A call's arguments, as far as they were written. None if they are not JSON."""
    try:
        return pydantic_core.from_json(call.text, allow_partial="trailing-strings")
    except ValueError:
        return None


def _custom_input(call: ContentBlock) -> str:
    match _arguments(call):
        case {"input": str(text)}:
            return text
    # Another server behind the router may not hold the model to the schema.
    return "" if call.is_truncated else call.text


def _part(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
