"""Requests from the command line to a running server or router, with faults in the user's terms."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
import msgspec
from yarl import URL

from stoker.protocol.errors import RequestError, StokerError, connection_failure

# By default there is no limit on silence: a model may have to load, and Ctrl-C ends the wait.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
_MAX_LINE_BYTES = 2**20
_MAX_ERROR_BYTES = 2**14


class _Card(msgspec.Struct):
    id: str
    task: str | None = None
    loaded: bool | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


class ServerClient:
    """`url` may lack its scheme, and may end in /v1. Paths lie under `prefix`."""

    def __init__(self, url: str, api_key: str | None, prefix: str, api_name: str) -> None:
        self._base = _base_url(url, prefix)
        self._api_name = api_name
        self.address = self._base.with_user(None).with_query(None)  # with no secret, for messages
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise StokerError("the API key must be printable ASCII")
        if key and self._base.user is not None:
            raise StokerError("give --api-key or a user in --url, not both")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    @asynccontextmanager
    async def request(
        self, method: str, path: str, data: bytes | None = None, seconds: float | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """`seconds` limits the whole exchange. The block's failures to decode are reworded too."""
        url = (self._base / path).with_query(self._base.query)
        headers = self._headers | {"Content-Type": "application/json"}
        try:
            async with (
                asyncio.timeout(seconds),
                aiohttp.ClientSession(timeout=_TIMEOUT, read_bufsize=_MAX_LINE_BYTES) as session,
                session.request(
                    method, url, data=data, headers=headers, allow_redirects=False
                ) as response,
            ):
                if response.status != 200:
                    raise await self._refusal(response)
                yield response
        except aiohttp.ClientConnectorError as error:
            raise StokerError(f"cannot reach {self.address}: {connection_failure(error)}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = type(error).__name__
            raise StokerError(f"the connection to {self.address} failed ({cause})") from None
        except (msgspec.DecodeError, UnicodeDecodeError, aiohttp.http.HttpProcessingError):
            raise StokerError(f"{self.address} does not answer as {self._api_name} does") from None

    async def _refusal(self, response: aiohttp.ClientResponse) -> StokerError:
        if response.status == 401:
            return StokerError(f"{self.address} needs a valid key, in --api-key or STOKER_API_KEY")
        text = b""
        while more := await response.content.read(_MAX_ERROR_BYTES - len(text)):
            text += more
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return server_error(msgspec.json.decode(text)["error"])
        return StokerError(f"{self.address} answered with status {response.status}")


def first_language_model(listing: bytes) -> str | None:
    """In an answer of /v1/models. A loaded one comes before any that waits on disk."""
    cards = msgspec.json.decode(listing, type=_Cards).data
    cards = [card for card in cards if card.task in (None, "generate")]
    return min(cards, key=lambda card: card.loaded is False).id if cards else None


def server_error(given: object) -> RequestError:
    """From the `error` of an answer: OpenAI's object, or a text."""
    fields = given if isinstance(given, dict) else {}
    return RequestError(str(fields.get("message", given)), code=fields.get("code"))


def _base_url(given: str, prefix: str) -> URL:
    try:
        url = URL(given.strip() if "://" in given else f"http://{given.strip()}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise StokerError("--url must be a server's address, such as http://127.0.0.1:8000")
    path = url.path.rstrip("/").removesuffix("/v1") + prefix
    return url.with_path(path).with_query(url.query)
