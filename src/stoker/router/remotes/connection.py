"""HTTP to one worker, with every failure sorted by who is at fault."""

import asyncio
import errno
import math
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec

from stoker.protocol.errors import (
    LoadError,
    RequestError,
    StokerError,
    connection_failure,
    first_line,
)
from stoker.protocol.fleet_key import HELLO_PATH
from stoker.protocol.worker_protocol import LOAD_SECONDS_HEADER
from stoker.utils.logs import REQUEST_ID_HEADER, request_id

T = TypeVar("T")

NO_LIMIT = math.inf  # as `seconds`

_CONNECT_SECONDS = 3
_IDLE_SECONDS = 4  # vLLM and SGLang close a connection that has been idle for 5
_REQUEST_AT_FAULT = (400, 413, 422)
_MAX_ERROR_BYTES = 2**14
_BUFFER_BYTES = 2**16  # about what is read ahead of a slow client


class WorkerError(StokerError):
    """The worker failed, and another may not."""


class WorkerUnreachableError(WorkerError):
    """The worker never saw the request."""


class WorkerTimeoutError(WorkerError):
    """The worker did not answer in time."""


class WorkerBusyError(WorkerError):
    """The worker turned the request away: it is loading, draining or unhealthy."""


class WorkerFullError(WorkerBusyError):
    """The worker is healthy, but has no room for the request now."""


class WorkerLoadError(WorkerError):
    """The worker cannot load the model. The message is its own, and is meant for the client."""


class MissingRouteError(WorkerError):
    """The worker answered 404 or 405."""


class KeyRefusedError(WorkerError):
    """The worker answered 401 or 403."""


class Reply(NamedTuple):
    content_type: str
    chunks: AsyncIterator[bytes]
    load_seconds: float = 0  # that the request waited there for its model


class _Tokens(msgspec.Struct):
    tokens: list[int]


