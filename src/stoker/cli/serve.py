"""`stoker serve`."""

import os
import signal
from contextlib import suppress
from typing import Annotated

from stoker.cli.options import option, with_engine_options
from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError


@with_engine_options
def serve(
    engine: EngineConfig,
    host: Annotated[str, option("host", "Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("port", "0 takes a free one.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        option("served_model_name", "The model's name in the API. Repeat it for aliases."),
    ] = None,
    api_key: Annotated[
        list[str] | None, option("api_key", "A key that clients must send. Repeat it for several.")
    ] = None,
) -> None:
    """Serve a model over OpenAI's API."""
    from stoker.api.serve import ServerConfig, serve

    # An unset shell variable must not open the server to everyone.
    keys = api_key or [os.environ.get("STOKER_API_KEY", "unset")]
    if not host.strip() or not all(key.strip() for key in keys):
        raise StokerError("--host, --api-key and STOKER_API_KEY must not be empty")
    # HTTP strips a header's outer whitespace, so a key that kept it could never match.
    config = ServerConfig(
        host, port, tuple(served_model_name or ()), tuple(key.strip() for key in api_key or ())
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        serve(engine, config)
