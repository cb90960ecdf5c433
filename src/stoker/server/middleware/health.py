"""Whether a server is alive, whether it takes new work, and how much work it has yet to finish."""

from collections.abc import Callable

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.protocol.errors import UnavailableError
from stoker.protocol.kv_transfer import BLOCKS_PATH, LOOKUP_PATH
from stoker.protocol.worker_protocol import EVENTS_PATH, LIVE_PATH, STATUS_PATH
from stoker.server.errors import error_response

# Refused during a shutdown. Other GETs pass, so that metrics can be watched to the end.
_REFUSED_GETS = ("/health", "/ready", STATUS_PATH, EVENTS_PATH)
_ALLOWED_POSTS = (LOOKUP_PATH, BLOCKS_PATH)  # with which others save what it has cached


class Health:
    """Shared by a server's HTTP and gRPC ports. Only the event loop changes `num_running`."""

    def __init__(self) -> None:
        self.liveness_checks: list[Callable[[], None]] = []
        self.is_draining = False
        self.num_running = 0  # requests that a shutdown waits for

    def check_alive(self) -> None:
        """Liveness: raises UnavailableError if a restart is needed, not for loading or draining."""
        for check in self.liveness_checks:
            check()

    def check_open(self) -> None:
        if self.is_draining:
            raise UnavailableError("the server is shutting down")


class HealthMiddleware:
    """Answers liveness probes, counts running requests, and refuses new ones in a shutdown."""

    def __init__(self, app: ASGIApp, health: Health) -> None:
        self._app = app
        self._health = health

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        health, app, path = self._health, self._app, scope["path"]
        is_work = scope["method"] != "GET"
        try:
            if (is_work and path not in _ALLOWED_POSTS) or path.endswith(_REFUSED_GETS):
                health.check_open()
            elif path == LIVE_PATH:
                health.check_alive()
                app = Response()
        except UnavailableError as error:
            app, is_work = _refusal(error, path), False
        health.num_running += is_work
        try:
            await app(scope, receive, send)
        finally:
            health.num_running -= is_work


def _refusal(error: UnavailableError, path: str) -> Response:
    response = error_response(error, path)
    response.headers["Connection"] = "close"  # so that a balancer can send the retry elsewhere
    return response
