"""`stoker triton-worker`: a Triton server as a worker, which a router can use like any other."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stoker.config.server import ServerConfig
from stoker.entrypoints.membership import check_membership, joined
from stoker.entrypoints.server import Server
from stoker.protocol.errors import StokerError
from stoker.server.worker_routes import status_route
from stoker.tensor import TritonWorker
from stoker.utils.signals import WAKE_SECONDS

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 35  # Triton waits 30 for its models
# Leads Triton's process group. Its input ends when this process does, however that comes about,
# and it then ends the group: first gently, so that Triton can remove its shared memory.
_GUARD = "trap '' TERM HUP; read -r _; kill -s TERM 0; sleep 5; kill -s KILL 0"


def attach(
    address: str, config: ServerConfig, child: subprocess.Popen[bytes] | None = None
) -> None:
    """Serves a running Triton until interrupted, then leaves the router and drains."""

    def check_child() -> None:
        if child is not None and child.poll() is not None:
            raise StokerError(f"Triton ended with status {child.returncode}; its log is above")

    check_membership(config)
    triton = TritonWorker(address)
    server = Server(config)
    server.add_predictor(triton)
    server.app.include_router(status_route(None, triton))
    server.lifetimes.append(triton.running)
    server.hooks.abort.append(triton.abort)
    with server.listen() as http:
        logger.info("Listening at %s, which answers 503 until Triton at %s does", http.url, address)
        while triton.problem is not None:
            check_child()
            time.sleep(0.05)
        with joined(config, http.url):
            ready = dict.fromkeys(state.name for state in triton.states() if state.info)
            logger.info("Serving %s at %s", ", ".join(ready) or "no models yet", http.url)
            while child is not None:
                check_child()
                time.sleep(WAKE_SECONDS)
            http.wait()


def launch(program: str, repository: Path, flags: Sequence[str], config: ServerConfig) -> None:
    """Starts Triton with only its gRPC port, on loopback, and ends it after the last request."""
    if shutil.which(program) is None:
        raise StokerError(f"cannot find the program {program}; name it with --tritonserver")
    if not repository.is_dir():
        raise StokerError(f"there is no folder {repository}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(program, f"--model-repository={repository.absolute()}"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}"),
        *("--allow-http=false", "--allow-metrics=false", "--exit-on-error=false", *flags),
    ]
    with _running(command) as child:
        attach(f"127.0.0.1:{port}", config, child)


@contextmanager
def _running(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    # A group of their own, so that Ctrl-C does not end Triton before its requests have drained.
    guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
    with guard, ExitStack() as stack:
        stack.callback(os.killpg, guard.pid, signal.SIGKILL)
        try:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=guard.pid)
        except OSError as error:
            raise StokerError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            yield child
        finally:
            child.terminate()
            try:
                child.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                logger.warning("Triton did not end in %d seconds", _EXIT_SECONDS)
