"""Stoker, Triton and MLServer, each started on loopback, for tensors.py."""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from contenders import START_SECONDS, running
from peers import run

MLSERVER = "mlserver==1.7.1"

ADD_SUB_FOR_MLSERVER = """
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class AddSub(MLModel):
    async def predict(self, payload):
        first, second = map(NumpyCodec.decode_input, payload.inputs)
        outputs = {"OUTPUT0": first + second, "OUTPUT1": first - second}
        encoded = [NumpyCodec.encode_output(*pair) for pair in outputs.items()]
        return InferenceResponse(model_name=self.name, outputs=encoded)
"""
ECHO_FUNCTION = """
import sys, stoker

tensor = ("FP32", [-1])
stoker.register_model("echo", lambda x: x, inputs={"x": tensor}, outputs={"y": tensor})
stoker.ModelServer(port=int(sys.argv[1]), grpc_port=int(sys.argv[2])).run()
"""


@dataclass
class Server:
    ports: dict  # by protocol
    process: subprocess.Popen

    def address(self, protocol):
        return f"127.0.0.1:{self.ports[protocol]}"


def stoker(repository):
    def command(http, grpc):
        flags = ["--model-repository", repository, "--port", http, "--grpc-port", grpc]
        return [sys.executable, "-m", "stoker", "serve", *flags]

    return _started(command, "/v2/health/ready")


def stoker_function():
    return _started(lambda *ports: [sys.executable, "-c", ECHO_FUNCTION, *ports], "/v2/models/echo")


def triton(programs, repository):
    def command(http, grpc):
        return [
            *(programs / "tritonserver", f"--model-repository={repository}"),
            *("--http-address=127.0.0.1", f"--http-port={http}", "--allow-metrics=false"),
            *("--grpc-address=127.0.0.1", f"--grpc-port={grpc}"),
        ]

    return _started(command, "/v2/health/ready")


def mlserver(peers, folder):
    """With no worker processes, logs or metrics. It has the model with batching and without."""
    program = peers / "mlserver/bin/mlserver"
    if not program.exists():
        run(sys.executable, "-m", "venv", peers / "mlserver")
        run(program.with_name("pip"), "install", "-q", MLSERVER)
    batching = {"max_batch_size": 8, "max_batch_time": 0.001}
    for name, extra in {"add_sub": {}, "add_sub_batched": batching}.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "add_sub.py").write_text(ADD_SUB_FOR_MLSERVER)
        settings = {"name": name, "implementation": "add_sub.AddSub", **extra}
        (folder / name / "model-settings.json").write_text(json.dumps(settings))

    def command(http, grpc):
        settings = {"host": "127.0.0.1", "http_port": http, "grpc_port": grpc, "debug": False}
        settings |= {"parallel_workers": 0, "metrics_endpoint": None}
        settings |= {"metrics_dir": str(folder), "environments_dir": str(folder / ".envs")}
        (folder / "settings.json").write_text(json.dumps(settings))
        return [program, "start", folder]

    return _started(command, "/v2/models/add_sub/ready", "/v2/models/add_sub_batched/ready")


@contextmanager
def _started(command, *ready_paths):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        http, grpc = (probe.getsockname()[1] for probe in probes)
    arguments = list(map(str, command(http, grpc)))
    with (
        tempfile.TemporaryFile("w+") as log,
        running(arguments, stdout=log, stderr=log) as process,
    ):
        deadline = time.monotonic() + START_SECONDS
        while not all(_answers(f"http://127.0.0.1:{http}{path}") for path in ready_paths):
            if process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                raise RuntimeError(f"{arguments[0]} did not start:\n{log.read()[-3000:]}")
            time.sleep(0.1)
        yield Server({"http": http, "grpc": grpc}, process)


def _answers(url):
    with suppress(OSError), urllib.request.urlopen(url):
        return True
    return False
