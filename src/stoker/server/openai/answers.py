"""Deltas as OpenAI's responses and stream chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial

from stoker.protocol.client_json import Json
from stoker.protocol.errors import StokerError
from stoker.protocol.outputs import CallDelta, Delta, Usage, join_deltas
from stoker.server.conversations import function_call
from stoker.server.errors import describe_error
from stoker.server.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from stoker.server.openai.schemas import ChatBody, CompletionBody, GenerationBody
from stoker.server.responses import data_event
from stoker.utils.lanes import off_loop_if_large


class Answer(ABC):
    """Formats one request's deltas, whole or streamed."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationBody, model: str) -> None:
        self._body = body
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._counted = Usage()
        self._reported: Usage | None = None

    async def whole(self, deltas: AsyncIterator[Delta]) -> Json:
        received = [delta async for delta in deltas]
        size = sum(map(_size, received))
        parts = await off_loop_if_large(size, lambda: self._parts(join_deltas(received)))
        return {**parts, "usage": self._usage()}

    async def events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        options = self._body.stream_options
        try:
            async for delta in deltas:
                chunk = await off_loop_if_large(_size(delta), partial(self._parts, [delta]))
                if options.include_usage:
                    chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                yield data_event(chunk)
        except StokerError as error:
            yield data_event(describe_error(error)[1])
        else:
            if options.include_usage:
                yield data_event({**self._header, "choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _parts(self, deltas: list[Delta]) -> Json:
        """Counts the deltas, and puts them in a response or chunk."""
        parts: Json = {**self._header, "choices": []}
        for delta in deltas:
            self._counted.completion_tokens += len(delta.token_ids)
            self._reported = delta.usage or self._reported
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
            if delta.index % self._body.n == 0:  # a prompt counts once, whatever n is
                self._counted.prompt_tokens += len(prompt.token_ids)
                self._counted.cached_tokens += prompt.num_cached_tokens
            holder = self._prompt_holder(parts, choice)
            if self._body.return_token_ids:
                holder["prompt_token_ids"] = prompt.token_ids
            if self._body.prompt_logprobs is not None:
                holder["prompt_logprobs"] = prompt_logprobs(prompt.logprobs or [])
        return parts

    def _usage(self) -> Json:
        usage = self._reported or self._counted
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """A choice's text and logprobs."""

    @abstractmethod
    def _prompt_holder(self, response: Json, choice: Json) -> Json:
        """Where vLLM puts what describes the prompt."""


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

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
            "logprobs": None if delta.logprobs is None else chat_logprobs(delta.logprobs),
        }

    def _prompt_holder(self, response: Json, choice: Json) -> Json:
        return response


class FunctionCallAnswer(ChatAnswer):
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


def chat_answer(body: ChatBody, model: str) -> ChatAnswer:
    return (FunctionCallAnswer if body.functions else ChatAnswer)(body, model)


def _size(delta: Delta) -> int:
    """Roughly, the values that it is written as."""
    scored = [*(delta.logprobs or ()), *((delta.prompt and delta.prompt.logprobs) or ())]
    return len(delta.token_ids) + sum(4 * (1 + len(each.top)) for each in scored if each)


def _call(call: CallDelta, is_streamed: bool) -> Json:
    place = {"index": call.index} if is_streamed else {}
    if call.name is None:
        return {**place, "function": {"arguments": call.arguments}}
    return place | function_call(call.id or "", call.name, call.arguments)


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: str) -> None:
        super().__init__(body, model)
        self._echo = body.echo
        self._logprobs: dict[int, CompletionLogprobs] = defaultdict(
            lambda: CompletionLogprobs(body.logprobs or 0)
        )

    def _content(self, delta: Delta) -> Json:
        logprobs = None
        if delta.logprobs is not None:
            echoed = delta.prompt if self._echo else None
            logprobs = self._logprobs[delta.index].format(delta.logprobs, echoed)
        return {"text": delta.text, "logprobs": logprobs}

    def _prompt_holder(self, response: Json, choice: Json) -> Json:
        return choice
