"""Gives each request an id, and logs refusals at a bounded rate, in none of the client's words.

An error's message may quote the request, and so may a path or the name of a field. So the cause is
given as the error's type and the place that raised it, and only words that Stoker knows are kept.
"""

import logging
import re
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.protocol.worker_protocol import LIVE_PATH, STATUS_PATH
from stoker.utils.logs import REQUEST_ID_HEADER, adopt_request_id

logger = logging.getLogger(__name__)

WINDOW_SECONDS = 60
MAX_LINES = 100  # in a window
MAX_LINES_OF_A_KIND = 5  # so that a flood of one kind hides no other

_HEADER = REQUEST_ID_HEADER.encode()
_MAX_LOGGED_PATH = 200
_PROBES = ("/health", "/ready", LIVE_PATH, STATUS_PATH)  # for which "not now" is an answer
_MAX_SEGMENTS = 6
_PACKAGE = Path(__file__).parents[2]
_KSERVE_WORDS = (
    "v2 models versions infer generate generate_stream ready live config stats repository index "
    "load unload"
)


@dataclass
class Cause:
    status: int | None = None
    kind: str | None = None
    field: str | None = None
    origin: str | None = None  # the file and the function that raised it


# Why the current HTTP request failed. Tasks and threads inherit it, so it is changed in place.
_request_cause: ContextVar[Cause | None] = ContextVar("request_cause", default=None)


def cause_of(error: Exception, status: int, param: str | None) -> Cause:
    kind = None if type(error) is HTTPException else type(error).__name__
    origin = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (file := frame.f_code.co_filename).startswith(f"{_PACKAGE}/"):
            origin = f"{file.removeprefix(f'{_PACKAGE}/')}:{frame.f_code.co_name}"
    return Cause(status, kind, param, origin)


def note_refusal(error: Exception, status: int, param: str | None) -> None:
    """Keeps the cause for the line that is logged when the HTTP request ends."""
    if (noted := _request_cause.get()) is not None:
        vars(noted).update(vars(cause_of(error, status, param)))


def _route_words(routes: Iterable[Any]) -> Set[str]:
    """The segments of the paths of FastAPI's routes, and of KServe's."""
    words = set(_KSERVE_WORDS.split())
    for route in routes:
        if inner := getattr(route, "original_router", None):  # newer FastAPI does not flatten
            words |= _route_words(inner.routes)
        else:
            words.update(route.path.split("/"))
    return words


def _masked_route(method: str, path: str, words: Set[str]) -> str:
    """The route with unknown segments masked: `GET /v1/responses/*`."""
    segments = path.split("/", _MAX_SEGMENTS)
    return f"{method} {'/'.join(each if each in words else '*' for each in segments)}"


class _RateLimit:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # a process may run several servers
        self._ends_at = 0.0
        self._lines: Counter[object] = Counter()
        self._num_left_out = 0

    def spend(self, kind: object) -> int | None:
        """None if the line is over the limit, else the number of lines dropped since the last."""
        with self._lock:
            if (now := time.monotonic()) >= self._ends_at:
                self._ends_at, self._lines = now + WINDOW_SECONDS, Counter()
            if self._lines[kind] >= MAX_LINES_OF_A_KIND or self._lines.total() >= MAX_LINES:
                self._num_left_out += 1
                return None
            self._lines[kind] += 1
            num_left_out, self._num_left_out = self._num_left_out, 0
            return num_left_out


_rate_limit = _RateLimit()


def log_refusal(route: str, status: int, cause: Cause) -> None:
    """`route` must not be the client's text."""
    kind = cause.kind or HTTPStatus(status).phrase
    if (num_left_out := _rate_limit.spend((route, status, kind, cause.origin))) is None:
        return
    field = cause.field and _known_field(cause.field)
    text = f"Refused {route} with {status}: {kind}"
    text += f", field {field}" if field else ""
    text += f", from {cause.origin}" if cause.origin else ""
    text += f" ({num_left_out} earlier refusals were not logged)" if num_left_out else ""
    fields = {"route": route, "status": status, "error": kind, "field": field}
    fields |= {"raised_in": cause.origin, "not_logged": num_left_out}
    logger.info("%s", text, extra={"fields": fields})


def _known_field(param: str) -> str:
    """The outermost name if Stoker knows it, else `*`. Inner names may be the client's own."""
    name = re.split(r"[.\[]", param, maxsplit=1)[0]
    return name if name in _field_names(BaseModel) else "*"


def _field_names(model: type[BaseModel]) -> Iterator[str]:
    """The fields of Stoker's request bodies, with their aliases and the unsupported ones."""
    for each in model.__subclasses__():
        if each.__module__.startswith("stoker."):
            yield from each.model_fields
            for table in ("aliases", "accepted_when_off", "advice"):
                yield from getattr(each, table, ())
            yield from _field_names(each)


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp, routes: Iterable[Any]) -> None:
        self._app = app
        self._route_words = _route_words(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = next((value for name, value in scope["headers"] if name == _HEADER), b"")
        # Never reset: the task is this request's own, and uvicorn logs a failure in it afterwards.
        request_id = adopt_request_id(given.decode("latin-1")).encode()
        started_at, status = time.monotonic(), None
        _request_cause.set(cause := Cause())

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_HEADER, request_id)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            # An error within a stream comes after its 200.
            failure = status if status and status >= 400 else cause.status
            if failure and not (failure in (400, 503) and scope["path"].endswith(_PROBES)):
                route = _masked_route(scope["method"], scope["path"], self._route_words)
                log_refusal(route, failure, cause)
            if logger.isEnabledFor(logging.DEBUG):
                _log_request(scope, status, time.monotonic() - started_at)


def _log_request(scope: Scope, status: int | None, seconds: float) -> None:
    """Logs one line for a request, without the query, which may hold a secret."""
    method, path = scope["method"], quote(scope["path"][:_MAX_LOGGED_PATH])
    fields = {"method": method, "path": path, "status": status, "seconds": round(seconds, 4)}
    outcome = status or "unanswered"
    logger.debug("%s %s %s in %.3f s", method, path, outcome, seconds, extra={"fields": fields})
