"""Gives each request an id, which its answer and its log lines carry, and logs its end."""

import logging
import time
from collections.abc import Set
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.protocol.worker_protocol import LIVE_PATH, STATUS_PATH
from stoker.server.refusals import Cause, cause_of_request, log_refusal, masked_route
from stoker.utils.logs import REQUEST_ID_HEADER, adopt_request_id

logger = logging.getLogger(__name__)

_HEADER = REQUEST_ID_HEADER.encode()
_MAX_LOGGED_PATH = 200
_PROBES = ("/health", "/ready", LIVE_PATH, STATUS_PATH)  # for which "not now" is an answer


class RequestIds:
    def __init__(self, app: ASGIApp, route_words: Set[str]) -> None:
        self._app = app
        self._route_words = route_words

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = next((value for name, value in scope["headers"] if name == _HEADER), b"")
        # Never reset: the task is this request's own, and uvicorn logs a failure in it afterwards.
        own = adopt_request_id(given.decode("latin-1")).encode()
        started_at, status = time.monotonic(), None
        cause_of_request.set(cause := Cause())

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_HEADER, own)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            # An error within a stream comes after its 200.
            failure = status if status and status >= 400 else cause.status
            if failure and not (failure in (400, 503) and scope["path"].endswith(_PROBES)):
                route = masked_route(scope["method"], scope["path"], self._route_words)
                log_refusal(route, failure, cause)
            if logger.isEnabledFor(logging.DEBUG):
                _log_request(scope, status, time.monotonic() - started_at)


def _log_request(scope: Scope, status: int | None, seconds: float) -> None:
    """Without the query, which may hold a secret."""
    method, path = scope["method"], quote(scope["path"][:_MAX_LOGGED_PATH])
    fields = {"method": method, "path": path, "status": status, "seconds": round(seconds, 4)}
    outcome = status or "unanswered"
    logger.debug("%s %s %s in %.3f s", method, path, outcome, seconds, extra={"fields": fields})
