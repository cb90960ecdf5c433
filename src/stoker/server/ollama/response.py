"""Deltas as Ollama's responses, whole or as lines of JSON, with their counts and timings."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import UTC, datetime

import pydantic_core

from stoker.protocol.client_json import Json
from stoker.protocol.errors import StokerError
from stoker.protocol.outputs import CallDelta, Delta, Logprob, join_deltas
from stoker.server.errors import describe_for_ollama
from stoker.server.http_responses import UsageCounter, json_line
from stoker.utils.lanes import off_loop_if_large

_NOTHING = Delta(0, "", [])


def timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 0)


class OllamaWriter(ABC):
    """The `ResponseWriter` that chat and generate share. Its clock starts when it is made."""

    def __init__(self, model: str) -> None:
        self.dropped_messages = 0  # by `truncate`
        self._model = model
        self._counter = UsageCounter()
        self._arrived_at = self._first_token_at = self._last_token_at = time.monotonic()
        self._load_seconds = 0.0
        self._deltas: list[Delta] = []
        self._open_call: list[CallDelta] = []

    def add_load(self, seconds: float) -> None:
        self._load_seconds += seconds

    def empty_response(self, reason: str) -> Json:
        return self._response(_NOTHING) | {"done": True, "done_reason": reason}

    async def full_response(self, deltas: AsyncIterator[Delta]) -> Json:
        parts = [self._receive(delta) async for delta in deltas]
        size = sum(4 * (1 + len(each.top)) for part in parts for each in part.logprobs or ())
        whole = await off_loop_if_large(size, lambda: self._response(*join_deltas(parts)))
        return whole | self._ending()

    async def stream_events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        try:
            async for delta in deltas:
                part = self._receive(delta)
                if part.text or part.reasoning or part.tool_calls or part.logprobs:
                    yield json_line(self._response(part))
        except StokerError as error:
            yield json_line(describe_for_ollama(error)[1])
        else:
            yield json_line(self._response(_NOTHING) | self._ending())

    def _receive(self, delta: Delta) -> Delta:
        """Counts and times the delta. What is returned has only whole calls, each in one piece."""
        self._last_token_at = time.monotonic()
        if not self._deltas:
            self._first_token_at = self._last_token_at
        self._deltas.append(replace(delta, logprobs=None))
        self._counter.add(delta)
        whole = []
        for piece in delta.tool_calls:
            if self._open_call and piece.index != self._open_call[0].index:
                whole.append(self._close_call())
            self._open_call.append(piece)
        if self._open_call and delta.finish_reason:
            call = self._close_call()
            # A call that was cut off is left out, or a client would run it with half its arguments.
            was_stopped = delta.finish_reason == "length" or delta.stop_reason is not None
            if not was_stopped or _arguments(call.arguments) is not None:
                whole.append(call)
        return replace(delta, tool_calls=whole)

    def _close_call(self) -> CallDelta:
        pieces, self._open_call = self._open_call, []
        return replace(pieces[0], arguments="".join(piece.arguments for piece in pieces))

    def _response(self, delta: Delta) -> Json:
        response = {"model": self._model, "created_at": timestamp(time.time())}
        logprobs = [
            _logprob(each.token)
            | ({"top_logprobs": [*map(_logprob, each.top)]} if each.top else {})
            for each in delta.logprobs or ()
        ]
        return response | self._content(delta) | {"done": False} | _if_any(logprobs=logprobs)

    def _ending(self) -> Json:
        usage, ready_at = self._counter.usage, self._arrived_at + self._load_seconds
        is_cut = any(delta.finish_reason == "length" for delta in self._deltas)
        return {
            "done": True,
            "done_reason": "length" if is_cut else "stop",
            "total_duration": nanoseconds(time.monotonic() - self._arrived_at),
            "load_duration": nanoseconds(self._load_seconds),
            "prompt_eval_count": usage.prompt_tokens,
            # Clients divide by these two.
            "prompt_eval_duration": nanoseconds(self._first_token_at - ready_at) or 1,
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(self._last_token_at - self._first_token_at) or 1,
        } | _if_any(dropped_messages=self.dropped_messages)

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...


class OllamaChatWriter(OllamaWriter):
    def _content(self, delta: Delta) -> Json:
        others = _if_any(thinking=delta.reasoning, tool_calls=list(map(_call, delta.tool_calls)))
        return {"message": {"role": "assistant", "content": delta.text, **others}}


class OllamaGenerateWriter(OllamaWriter):
    def __init__(self, model: str, returns_context: bool) -> None:
        super().__init__(model)
        self._returns_context = returns_context

    def _content(self, delta: Delta) -> Json:
        return {"response": delta.text} | _if_any(thinking=delta.reasoning)

    def _ending(self) -> Json:
        prompt = self._deltas[0].prompt
        answer = [token for delta in self._deltas for token in delta.token_ids]
        # Some servers behind a router give no token ids.
        if not (self._returns_context and prompt and prompt.token_ids and answer):
            return super()._ending()
        return super()._ending() | {"context": prompt.token_ids + answer}


def _if_any(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _logprob(entry: Logprob) -> Json:
    return {"token": entry.decoded_token, "logprob": entry.logprob, "bytes": [*entry.token_bytes]}


def _arguments(text: str) -> Json | None:
    try:
        parsed = pydantic_core.from_json(text)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _call(call: CallDelta) -> Json:
    if (arguments := _arguments(call.arguments or "{}")) is None:
        raise StokerError(f"the arguments for {call.name} are not a JSON object")
    function = {"index": call.index, "name": call.name, "arguments": arguments}
    return _if_any(id=call.id) | {"function": function}
