"""What the commands that listen on a port share."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

from stoker.cli.options import option
from stoker.core.errors import StokerError

if TYPE_CHECKING:
    from stoker.api.http_server import ServerConfig

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000

Host = Annotated[str, option("host", "Address to listen on.")]
Port = Annotated[int, option("port", "0 takes a free one.", min=0, max=65535)]
ApiKeys = Annotated[
    list[str] | None, option("api_key", "A key that clients must send. Repeat it for several.")
]


def server_config(host: str, port: int, api_keys: list[str] | None) -> "ServerConfig":
    from stoker.api.http_server import ServerConfig

    # An unset shell variable must not open the server to everyone.
    keys = api_keys or [os.environ.get("STOKER_API_KEY", "unset")]
    if not host.strip() or not all(key.strip() for key in keys):
        raise StokerError("--host, --api-key and STOKER_API_KEY must not be empty")
    # HTTP strips a header's outer whitespace, so a key that kept it could never match.
    return ServerConfig(host, port, tuple(key.strip() for key in api_keys or ()))


@contextmanager
def until_signalled() -> Iterator[None]:
    """SIGTERM and Ctrl-C both end the block, and the command succeeds."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield
