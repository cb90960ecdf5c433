"""A model on a running server or router, over OpenAI's Chat Completions API."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.sampling_params import SamplingParams
from stoker.tools.chat.models import Message, Piece
from stoker.tools.server_client import ServerClient, first_language_model, server_error

_LISTING_SECONDS = 60


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class RemoteModel:
    """With no `name`, it is the server's first language model, and a loaded one if there is any."""

    def __init__(
        self, url: str, name: str | None, api_key: str | None, params: SamplingParams
    ) -> None:
        self._client = ServerClient(url, api_key, "/v1", "OpenAI's API")
        settings = {"temperature": params.temperature, "max_tokens": params.max_tokens}
        self._settings = {key: value for key, value in settings.items() if value is not None}
        self.name = name or asyncio.run(self._default_model())

    def answer(self, messages: Sequence[Message], on_piece: Callable[[Piece], None]) -> None:
        body = {"model": self.name, "messages": messages, "stream": True, **self._settings}
        try:
            data = msgspec.json.encode(body | {"stream_options": {"include_usage": True}})
        except UnicodeEncodeError:
            raise RequestError("the prompt is not valid Unicode") from None
        asyncio.run(self._stream(data, on_piece))

    async def _default_model(self) -> str:
        async with self._client.request("GET", "models", seconds=_LISTING_SECONDS) as response:
            name = first_language_model(await response.read())
        if name is None:
            raise StokerError(f"{self._client.address} lists no language model")
        return name

    async def _stream(self, data: bytes, on_piece: Callable[[Piece], None]) -> None:
        is_finished = False
        async with self._client.request("POST", "chat/completions", data) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = msgspec.json.decode(line[5:], type=_Chunk)
                if chunk.error:
                    raise server_error(chunk.error)
                choice = chunk.choices[0] if chunk.choices else _Choice()
                delta, count = choice.delta or _Delta(), (chunk.usage or _Usage()).completion_tokens
                reasoning = delta.reasoning or delta.reasoning_content or ""
                on_piece(Piece(delta.content or "", reasoning, choice.finish_reason, count))
                is_finished |= choice.finish_reason is not None
        if not is_finished:
            raise StokerError(f"{self._client.address} broke off its answer")
