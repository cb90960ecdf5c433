"""Deltas as a response, or as its events."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator

from stoker.core.client_json import Json
from stoker.core.errors import StokerError
from stoker.core.outputs import Delta
from stoker.frontends.blocks import Block, Blocks, Change
from stoker.frontends.openai.responses_api.request import ResponsesBody
from stoker.frontends.responses import named_event

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature"}
_ECHOED |= {"tool_choice", "tools", "top_p"}


class ResponsesAnswer:
    def __init__(self, body: ResponsesBody, model: str) -> None:
        self._id = uuid.uuid4().hex
        self._blocks = Blocks()
        self._numbers = itertools.count()
        self._header = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **{name: getattr(body, name) for name in _ECHOED},
            "text": {"format": body.text.get("format") or {"type": "text"}},
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }

    async def whole(self, deltas: AsyncIterator[Delta]) -> Json:
        async for delta in deltas:
            list(self._blocks.add(delta))
        return self._response(self._final_status())

    async def events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))
        try:
            async for delta in deltas:
                changes = self._blocks.add(delta)
                if events := b"".join(event for each in changes for event in self._events(each)):
                    yield events
        except StokerError as error:
            failure = {"error": {"code": "server_error", "message": str(error)}}
            yield self._event("failed", response=self._response("failed") | failure)
        else:
            yield self._event(self._final_status(), response=self._response(self._final_status()))

    def _events(self, change: Change) -> Iterator[bytes]:
        what, block = change
        name, is_call = _EVENT_NAMES[block.kind], block.kind == "call"
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if what == "grow":
            yield self._event(f"{name}.delta", **place, delta=block.pieces[-1], **scores)
        elif what == "start":
            item: Json = (
                self._item(block) | {"status": "in_progress"} | ({} if is_call else {"content": []})
            )
            yield self._event("output_item.added", output_index=block.index, item=item)
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block))
        else:
            if is_call:
                yield self._event(f"{name}.done", **place, name=block.name, arguments=block.text)
            else:
                yield self._event(f"{name}.done", **place, text=block.text, **scores)
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _event(self, kind: str, /, **fields: object) -> bytes:
        numbered = {"sequence_number": next(self._numbers), **fields}
        return named_event(f"response.{kind}", numbered)

    def _final_status(self) -> str:
        return "incomplete" if self._blocks.all[-1].is_cut else "completed"

    def _response(self, status: str) -> Json:
        counts = self._blocks.usage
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

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {**item, "type": "function_call", **call}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
