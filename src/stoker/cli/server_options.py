"""The flags that `serve`, `route` and `triton-worker` share."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import typer

from stoker.cli.help import Group
from stoker.cli.options import Handler, option, parameter, with_config, with_flags
from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError
from stoker.utils.logs import LogFormat, LogLevel, set_up_logging

port_option = partial(option, metavar="PORT", min=0, max=65535)
_security = partial(option, Group.SECURITY)
_timeout = partial(option, Group.TIMEOUTS, metavar="SECONDS")
_fleet = partial(option, Group.FLEET)

_LISTS = ("allowed_origins", "allowed_media_domains")
_COMMON = {
    "host": option(Group.NETWORK, "The address to listen on.", "ADDRESS"),
    "port": port_option(Group.NETWORK, "The HTTP port. 0 takes a free one, which is logged."),
    "grpc_port": port_option(Group.NETWORK, "Also serve gRPC: tensor models, a router's scores."),
    "api_key": _security("A key that clients must send. Repeat it for several.", "KEY"),
    "fleet_key": _security(
        "At least 32 random characters, with which routers and workers authenticate each other.",
        "KEY",
    ),
    "allowed_origins": _security(
        "Origins whose web pages may use the server: with commas, as a JSON list, or *.", "LIST"
    ),
    "ssl_certfile": _security("Serve HTTP and gRPC over TLS, with this PEM chain.", "FILE"),
    "ssl_keyfile": _security("The certificate's key, unless it is in the same file.", "FILE"),
    "ssl_ca_certs": _security("The CAs that sign clients' certificates.", "FILE"),
    "ssl_cert_reqs": _security("A client's certificate is 0: unasked, 1: optional, 2: required."),
    "ssl_ciphers": _security("OpenSSL's cipher list, for TLS 1.2.", "LIST"),
    "shutdown_timeout": _timeout("How long running requests get to finish after SIGTERM."),
    "client_timeout": _timeout("How long a client may stall, sending or reading."),
}
_MODELS = {
    "stuck_timeout": _timeout(
        "How long an idle step may last before health checks fail. A busy one gets ten times that."
    ),
    "max_queued_requests": option(Group.TIMEOUTS, "Most requests waiting for each model."),
}
_BODIES = {
    "allowed_media_domains": _security(
        "Hosts from which images' URLs are fetched: with commas, or as a JSON list. Default: none, "
        "so only data: URLs are read.",
        "LIST",
    ),
    "ignore_unknown_parameters": option(
        Group.REQUESTS, "Drop and log a request's unsupported parameters, in place of a 400."
    ),
}
_WORKER = {
    "router": _fleet("A running router to join, and to leave on exit.", "URL"),
    "admin_key": _fleet("The router's admin key. Without it, --fleet-key is used.", "KEY"),
    "discover": _fleet("Register at etcd://HOST:PORT/PREFIX, for routers to find.", "URL"),
    "advertise_url": _fleet(
        "This server's URL as routers see it. A host of 0.0.0.0 stands for the address that it "
        "joins from. Default: where it listens.",
        "URL",
    ),
}
_TRANSFER = {
    "role": _fleet("prefill computes long prompts for the others, and decode leaves them to it."),
    "kv_transfer_bandwidth": _fleet(
        "Most MB a second of KV blocks to send to other workers. 0 turns transfer off.", "MBPS"
    ),
    "kv_transfer_timeout": _fleet("How long a worker with KV blocks may be silent.", "SECONDS"),
    "worker_ca_certs": _fleet("The CAs that sign the other https workers.", "FILE"),
}
_METRICS = {
    "host": option(Group.NETWORK, "The address for metrics.", "ADDRESS", "--host", "--url"),
    "port": port_option(Group.NETWORK, "The port for metrics. 0 takes a free one."),
}
_ROUTER = {"admin_key": _security("A key with which workers may join, as with --fleet-key.", "KEY")}


def _build(api_key: list[str] | None, **values: Any) -> ServerConfig:
    # An unset shell variable must not open the server to everyone.
    if not api_key and not os.environ.get("STOKER_API_KEY", "unset").strip():
        raise StokerError("--host, --api-key and STOKER_API_KEY must not be empty")
    if values["fleet_key"] is None:
        values["fleet_key"] = os.environ.get("STOKER_FLEET_KEY")  # likewise: an empty one is weak
    for name in values.keys() & _LISTS:
        values[name] = _listed(name, values[name] or [])
    return ServerConfig(api_keys=tuple(api_key or ()), **values)


def _listed(name: str, given: list[str]) -> tuple[str, ...]:
    """vLLM's JSON list, or values with commas or spaces between them."""
    text = " ".join(given).strip()  # a variable's value comes split at its spaces
    if not text.startswith("["):
        return tuple(text.replace(",", " ").split())
    try:
        return tuple(map(str, json.loads(text)))
    except (ValueError, RecursionError) as error:
        flag = name.replace("_", "-")
        raise StokerError(f"--{flag} is not one valid JSON list: {error}") from None


def _with_server_options(options: dict[str, Any]) -> Callable[[Handler], Handler]:
    lists = dict.fromkeys(("api_key", *_LISTS), (list[str] | None, None))
    return with_config(ServerConfig, _COMMON | options, _build, lists)


with_serve_options = _with_server_options(_BODIES | _MODELS | _WORKER | _TRANSFER)
with_worker_options = _with_server_options(_WORKER)
with_batch_options = with_config(
    ServerConfig,
    _BODIES | _METRICS,
    lambda allowed_media_domains, **values: ServerConfig(
        allowed_media_domains=_listed("allowed_media_domains", allowed_media_domains or []),
        **values,
    ),
    {"allowed_media_domains": (list[str] | None, None)},
)
with_router_options = _with_server_options(_BODIES | _ROUTER)


def _use_as_defaults(context: typer.Context, path: Path | None) -> Path | None:
    """The parser looks at flags, then at variables, and only then at the file's values."""
    if path is not None:
        from stoker.cli.config_file import read_config

        context.default_map = read_config(path, context)
    return path


def with_process_options(handler: Handler) -> Handler:
    """Adds the config file and the log. Apply it last, so that logging is set up first."""
    process = partial(option, Group.PROCESS)
    text = "YAML whose keys are flags, as in `port: 8000`. Flags and variables override it."
    file = process(text, "FILE", is_eager=True, callback=_use_as_defaults)
    level = process("debug adds a line for each request.", case_sensitive=False)
    added = [
        parameter("config", Path | None, None, file),
        parameter("log_format", LogFormat, "text", process("json writes an object on each line.")),
        parameter("log_level", LogLevel, "info", level),
    ]

    def run(config: Path | None, log_format: LogFormat, log_level: LogLevel, **values: Any) -> None:
        set_up_logging(log_format, log_level)
        handler(**values)

    return with_flags(handler, added, run)
