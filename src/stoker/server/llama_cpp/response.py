"""Deltas as llama.cpp's results, which `n_indent` and `t_max_predict_ms` can cut short."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from stoker.protocol.client_json import Json
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.outputs import Delta
from stoker.server.errors import describe_error
from stoker.server.http_responses import UsageCounter, data_event
from stoker.server.llama_cpp.request import LlamaCppBody


@dataclass
class _Choice:
    began_at: float  # time.monotonic, at its first token
    pieces: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    num_tokens: int = 0
    indent: int | None = None  # of a later line that has only whitespace so far
    stop_type: str | None = None
    stopping_word: str = ""

    def within_indent(self, text: str, least: int) -> str:
        """The text up to the first later line that is indented by less."""
        for position, letter in enumerate(text):
            if self.indent is not None:
                if letter in " \t":
                    self.indent += 1
                    continue
                if self.indent < least:
                    return text[:position]
            self.indent = 0 if letter == "\n" else None
        return text


class LlamaCppWriter:
    def __init__(self, body: LlamaCppBody, card: ModelCard) -> None:
        self._body = body
        self._card = card
        self._arrived_at = time.monotonic()
        self._choices: dict[int, _Choice] = {}
        self._counter = UsageCounter(body.n)

    async def full_response(self, deltas: AsyncIterator[Delta]) -> object:
        """One result, or a list of them if there are several choices."""
        ended_at = {index: time.monotonic() async for index, _, _ in self._follow(deltas)}
        results = [
            self._last(index, "".join(choice.pieces), choice.token_ids, ended_at[index])
            for index, choice in sorted(self._choices.items())
        ]
        return results if len(results) > 1 else results[0]

    async def stream_events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        try:
            async for index, text, tokens in self._follow(deltas):
                yield data_event({"index": index, "content": text, "tokens": tokens, "stop": False})
                if self._choices[index].stop_type:
                    yield data_event(self._last(index, "", [], time.monotonic()))
        except StokerError as error:
            yield data_event(describe_error(error)[1])

    async def _follow(
        self, deltas: AsyncIterator[Delta]
    ) -> AsyncIterator[tuple[int, str, list[int]]]:
        """Each choice's new text and tokens, until all have stopped here or in the engine."""
        num_running = self._body.n
        async for delta in deltas:
            self._counter.add(delta)
            choice = self._choices.setdefault(delta.index, _Choice(time.monotonic()))
            if choice.stop_type:
                continue
            yield delta.index, *self._advance(choice, delta)
            num_running -= bool(choice.stop_type)
            if not num_running and not delta.finish_reason:
                return

    def _advance(self, choice: _Choice, delta: Delta) -> tuple[str, list[int]]:
        body = self._body
        if body.max_tokens == 0:
            choice.stop_type = "limit"
            return "", []
        text = choice.within_indent(delta.text, body.n_indent) if body.n_indent else delta.text
        is_late = 0 < body.t_max_predict_ms < 1000 * (time.monotonic() - choice.began_at)
        if text != delta.text or delta.finish_reason == "length":
            choice.stop_type = "limit"
        elif isinstance(delta.stop_reason, str):
            choice.stop_type, choice.stopping_word = "word", delta.stop_reason
        elif delta.finish_reason:
            choice.stop_type = "eos"
        elif is_late and "\n" in text:
            choice.stop_type, text = "limit", text[: text.rindex("\n") + 1]
        tokens = delta.token_ids if body.return_token_ids else []
        choice.pieces.append(text)
        choice.token_ids += tokens
        # A server that sends no token ids sends about one token in each delta.
        choice.num_tokens += len(delta.token_ids) or bool(delta.text)
        return text, tokens

    def _last(self, index: int, text: str, tokens: list[int], ended_at: float) -> Json:
        choice, usage = self._choices[index], self._counter.usage
        computed = usage.prompt_tokens - usage.cached_tokens
        result = {
            "index": index,
            "content": text,
            "tokens": tokens,
            "stop": True,
            "stop_type": choice.stop_type,
            "stopping_word": choice.stopping_word,
            "model": self._card.name,
            "tokens_predicted": choice.num_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.prompt_tokens + choice.num_tokens,  # afterwards
            "truncated": False,
            "generation_settings": {"n_ctx": self._card.max_model_len},
            "timings": {
                "cache_n": usage.cached_tokens,
                **_timing("prompt", computed, choice.began_at - self._arrived_at),
                **_timing("predicted", choice.num_tokens, ended_at - choice.began_at),
            },
        }
        paths = self._body.response_fields
        return _selected(result, paths) if paths else result


def _timing(phase: str, num_tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": num_tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / num_tokens if num_tokens else 0.0,
        f"{phase}_per_second": num_tokens / seconds if seconds else 0.0,
    }


def _selected(result: Json, paths: list[str]) -> Json:
    """Keeps the `response_fields`. A path such as `timings/prompt_n` becomes its value's key."""
    flat = result | {
        f"{outer}/{inner}": value
        for outer, holder in result.items()
        if isinstance(holder, dict)
        for inner, value in holder.items()
    }
    return {path: flat[path] for path in paths if path in flat}
