"""A model on a running server or router, over OpenAI's Chat Completions API."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from stoker.protocol.errors import RequestError, StokerError, first_line
from stoker.protocol.sampling_params import SamplingParams
from stoker.tools.chat.models import Message, Piece

# There is no limit on silence: a model may have to load, and Ctrl-C ends the wait.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
_LISTING_SECONDS = 60
_MAX_EVENT_BYTES = 2**20
_MAX_ERROR_BYTES = 2**14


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


class _Card(msgspec.Struct):
    id: str
    task: str | None = None
    loaded: bool | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


class RemoteModel:
    """With no `name`, it is the server's first language model, and a loaded one if there is any."""

    def __init__(
        self, url: str, name: str | None, api_key: str | None, params: SamplingParams
    ) -> None:
        self._base = _base_url(url)
        self._shown = self._base.with_user(None).with_query(None)
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise StokerError("the API key must be printable ASCII")
        if key and self._base.user is not None:
            raise StokerError("give --api-key or a user in --url, not both")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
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
        async with self._request("GET", "models") as response:
            async with asyncio.timeout(_LISTING_SECONDS):
                cards = msgspec.json.decode(await response.read(), type=_Cards).data
        if not (cards := [card for card in cards if card.task in (None, "generate")]):
            raise StokerError(f"{self._shown} lists no language model")
        return min(cards, key=lambda card: card.loaded is False).id

    async def _stream(self, data: bytes, on_piece: Callable[[Piece], None]) -> None:
        is_finished = False
        async with self._request("POST", "chat/completions", data) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = msgspec.json.decode(line[5:], type=_Chunk)
                if chunk.error:
                    raise _error(chunk.error)
                choice = chunk.choices[0] if chunk.choices else _Choice()
                delta, count = choice.delta or _Delta(), (chunk.usage or _Usage()).completion_tokens
                reasoning = delta.reasoning or delta.reasoning_content or ""
                on_piece(Piece(delta.content or "", reasoning, choice.finish_reason, count))
                is_finished |= choice.finish_reason is not None
        if not is_finished:
            raise StokerError(f"{self._shown} broke off its answer")

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, data: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = (self._base / path).with_query(self._base.query)
        headers = self._headers | {"Content-Type": "application/json"}
        try:
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT, read_bufsize=_MAX_EVENT_BYTES) as session,
                session.request(
                    method, url, data=data, headers=headers, allow_redirects=False
                ) as response,
            ):
                if response.status != 200:
                    raise await self._refusal(response)
                yield response
        except aiohttp.ClientConnectorError as error:
            raise StokerError(f"cannot reach {self._shown}: {first_line(error)}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = type(error).__name__
            raise StokerError(f"the connection to {self._shown} failed ({cause})") from None
        except (msgspec.DecodeError, UnicodeDecodeError, aiohttp.http.HttpProcessingError):
            raise StokerError(f"{self._shown} does not answer as OpenAI's API does") from None

    async def _refusal(self, response: aiohttp.ClientResponse) -> StokerError:
        if response.status == 401:
            return StokerError(f"{self._shown} needs a valid key, in --api-key or STOKER_API_KEY")
        text = b""
        while more := await response.content.read(_MAX_ERROR_BYTES - len(text)):
            text += more
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return _error(msgspec.json.decode(text)["error"])
        return StokerError(f"{self._shown} answered with status {response.status}")


def _base_url(given: str) -> URL:
    """With or without a scheme and /v1."""
    try:
        url = URL(given.strip() if "://" in given else f"http://{given.strip()}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise StokerError("--url must be a server's address, such as http://127.0.0.1:8000")
    path = url.path.rstrip("/").removesuffix("/v1") + "/v1"
    return url.with_path(path).with_query(url.query)


def _error(given: object) -> RequestError:
    fields = given if isinstance(given, dict) else {}
    return RequestError(str(fields.get("message", given)), code=fields.get("code"))
