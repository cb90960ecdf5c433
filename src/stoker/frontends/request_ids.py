"""Gives each request an id, which its answer and its log lines carry."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.core.logs import REQUEST_ID_HEADER, adopt_request_id

logger = logging.getLogger(__name__)

_HEADER = REQUEST_ID_HEADER.encode()
_MAX_LOGGED_PATH = 200


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = next((value for name, value in scope["headers"] if name == _HEADER), b"")
        # Never reset: the task is this request's own, and uvicorn logs a failure in it afterwards.
        own = adopt_request_id(given.decode("latin-1")).encode()
        started_at, status = time.monotonic(), None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_HEADER, own)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if logger.isEnabledFor(logging.DEBUG):
                _log_request(scope, status, time.monotonic() - started_at)


def _log_request(scope: Scope, status: int | None, seconds: float) -> None:
    """Without the query, which may hold a secret."""
    method, path = scope["method"], quote(scope["path"][:_MAX_LOGGED_PATH])
    fields = {"method": method, "path": path, "status": status, "seconds": round(seconds, 4)}
    outcome = status or "unanswered"
    logger.debug("%s %s %s in %.3f s", method, path, outcome, seconds, extra={"fields": fields})
