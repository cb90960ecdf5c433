"""What the commands that listen on a port share."""

import json
import os
from collections.abc import Callable
from typing import Any

from stoker.cli.options import with_options
from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError

Command = Callable[..., None]

_HELP = {
    "host": "Address to listen on.",
    "port": "0 takes a free one.",
    "grpc_port": "Also serve gRPC: tensor models, and a router's scores.",
    "api_key": "A key that clients must send. Repeat it for several.",
    "fleet_key": "A key with which routers and workers prove themselves to each other.",
    "allowed_origins": "Origins whose web pages may use the server: a list, or * for all.",
    "shutdown_timeout": "Seconds that running requests get to finish after SIGTERM.",
    "client_timeout": "Seconds for which a client may stall, sending or reading.",
    "ssl_certfile": "Serve HTTP and gRPC over TLS, with this PEM certificate chain.",
    "ssl_keyfile": "Its private key, unless that is in the same file.",
    "ssl_ca_certs": "The authorities that vouch for clients' certificates.",
    "ssl_cert_reqs": "A client's certificate is 0: not asked for, 1: optional, 2: required.",
    "ssl_ciphers": "OpenSSL's cipher list, for HTTP over TLS 1.2.",
}
_MODEL_HELP = {
    "max_queued_requests": "Most requests waiting for each model; more get 429.",
    "stuck_timeout": "Seconds after which an idle step fails the health checks. A busy one: 10x.",
}
_BODY_HELP = {
    "ignore_unknown_parameters": "Log a request's unsupported parameters and serve it, not 400.",
}
_WORKER_HELP = {
    "router": "The URL of a running router to join, and to leave on exit.",
    "admin_key": "That router's admin key.",
    "discover": "etcd://HOST:PORT/PREFIX: register there, for routers to find.",
    "advertise_url": "This server's URL as the router sees it.",
}
_ROUTER_HELP = {"admin_key": "A key with which workers may join, as they may with the fleet key."}
_PORT = {"min": 0, "max": 65535}
_SETTINGS = {"port": _PORT, "grpc_port": _PORT}


def _build(
    api_key: list[str] | None, allowed_origins: list[str] | None, **values: Any
) -> ServerConfig:
    # An unset shell variable must not open the server to everyone.
    if not api_key and not os.environ.get("STOKER_API_KEY", "unset").strip():
        raise StokerError("--host, --api-key and STOKER_API_KEY must not be empty")
    if values["fleet_key"] is None:
        values["fleet_key"] = os.environ.get("STOKER_FLEET_KEY")  # likewise: an empty one is weak
    origins = _origins(allowed_origins or [])
    return ServerConfig(api_keys=tuple(api_key or ()), allowed_origins=origins, **values)


def _origins(given: list[str]) -> tuple[str, ...]:
    """vLLM's JSON list, or origins with commas or spaces between them."""
    text = " ".join(given).strip()  # a variable's value comes split at its spaces
    if not text.startswith("["):
        return tuple(text.replace(",", " ").split())
    try:
        return tuple(map(str, json.loads(text)))
    except (ValueError, RecursionError) as error:
        raise StokerError(f"--allowed-origins is not one valid JSON list: {error}") from None


def _with_server_options(help: dict[str, str]) -> Callable[[Command], Command]:
    flags = dict.fromkeys(("api_key", "allowed_origins"), (list[str] | None, None))
    return with_options(ServerConfig, help, "Server", _build, flags, _SETTINGS)


with_serve_options = _with_server_options(_HELP | _BODY_HELP | _MODEL_HELP | _WORKER_HELP)
with_worker_options = _with_server_options(_HELP | _WORKER_HELP)
with_router_options = _with_server_options(_HELP | _BODY_HELP | _ROUTER_HELP)