class Connection:
    def __init__(self, url: str, timeout_seconds: float, tls: ssl.SSLContext | None) -> None:
        """`timeout_seconds` is the default limit of `fetch`, and so of a health check."""
        self._tls = tls
        self.url = url
        self.timeout_seconds = timeout_seconds
        self.bearer_token: str | None = None
        self._session: aiohttp.ClientSession | None = None
        self.num_open = 0  # requests, of any kind
        self._waits: dict[asyncio.Timeout, float] = {}  # with the time at which each began

    def abandon(self, silent_seconds: float = 0) -> None:
        """Fails the requests that have received nothing for `silent_seconds`."""
        now = time.monotonic()
        for wait, began_at in self._waits.items():
            if now - began_at >= silent_seconds and not wait.expired():
                wait.reschedule(0)

    async def close(self) -> None:
        """Fails every request in flight."""
        self.abandon()  # closing a session does not wake those that read from it
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    @asynccontextmanager
    async def open(
        self,
        path: str,
        body: bytes | AsyncIterator[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        seconds: float | None = None,
        buffer_bytes: int = _BUFFER_BYTES,
    ) -> AsyncIterator[Reply]:
        """Yields a 200 response, and raises for any other. Leaving early cancels the request."""
        self.num_open += 1
        try:
            async with await self._send(path, body, headers, seconds, buffer_bytes) as response:
                chunks = self._chunks(response)
                if response.status != 200:
                    raise await _response_error(response.status, chunks)
                yield Reply(response.content_type, chunks, _load_seconds(response.headers))
        finally:
            self.num_open -= 1

    async def _send(
        self,
        path: str,
        body: object,
        headers: Mapping[str, str] | None,
        seconds: float | None,
        buffer_bytes: int,
    ) -> aiohttp.ClientResponse:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self._tls or True
                ),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"Content-Type": "application/json"},
            )
        if self.bearer_token is not None and not path.startswith(HELLO_PATH):
            headers = {"Authorization": f"Bearer {self.bearer_token}", **(headers or {})}
        if own_id := request_id.get():
            headers = {REQUEST_ID_HEADER: own_id, **(headers or {})}
        return await self._wait_for(
            self._session.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=body,
                headers=headers,
                allow_redirects=False,
                read_bufsize=buffer_bytes,
                timeout=aiohttp.ClientTimeout(
                    total=None if seconds == NO_LIMIT else seconds, sock_connect=_CONNECT_SECONDS
                ),
            )
        )

    def _chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        session = self._session

        async def chunks() -> AsyncIterator[bytes]:
            while session is not None and not session.closed:
                if not (chunk := await self._wait_for(response.content.readany())):
                    return
                yield chunk
            raise WorkerError("the connection to it was closed")

        return chunks()

    async def fetch(
        self,
        path: str,
        body: object | None = None,
        seconds: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        data = None if body is None else msgspec.json.encode(body)
        async with self.open(path, data, headers, seconds or self.timeout_seconds) as reply:
            return b"".join([chunk async for chunk in reply.chunks])

    async def fetch_json(
        self,
        path: str,
        schema: type[T],
        body: object | None = None,
        seconds: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        try:
            return msgspec.json.decode(await self.fetch(path, body, seconds, headers), type=schema)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise WorkerError(f"its answer at {path} cannot be read: {error}") from None

    async def tokenize(self, body: object, seconds: float | None = None) -> list[int]:
        return (await self.fetch_json("/tokenize", _Tokens, body, seconds)).tokens

    async def _wait_for(self, step: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(None) as wait:
                self._waits[wait] = time.monotonic()
                try:
                    return await step
                finally:
                    del self._waits[wait]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _worker_error(error) from None


def _load_seconds(headers: Mapping[str, str]) -> float:
    try:
        seconds = float(headers.get(LOAD_SECONDS_HEADER, 0))
    except ValueError:
        return 0
    return seconds if 0 <= seconds < math.inf else 0


def reported_error(status: object, body: Any) -> StokerError:
    """The exception for an error body, in any of the shapes that servers use."""
    details = body.get("error", body) if isinstance(body, dict) else body
    if not isinstance(details, dict):
        details = {"message": details}
    message = " ".join(str(details.get("message") or details.get("detail") or "").split())
    given_status = status or details.get("code")
    if given_status in _REQUEST_AT_FAULT:
        param, code = (details.get(key) for key in ("param", "code"))
        return RequestError(
            message or "the worker refused the request",
            param if isinstance(param, str) else None,
            code if isinstance(code, str) else None,
        )
    if details.get("code") == LoadError.code:
        return WorkerLoadError(message)
    if status in (401, 403):
        if "--fleet-key" in message:
            return KeyRefusedError(f"it answered {status}; give the router its --fleet-key")
        return KeyRefusedError(f"it answered {status}; give its key with --worker-api-key")
    error_type = MissingRouteError if status in (404, 405) else WorkerError
    if given_status in (429, 503):
        is_full = given_status == 429 or "queue is full" in message  # SGLang says so with a 503
        error_type = WorkerFullError if is_full else WorkerBusyError
    return error_type(
        f"it answered {status or 'with an error'}: {message[:200]}".removesuffix(": ")
    )


async def _response_error(status: int, chunks: AsyncIterator[bytes]) -> StokerError:
    text = b""
    async for chunk in chunks:
        text += chunk
        if len(text) > _MAX_ERROR_BYTES:
            break
    try:
        body = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        body = text.decode(errors="replace")
    return reported_error(status, body)


def _worker_error(error: Exception) -> WorkerError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", None) or first_line(error)
        return WorkerUnreachableError(
            f"its certificate is not trusted: {cause.rstrip('.')}; see --worker-ca-certs"
        )
    if isinstance(error, aiohttp.ClientConnectorError):
        if error.errno in (errno.EMFILE, errno.ENFILE):  # which is no fault of the worker's
            return WorkerFullError("the router has too many open files to connect to it")
        return WorkerUnreachableError(f"it cannot be reached: {connection_failure(error)}")
    if isinstance(error, TimeoutError):
        return WorkerTimeoutError("it did not answer in time")
    return WorkerError("the connection to it broke")
