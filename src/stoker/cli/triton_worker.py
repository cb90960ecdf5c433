"""`stoker triton-worker`."""

from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.help import Group
from stoker.cli.options import option
from stoker.cli.server_options import with_worker_options
from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError
from stoker.utils.signals import until_signalled


@with_worker_options
def triton_worker(
    server: ServerConfig,
    flags: Annotated[
        list[str] | None, typer.Argument(help="After --, more flags for the Triton it launches.")
    ] = None,
    triton: Annotated[
        str | None, option(Group.TRITON, "Attach to a running Triton's gRPC port.", "HOST:PORT")
    ] = None,
    model_repository: Annotated[
        Path | None, option(Group.TRITON, "Launch Triton on this repository, on loopback.", "DIR")
    ] = None,
    tritonserver: Annotated[str, option(Group.TRITON, "What to launch.", "PATH")] = "tritonserver",
) -> None:
    """Put a Triton server behind a router.

    It needs --triton or --model-repository. If a Triton that it launched ends, so does the worker.
    """
    from stoker.entrypoints.triton_worker import attach, launch

    with until_signalled():
        if model_repository is not None and triton is None:
            launch(tritonserver, model_repository, flags or (), server)
        elif triton is not None and model_repository is None and not flags:
            address = triton.removeprefix("grpc://")
            if "/" in address or not address.rpartition(":")[2].isdecimal():
                raise StokerError(f"--triton must be like 127.0.0.1:8001, not {triton!r}")
            attach(address, server)
        else:
            raise StokerError("give either --triton HOST:PORT or --model-repository DIR [-- FLAGS]")
