"""Running the `stoker` command as users do."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

STOKER = [sys.executable, "-m", "stoker"]
RIGGED_STOKER = [sys.executable, str(Path(__file__).with_name("rigged.py"))]
# For tests that compare numbers, or expect the same tokens from different batches.
EXACT = ["--backend", "openvino", "--weights", "float", "--kv-cache-dtype", "f32"]
PATIENCE = 120  # seconds


def environment(**variables):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("STOKER_")}
    if "STOKER_CACHE_DIR" in os.environ:  # the tests' own
        inherited["STOKER_CACHE_DIR"] = os.environ["STOKER_CACHE_DIR"]
    return inherited | {key: str(value) for key, value in variables.items()}


def run_stoker(*arguments, stdin="", env=None, program=STOKER):
    return subprocess.run(
        [*program, *map(str, arguments)],
        input=stdin,
        env=environment(**(env or {})),
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=PATIENCE,
    )


def error_line(result):
    """The line that a failed command ended with."""
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    last = result.stderr.splitlines()[-1]
    assert last.startswith("error: "), result.stderr
    return last


def wait_until(condition):
    """Returns the first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        """Checks that the body has OpenAI's shape."""
        assert self.headers["content-type"] == "application/json"
        assert self.json.keys() == {"error"}, self.text
        assert self.json["error"].keys() == {"message", "type", "param", "code"}
        return self.json["error"]


class Endpoint:
    """Plain requests to `port`, on loopback."""

    api_key = None  # sent with each request that names no other

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def send(self, method, path, body=None, headers=None):
        """Returns the connection, without waiting for the reply."""
        connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        connection.request(method, path, data, key | (headers or {}))
        return connection

    def request(self, method, path, body=None, headers=None):
        return read_reply(self.send(method, path, body, headers))

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, **body):
        return self.request("POST", path, body)

    def complete(self, **body):
        reply = self.post("/v1/completions", **body)
        assert reply.status == 200, reply.text
        return reply.json

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = (
            sample.value
            for sample in self.samples()
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        )
        return value


class Server(Endpoint):
    """`stoker serve` on a free loopback port, for the length of a `with` block."""

    subcommand = "serve"
    ip = "127.0.0.1"
    address_line = r"Listening at http://127\.0\.0\.1:(\d+)"

    def __init__(self, *arguments, env=None, program=STOKER, wait=True):
        self._command = [*program, self.subcommand, *map(str, arguments)]
        self._env = environment(**{"STOKER_PORT": 0, "STOKER_THREADS": 1, **(env or {})})
        self._wait = wait

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile()
        self.process = subprocess.Popen(
            self._command, env=self._env, stdout=self._log, stderr=subprocess.STDOUT
        )
        try:
            self.port = int(self.wait_for_log(self.address_line)[1])
            if self._wait:
                self.wait_for_log("Serving ")
        except BaseException:
            self.__exit__()
            raise
        self.url = f"http://{self.ip}:{self.port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE
        )
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def grpc_address(self):
        """Whatever the format of its log, and not an endpoint picker's, which comes first."""
        self.wait_for_log("Listening for gRPC at ")
        return re.findall(r"Listening for gRPC at ([\d.:]+)", self.log)[-1]

    def wait_for_log(self, pattern):
        def search():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log)

        return wait_until(search)


def read_reply(connection):
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())
    finally:
        connection.close()
