"""Real vLLM and SGLang servers on a CPU. `.ci/run outside_programs` installs them.

The API server, tokeniser, scheduler, prefix cache and KV events are the host's own. The model is
replaced by the plugins in tests/outside/stand_ins, which make both hosts write the same endless
text. The checkpoint must be a Llama with a tokenizer.json.

Both launchers take:
    flags         more arguments for the host, which override those given here
    cache_tokens  the size of the KV cache
    step_seconds  how long each step of the model takes
    port          the HTTP port, to start a host again where an earlier one was
    env           more environment variables
    wait          False returns at once, so that hosts can start together: call wait_until_ready()
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import openai
import psutil
import pytest

from support.server import PATIENCE, Server, environment

BLOCK_SIZE = 16
TOPIC = "kv"
STAND_INS = Path(__file__).parents[1] / "outside" / "stand_ins"
START_PATIENCE = 300  # seconds

_ENTRY_POINTS = """\
[vllm.platform_plugins]
stand_in = stand_in_entries:platform
[vllm.general_plugins]
stand_in_model = stand_in_entries:vllm_model
[sglang.srt.platforms]
stand_in = stand_in_entries:platform
"""

_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    # Left to themselves, the hosts look for the machine's outward address and listen there.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
    # The venvs are installed without bytecode, and compiling it takes longer than all the rest.
    "PYTHONDONTWRITEBYTECODE": "",
}


class Host(Server):
    """Has Server's methods for requests, and `event_endpoint` and `replay_endpoint` for ZMQ."""

    def __init__(self, process, log, port):
        self.process = process
        self._log = log
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE
        )
        self._descendants = set()

    def send(self, method, path, body=None, headers=None):
        # Both hosts refuse a body that is not declared to be JSON.
        headers = {"Content-Type": "application/json"} | (headers or {})
        return super().send(method, path, body, headers)

    def wait_until_ready(self):
        deadline = time.monotonic() + START_PATIENCE
        while not self._is_healthy():
            assert self.process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.1)
        # Noted now, because they cannot be traced once a test has ended their parent.
        self._note_descendants()
        self.event_endpoint, self.replay_endpoint = self._endpoints()

    def kill(self):
        """Ends the host's processes at once, as a crash would."""
        self._note_descendants()
        self.process.kill()
        for process in self._descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def _note_descendants(self):
        if self.process.poll() is None:
            self._descendants.update(psutil.Process(self.process.pid).children(recursive=True))

    def _is_healthy(self):
        try:
            return self.get("/health").status == 200
        except OSError:
            return False


class _Vllm(Host):
    def _endpoints(self):
        (source,) = self.get("/kv_event_sources").json.values()
        return source["endpoint"], source["replay_endpoint"]


class _Sglang(Host):
    def _endpoints(self):
        source = self.get("/server_info").json["kv_events"]
        keys = "endpoint_port_base", "replay_endpoint_port_base"
        return [f"tcp://{source['endpoint_host']}:{source[key]}" for key in keys]


@contextlib.contextmanager
def vllm_server(
    model_folder,
    served_name,
    *flags,
    cache_tokens=8192,
    step_seconds=0,
    port=None,
    env=None,
    wait=True,
):
    port = port or _free_ports(1)[0]
    # vLLM binds this endpoint to VLLM_HOST_IP alone. Given tcp://127.0.0.1:N, it would connect.
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": "tcp://*:0",
        "replay_endpoint": "tcp://*:0",
        "topic": TOPIC,
    }
    command = [
        *("vllm", "serve", model_folder, "--served-model-name", served_name),
        *("--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--enforce-eager"),
        *("--block-size", BLOCK_SIZE, "--num-gpu-blocks-override", cache_tokens // BLOCK_SIZE),
        *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
        *("--kv-events-config", json.dumps(events), *flags),
    ]
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "VLLM_CACHE_ROOT": folder,
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # spares the engine a second round of imports
            "STAND_IN_STEP_SECONDS": step_seconds,
        }
        yield from _run(_Vllm, command, port, Path(folder), variables | (env or {}), wait)


@contextlib.contextmanager
def sglang_server(
    model_folder,
    served_name,
    *flags,
    cache_tokens=8192,
    step_seconds=0,
    port=None,
    env=None,
    wait=True,
):
    free_port, event_port, replay_port = _free_ports(3)
    port = port or free_port
    events = {
        "publisher": "zmq",
        "endpoint": f"tcp://127.0.0.1:{event_port}",
        "bind": True,
        "replay_endpoint": f"tcp://127.0.0.1:{replay_port}",
        "topic": TOPIC,
    }
    command = [
        *("sglang", "serve", "--model-path", model_folder, "--served-model-name", served_name),
        *("--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--device", "cpu"),
        *("--attention-backend", "torch_native", "--disable-overlap-schedule"),
        *("--page-size", BLOCK_SIZE, "--max-total-tokens", cache_tokens),
        *("--max-running-requests", 64, "--mem-fraction-static", 0.5),
        "--sleep-on-idle",  # or the scheduler spins on a core
        *("--enable-cache-report", "--enable-metrics"),
        *("--kv-events-config", json.dumps(events), *flags),
    ]
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "SGLANG_EXTERNAL_MODEL_PACKAGE": "stand_in_models",
            # torch's TCP store would listen on all interfaces.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
            "SGLANG_CACHE_DIR": folder,
            "STAND_IN_STEP_SECONDS": step_seconds,
        }
        yield from _run(_Sglang, command, port, Path(folder), variables | (env or {}), wait)


def _run(kind, command, port, folder, variables, wait):
    if shutil.which(command[0]) is None:
        pytest.skip(f"{command[0]} is not on PATH")
    metadata = folder / "stand_ins-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-ins\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)
    python_path = [folder, STAND_INS, STAND_INS / f"{command[0]}_host"]
    paths = {"PYTHONPATH": os.pathsep.join(map(str, python_path)), "TMPDIR": folder}
    with (folder / "log").open("wb") as log:
        # The host stays in pytest's process group, which is what CI ends at its time limit.
        process = subprocess.Popen(
            list(map(str, command)),
            env=environment(**_ENVIRONMENT | paths | variables),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        host = kind(process, log, port)
        try:
            if wait:
                host.wait_until_ready()
            yield host
        finally:
            host.kill()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]
