"""CORS: which web pages may use a server. Requests without an `Origin` pass untouched."""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config.server import ServerConfig
from stoker.protocol.errors import ForbiddenError
from stoker.server.errors import error_response
from stoker.server.http_responses import MATCHED_TOKENS_HEADER, WORKER_HEADER
from stoker.utils.logs import REQUEST_ID_HEADER

_EXPOSED_HEADERS = (
    REQUEST_ID_HEADER,
    WORKER_HEADER,
    MATCHED_TOKENS_HEADER,
    "retry-after",
    "inference-header-content-length",
)


class ForeignOriginError(ForbiddenError):
    """The request comes from a page of another site."""


class ForeignHostError(ForbiddenError):
    """The page reached this server under a name that may be another site's: DNS rebinding."""


def restrict_origins(app: ASGIApp, config: ServerConfig) -> ASGIApp:
    if config.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    # A page cannot make a browser add a key that the page does not know.
    if config.api_keys or "*" in config.allowed_origins:
        return app
    return _OriginMiddleware(app, config)


class _OriginMiddleware:
    """CORS only keeps a foreign page from reading the response. This refuses its request."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._allowed = config.allowed_origins
        machine = socket.gethostname().lower()
        short = machine.partition(".")[0]
        self._own_names = {"localhost", config.host.lower(), machine, short, f"{short}.local"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers = self._app, Headers(scope=scope)
        origin = headers.get("origin")
        if origin is not None and (error := self._objection(origin, headers.get("host", ""))):
            app = error_response(error, scope["path"])
        await app(scope, receive, send)

    def _objection(self, origin: str, host: str) -> ForbiddenError | None:
        if origin in self._allowed:
            return None
        if origin == "null":  # any site can make such a page, in a sandboxed frame
            return ForeignOriginError(
                "pages without an origin, such as local files, may not use this server; serve the "
                "page from one that --allowed-origins lists, or start the server with --api-key"
            )
        advice = f"start the server with --allowed-origins {origin}, or with --api-key"
        # Either scheme, since a proxy may have taken TLS off.
        if origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            return ForeignOriginError(f"pages of another origin may not use this server; {advice}")
        if not self._is_own(host):
            return ForeignHostError(f"this server does not know {host} as its own name; {advice}")
        return None

    def _is_own(self, host: str) -> bool:
        """Whether no one else's DNS can lead here: an own name, an IP address or *.localhost."""
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if name not in self._own_names and not name.endswith(".localhost"):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
