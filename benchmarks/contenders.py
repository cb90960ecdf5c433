"""The programs under test, each started on loopback and measured in the same terms."""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from peers import NO_TELEMETRY

from stoker.tools.bench.load import run_load
from stoker.tools.bench.workload import Workload

START_SECONDS = 900


def kv_cache_dtype(options):
    """From the options at the end of a contender's name, as in native-int8-u8."""
    return next((each for each in options if each in ("u8", "f16")), "auto")


@dataclass
class Server:
    url: str
    process: subprocess.Popen | None = None

    def measure(self, num_prompts, input_len, output_len, seed=None):
        workload = Workload(num_prompts, num_prompts, input_len, output_len, seed=seed)
        run = asyncio.run(run_load(self.url, workload, None, None))
        for timing in run.timings:
            if timing.error or (timing.prompt_tokens, timing.output_tokens) != (
                input_len,
                output_len,
            ):
                raise RuntimeError(f"{self.url} did not do the work: {timing}")
        first = run.timings[0]
        return {"seconds": run.seconds, "ttft": first.chunk_times[0] - first.sent_at}

    def time_decoding(self, streams, input_len, output_len, seed):
        """Seconds from the first tokens to the last, of so many choices of one prompt."""
        model = json.load(urllib.request.urlopen(f"{self.url}/v1/models"))["data"][0]["id"]
        body = Workload(1, 1, input_len, output_len).body(model, random.Random(seed))
        data, headers = (
            json.dumps(body | {"n": streams}).encode(),
            {"Content-Type": "application/json"},
        )
        request = urllib.request.Request(f"{self.url}/v1/completions", data, headers)
        with urllib.request.urlopen(request) as response:
            events = [
                (time.perf_counter(), line) for line in response if line.startswith(b"data: {")
            ]
        usage = json.loads(events[-1][1].removeprefix(b"data:"))["usage"]
        if usage["completion_tokens"] != streams * output_len:
            raise RuntimeError(f"{self.url} did not do the work: {usage}")
        return events[-1][0] - events[0][0]

    def time_first_token(self, **body):
        """Also waits for the last."""
        data = json.dumps({**body, "stream": True}).encode()
        started_at = time.perf_counter()
        with urllib.request.urlopen(f"{self.url}/v1/completions", data) as response:
            next(line for line in response if line.startswith(b"data:"))  # not a keep-alive
            seconds = time.perf_counter() - started_at
            response.read()
        return seconds

    def post(self, path, **body):
        return self.request("POST", path, json.dumps(body).encode())

    def request(self, method, path, data=None):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with urllib.request.urlopen(request) as response:
            return json.load(response)


@dataclass
class InProcess:
    process: subprocess.Popen

    def measure(self, *workload):
        print(json.dumps(workload), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextmanager
def running(command, **streams):
    with subprocess.Popen(command, env=os.environ | NO_TELEMETRY, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def server(*command, health_path="/health", port=None):
    port = port or _free_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, running(command, stdout=log, stderr=log) as process:
        started = Server(f"http://127.0.0.1:{port}", process)
        deadline = time.monotonic() + START_SECONDS
        while not _is_healthy(started.url + health_path):
            if process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                raise RuntimeError(f"{command} did not start:\n{log.read()}")
            time.sleep(0.05)
        yield started


def _is_healthy(url):
    with suppress(OSError), urllib.request.urlopen(url):
        return True
    return False


def stoker(model, *flags, port=None):
    return server(sys.executable, "-m", "stoker", "serve", model, *flags, port=port)


def stoker_router(workers, *flags):
    listed = [part for worker in workers for part in ("--worker", worker.url)]
    return server(sys.executable, "-m", "stoker", "route", *listed, *flags)


def sglang_router(workers, *flags):
    return server(
        *(sys.executable, "-m", "sglang_router.launch_router", "--policy", "cache_aware"),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(_free_port())),
        *("--worker-urls", *(worker.url for worker in workers), *flags),
        health_path="/readiness",
    )


def llama_cpp(peers, checkpoint, quantization, threads, *flags):
    program, model = peers.llama_program("llama-server"), peers.gguf(checkpoint, quantization)
    return server(program, "-m", model, "-t", str(threads), *map(str, flags))


@contextmanager
def openvino_genai(peers, checkpoint, threads):
    worker = Path(__file__).with_name("genai_worker.py")
    command = [peers.genai_python(), worker, peers.exported(checkpoint), str(threads)]
    with running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield InProcess(process)
