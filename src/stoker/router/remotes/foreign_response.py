"""Turns a response of OpenAI's API, streamed or whole, into deltas."""

import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.outputs import CallDelta, Delta, Logprob, PromptReport, TokenLogprobs, Usage
from stoker.protocol.request import GenerationRequest
from stoker.router.remotes.connection import WorkerError, reported_error
from stoker.router.tokenization import TokenizedPrompts

_UNKNOWN = -1  # a token's id or rank, where the format has none
_LOWEST_LOGPROB = -9999.0  # as OpenAI spells minus infinity


class ResponseParser:
    def __init__(self, request: GenerationRequest, tokenized: TokenizedPrompts) -> None:
        self._request = request
        self._prompts = dict(enumerate(tokenized.real_tokens or ()))
        self._begun = set(request.progress)
        self._unfinished = set(range(request.num_choices))
        self._named_calls: dict[int, set[int]] = defaultdict(set)  # by choice
        self._usage: Usage | None = None

    async def deltas(self, chunks: AsyncIterator[bytes], is_stream: bool) -> AsyncIterator[Delta]:
        """The last delta waits for the usage, which follows it."""
        last: Delta | None = None
        try:
            async for payload in _events(chunks) if is_stream else _whole(chunks):
                for delta in self._read(payload):
                    if self._unfinished:
                        yield delta
                    elif last is None:
                        last = delta
                    else:  # several choices ended in one payload
                        yield last
                        last = delta
        except WorkerError:
            if last is None:
                raise
        if last is not None:
            last.usage = self._usage
            yield last

    def _read(self, payload: bytes) -> list[Delta]:
        try:
            body = msgspec.json.decode(payload, type=dict[str, Any])
            if body.get("error") or body.get("object") == "error":
                raise reported_error(None, body)
            if usage := body.get("usage"):
                self._usage = self._read_usage(usage)
            deltas = (self._delta(choice, body) for choice in body.get("choices") or ())
            return [delta for delta in deltas if delta is not None]
        except RequestError:
            raise
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise WorkerError(f"its answer cannot be read: {error!r}") from None

    def _read_usage(self, usage: Json) -> Usage:
        # In a continuation, the tokens that were generated elsewhere went as prompt.
        moved = sum(len(progress.token_ids) for progress in self._request.progress.values())
        prompt_tokens = usage.get("prompt_tokens", 0) - moved
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        completion_tokens = usage.get("completion_tokens", 0) + moved
        return Usage(prompt_tokens, min(cached, prompt_tokens), completion_tokens)

    def _calls(self, choice: int, given: Sequence[Json]) -> list[CallDelta]:
        """Only a tool call's first piece keeps its id and name, which some servers repeat."""
        calls = []
        for position, piece in enumerate(given):
            function, index = piece.get("function") or {}, piece.get("index")
            call = CallDelta(
                position if index is None else index, (function.get("arguments") or "") + ""
            )
            if function.get("name") and call.index not in self._named_calls[choice]:
                self._named_calls[choice].add(call.index)
                call.id, call.name = piece.get("id") or f"call_{uuid.uuid4().hex}", function["name"]
            calls.append(call)
        return calls

    def _delta(self, choice: Json, body: Json) -> Delta | None:
        index = choice.get("index", 0)
        if index not in self._unfinished:
            return None
        prompt_number = index // self._request.params.n
        if prompt_ids := choice.get("prompt_token_ids") or body.get("prompt_token_ids"):
            self._prompts[prompt_number] = prompt_ids
        message = choice.get("delta") or choice.get("message") or {}
        delta = Delta(
            index,
            (choice.get("text") or message.get("content") or "") + "",  # a string, or TypeError
            list(choice.get("token_ids") or choice.get("response_token_ids") or ()),
            reasoning=(message.get("reasoning") or message.get("reasoning_content") or "") + "",
            tool_calls=self._calls(index, message.get("tool_calls") or ()),
        )
        if reason := choice.get("finish_reason"):
            if reason in ("abort", "error"):
                raise WorkerError(f"it ended the answer with {reason}")
            self._unfinished.remove(index)
            delta.finish_reason = "tool_calls" if self._named_calls[index] else "stop"
            if reason == "length":
                delta.finish_reason = "length"
            params = self._request.params
            stop = choice.get("stop_reason", choice.get("matched_stop"))
            delta.stop_reason = stop if stop in (*params.stop, *params.stop_token_ids) else None
        given_logprobs = choice.get("logprobs") or {}
        if not any(
            (delta.text, delta.token_ids, delta.reasoning, delta.tool_calls, reason, given_logprobs)
        ):
            return None

        entries = _logprobs(given_logprobs)
        if index not in self._begun:
            self._begun.add(index)
            is_echoed = self._request.echo and entries
            first_token = entries.pop(0).token.token_bytes if is_echoed else b""
            prompt_ids = self._prompts.get(prompt_number, [])
            given = choice.get("prompt_logprobs") or body.get("prompt_logprobs")
            prompt_logprobs = _prompt_logprobs(given, prompt_ids) if given else None
            if is_echoed and prompt_logprobs:  # the frontend puts the report's before the delta's
                del entries[: len(prompt_logprobs)]
            delta.prompt = PromptReport(prompt_ids, 0, prompt_logprobs, first_token)
        if (num_top := self._request.params.logprobs) is not None:
            # Completions list the chosen token among the likeliest, whatever its rank.
            delta.logprobs = [TokenLogprobs(each.token, each.top[:num_top]) for each in entries]
        return delta


def _logprobs(given: Json) -> list[TokenLogprobs]:
    def entry(token: str, logprob: float | None, given_bytes: list[int] | None = None) -> Logprob:
        token_bytes = token.encode() if given_bytes is None else bytes(given_bytes)
        value = _LOWEST_LOGPROB if logprob is None else logprob
        return Logprob(_UNKNOWN, value, _UNKNOWN, token_bytes)

    def chat_entry(item: Json) -> Logprob:
        return entry(item["token"], item["logprob"], item.get("bytes"))

    if "tokens" not in given:
        return [
            TokenLogprobs(chat_entry(item), list(map(chat_entry, item.get("top_logprobs") or ())))
            for item in given.get("content") or ()
        ]
    tokens = given["tokens"]
    tops = given.get("top_logprobs") or [None] * len(tokens)
    return [
        TokenLogprobs(
            entry(token, logprob), _by_rank([entry(*item) for item in (top or {}).items()])
        )
        for token, logprob, top in zip(tokens, given["token_logprobs"], tops, strict=False)
    ]


def _prompt_logprobs(positions: list[Json | None], prompt_ids: list[int]) -> list[TokenLogprobs]:
    prompt_logprobs = []
    for token_id, position in zip(prompt_ids[1:], positions[1:], strict=False):
        entries = {
            int(key): Logprob(
                int(key), item["logprob"], item["rank"], (item["decoded_token"] or "").encode()
            )
            for key, item in (position or {}).items()
        }
        prompt_logprobs.append(TokenLogprobs(entries[token_id], _by_rank(list(entries.values()))))
    return prompt_logprobs


def _by_rank(entries: list[Logprob]) -> list[Logprob]:
    return sorted(entries, key=lambda entry: -entry.logprob)


async def _events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    pending = b""
    async for chunk in chunks:
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                yield payload


async def _whole(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield b"".join([chunk async for chunk in chunks])
