"""Deltas as OpenAI's responses and stream chunks, with logprobs in their three wire formats."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial

from stoker.protocol.client_json import Json
from stoker.protocol.errors import StokerError
from stoker.protocol.outputs import (
    CallDelta,
    Delta,
    Logprob,
    PromptReport,
    TokenLogprobs,
    join_deltas,
)
from stoker.server.conversations import function_call
from stoker.server.errors import describe_error
from stoker.server.http_responses import UsageCounter, data_event
from stoker.server.openai.request import ChatBody, CompletionBody, GenerationBody
from stoker.utils.lanes import off_loop_if_large


class _OpenAIWriter(ABC):
    """The `ResponseWriter` that chats and completions share."""

    id_prefix: str
    full_object: str
    chunk_object: str

    def __init__(self, body: GenerationBody, model: str) -> None:
        self._body = body
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.full_object,
            "created": int(time.time()),
            "model": model,
        }
        self._counter = UsageCounter(body.n)

    async def full_response(self, deltas: AsyncIterator[Delta]) -> Json:
        received = [delta async for delta in deltas]
        size = sum(map(_num_values, received))
        parts = await off_loop_if_large(size, lambda: self._response(join_deltas(received)))
        return {**parts, "usage": self._usage()}

    async def stream_events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        options = self._body.stream_options
        try:
            async for delta in deltas:
                chunk = await off_loop_if_large(
                    _num_values(delta), partial(self._response, [delta])
                )
                if options.include_usage:
                    chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                yield data_event(chunk)
        except StokerError as error:
            yield data_event(describe_error(error)[1])
        else:
            if options.include_usage:
                yield data_event({**self._header, "choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _response(self, deltas: list[Delta]) -> Json:
        """Counts the deltas, and puts them in a response or chunk."""
        parts: Json = {**self._header, "choices": []}
        for delta in deltas:
            self._counter.add(delta)
            choice = {
                "index": delta.index,
                "finish_reason": delta.finish_reason,
                "stop_reason": delta.stop_reason,
                **self._content(delta),
            }
            parts["choices"].append(choice)
            if self._body.return_token_ids:
                choice["token_ids"] = delta.token_ids
            if (prompt := delta.prompt) is None:
                continue
            holder = parts if isinstance(self._body, ChatBody) else choice  # as in vLLM
            if self._body.return_token_ids:
                holder["prompt_token_ids"] = prompt.token_ids
            if self._body.prompt_logprobs is not None:
                holder["prompt_logprobs"] = _prompt_logprobs(prompt.logprobs or [])
        return parts

    def _usage(self) -> Json:
        usage = self._counter.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """A choice's text and logprobs."""


class ChatWriter(_OpenAIWriter):
    id_prefix, full_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text}
        if delta.tool_calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [_call(each, self._body.stream) for each in delta.tool_calls]
        if delta.prompt is not None:
            message["role"] = "assistant"
        if delta.reasoning:  # vLLM's name, and SGLang's
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        return {
            "delta" if self._body.stream else "message": message,
            "logprobs": None if delta.logprobs is None else _chat_logprobs(delta.logprobs),
        }


class FunctionCallWriter(ChatWriter):
    """For a request with `functions`, whose client reads the one call in OpenAI's older form."""

    def _content(self, delta: Delta) -> Json:
        content = super()._content(delta)
        message = content["delta" if self._body.stream else "message"]
        if message.pop("tool_calls", None):
            name = delta.tool_calls[0].name
            arguments = "".join(piece.arguments for piece in delta.tool_calls)
            message["function_call"] = ({"name": name} if name else {}) | {"arguments": arguments}
        if delta.finish_reason == "tool_calls":
            content["finish_reason"] = "function_call"
        return content


def _num_values(delta: Delta) -> int:
    """Roughly how many JSON values the delta is written as."""
    logprobs = [*(delta.logprobs or ()), *((delta.prompt and delta.prompt.logprobs) or ())]
    return len(delta.token_ids) + sum(4 * (1 + len(each.top)) for each in logprobs if each)


def _call(call: CallDelta, is_streamed: bool) -> Json:
    place = {"index": call.index} if is_streamed else {}
    if call.name is None:
        return {**place, "function": {"arguments": call.arguments}}
    return place | function_call(call.id or "", call.name, call.arguments)


class CompletionWriter(_OpenAIWriter):
    id_prefix, full_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: str) -> None:
        super().__init__(body, model)
        self._echo = body.echo
        self._logprobs: dict[int, _CompletionLogprobs] = defaultdict(
            lambda: _CompletionLogprobs(body.logprobs or 0)
        )

    def _content(self, delta: Delta) -> Json:
        logprobs = None
        if delta.logprobs is not None:
            echoed = delta.prompt if self._echo else None
            logprobs = self._logprobs[delta.index].format(delta.logprobs, echoed)
        return {"text": delta.text, "logprobs": logprobs}


def _chat_logprobs(entries: list[TokenLogprobs]) -> Json:
    def describe(entry: Logprob) -> Json:
        return {
            "token": entry.decoded_token,
            "logprob": entry.logprob,
            "bytes": list(entry.token_bytes),
        }

    content = [
        {**describe(item.token), "top_logprobs": list(map(describe, item.top))} for item in entries
    ]
    return {"content": content}


class _CompletionLogprobs:
    """One choice's logprobs, across chunks: `text_offset` runs on from one to the next."""

    def __init__(self, num_top: int) -> None:
        self._num_top = num_top
        self._offset = 0

    def format(self, entries: list[TokenLogprobs], echoed: PromptReport | None) -> Json:
        body: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if echoed is not None:
            self._append(body, echoed.first_token, None, None)
            entries = [*(echoed.logprobs or ()), *entries]
        for entry in entries:
            top = [*entry.top[: self._num_top], entry.token]
            by_label = {_label(item.token_bytes): item.logprob for item in top}
            self._append(body, entry.token.token_bytes, entry.token.logprob, by_label)
        return body

    def _append(self, body: Json, token: bytes, logprob: float | None, top: Json | None) -> None:
        body["tokens"].append(_label(token))
        body["token_logprobs"].append(logprob)
        body["top_logprobs"].append(top)
        body["text_offset"].append(self._offset)
        self._offset += sum(byte & 0xC0 != 0x80 for byte in token)  # bytes that start a character


def _label(token: bytes) -> str:
    """A token's text. Part of a character is written as OpenAI does, so that keys stay apart."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _prompt_logprobs(entries: list[TokenLogprobs]) -> list[Json | None]:
    """vLLM's format: for each position, token id to logprob, the prompt's own token first."""

    def position(entry: TokenLogprobs) -> Json:
        return {
            str(item.token_id): {
                "logprob": item.logprob,
                "rank": item.rank,
                "decoded_token": item.decoded_token,
            }
            for item in (entry.token, *entry.top)
        }

    return [None, *map(position, entries)]
