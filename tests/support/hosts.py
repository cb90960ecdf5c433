"""Real vLLM and SGLang servers with Stoker's plugin. `.ci/run outside_programs` installs them.

They run the Stoker that the tests import, not the copy in their venvs, which may be older.
"""

import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import time
import tomllib
from pathlib import Path

import openai
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import stoker
from stoker import LLM, LoRARequest, SamplingParams
from support.server import PATIENCE, Server, environment

KINDS = ["vllm", "sglang"]
BLOCK_SIZE = 32
CACHE_TOKENS = 2048
CHUNK_TOKENS = 64
TOPIC = "kv"
START_PATIENCE = 300  # seconds
PREEMPTIONS = {
    "vllm": "vllm:num_preemptions_total",
    "sglang": "sglang:num_retracted_requests_total",
}

# A second plugin, for tests that must act while a stream is under way.
_PACE_ENTRY_POINTS = """\
[vllm.general_plugins]
pace = pace:install
[sglang.srt.plugins]
pace = pace:install
"""
_PACE = """\
import os, time

def install():
    if "STOKER_PLUGIN" not in os.environ:
        return
    from stoker.plugins.runner import Runner

    def forward(self, chunks, run=Runner.forward):
        if os.path.exists(os.path.join(os.path.dirname(__file__), "slow")):
            time.sleep(0.02)
        return run(self, chunks)

    Runner.forward = forward
"""

_ENVIRONMENT = {
    "STOKER_PLUGIN": "1",
    "STOKER_BACKEND": "native",
    "STOKER_THREADS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    # Left to themselves, the hosts look for the machine's outward address and listen there.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # spares the engine a second round of imports
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
    # The venvs are installed without bytecode, and compiling it takes longer than all the rest.
    "PYTHONDONTWRITEBYTECODE": "",
}


class Host(Server):
    """Has Server's methods for requests."""

    def __init__(self, process, log, port, folder):
        self._folder = folder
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

    @contextlib.contextmanager
    def slowed(self):
        switch = self._folder / "slow"
        switch.touch()
        try:
            yield
        finally:
            switch.unlink()

    def total(self, name):
        return sum(sample.value for sample in self.samples() if sample.name == name)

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


def program(kind, name=None):
    """The host's command, or another in its venv."""
    if (found := shutil.which(kind)) is None:
        pytest.skip(f"{kind} is not on PATH")
    return Path(found).resolve().with_name(name or kind)


def host_environment(folder, **variables):
    """For one start of a host, which keeps its files in `folder`. None unsets a variable."""
    (folder / "stoker").symlink_to(Path(stoker.__file__).parent)
    (folder / "pace.py").write_text(_PACE)
    metadata = folder / "pace-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: pace\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(_PACE_ENTRY_POINTS)
    _declare_entry_points(folder)
    places = dict.fromkeys(("PYTHONPATH", "VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR"), folder)
    places["TIKTOKEN_ENCODINGS_BASE"] = folder  # or gpt-oss's vocabulary would be downloaded
    # torch's TCP store would listen on all interfaces.
    places["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
    chosen = _ENVIRONMENT | places | variables
    return environment(**{name: value for name, value in chosen.items() if value is not None})


def _declare_entry_points(folder):
    """This checkout's, which hide those of the copy in the host's venv."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (metadata := folder / "stoker-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: stoker\nVersion: 0\n")
    groups = project["entry-points"].items()
    text = "".join(f"[{group}]\nstoker = {points['stoker']}\n" for group, points in groups)
    (metadata / "entry_points.txt").write_text(text)


@contextlib.contextmanager
def started(kind, model, *flags, module=None, **variables):
    """With no flags but these and its address. Call wait_until_ready() on the result."""
    (port,) = _free_ports(1)
    command = [program(kind, "python"), "-m", module] if module else [program(kind), "serve"]
    command += [*["--model-path"] * (kind == "sglang"), model]
    command += ["--served-model-name", "tiny", "--host", "127.0.0.1", "--port", port, *flags]
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("wb") as log:
        # The host stays in pytest's process group, which is what CI ends at its time limit.
        process = subprocess.Popen(
            list(map(str, command)),
            env=host_environment(Path(name), TMPDIR=name, **variables),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        host = Host(process, log, port, Path(name))
        try:
            yield host
        finally:
            host.kill()


def last_words(kind, model, *flags, **variables):
    """The log of a host that does not start."""
    with started(kind, model, *flags, **variables) as host:
        assert host.process.wait(START_PATIENCE) != 0
        return host.log


def run_script(kind, folder, script, *arguments, **variables):
    result = subprocess.run(
        [program(kind, "python"), "-c", script, *map(str, arguments)],
        env=host_environment(folder, **variables),
        capture_output=True,
        text=True,
        timeout=START_PATIENCE,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def own_tokens(checkpoint, prompts, count, adapter=None, **settings):
    params = SamplingParams(temperature=0, max_tokens=count, min_tokens=count)
    llm = LLM(str(checkpoint), backend="native", threads=1, enable_lora=bool(adapter), **settings)
    lora = adapter and LoRARequest("adapter", 1, str(adapter))
    results = llm.generate(prompts, params, lora_request=lora, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def ask(host, prompt, count, **fields):
    """The greedy tokens, and how many of the prompt's were cached."""
    body = {"model": "tiny", "prompt": prompt, "max_tokens": count, "temperature": 0}
    # Given ignore_eos, SGLang would keep room for all the tokens, and never retract.
    reply = host.complete(**body | fields, return_token_ids=True, min_tokens=count)
    details = reply["usage"]["prompt_tokens_details"] or {}
    return reply["choices"][0]["token_ids"], details.get("cached_tokens", 0)


def cramped_flags(kind):
    """A small cache and short steps, to bring on eviction, preemption and chunked prompts."""
    events = {"publisher": "zmq", "topic": TOPIC}
    if kind == "vllm":
        # vLLM binds these to VLLM_HOST_IP alone. Given tcp://127.0.0.1:N, it would connect.
        events |= {"endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
        reasoning = {"reasoning_start_str": "<|im_start|>", "reasoning_end_str": "So<|im_end|>"}
        return [
            *("--num-gpu-blocks-override", CACHE_TOKENS // BLOCK_SIZE),
            *("--max-num-batched-tokens", CHUNK_TOKENS, "--max-num-seqs", 16),
            *("--enable-prompt-tokens-details", "--reasoning-config", json.dumps(reasoning)),
            *("--kv-events-config", json.dumps(events | {"enable_kv_cache_events": True})),
        ]
    live, replay = (f"tcp://127.0.0.1:{port}" for port in _free_ports(2))
    events |= {"endpoint": live, "replay_endpoint": replay, "bind": True}
    return [
        *("--max-total-tokens", CACHE_TOKENS, "--chunked-prefill-size", CHUNK_TOKENS),
        *("--schedule-conservativeness", 0.01),  # admits more than will fit
        *("--enable-cache-report", "--enable-metrics", "--kv-events-config", json.dumps(events)),
    ]


def save_wordy_checkpoint(folder, source):
    """A tiny Llama that writes only letters, so its text never ends or stops within a character."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    words = {id_: text.removeprefix("Ġ") for text, id_ in vocabulary.items()}  # "Ġ" is a space
    weights = load_file(source / "model.safetensors")
    # The first channel holds a constant, which serves the head as a bias.
    weights["model.embed_tokens.weight"][:, 0] = 1
    for name, values in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            values[0] = 0
    head = weights["lm_head.weight"]
    head[:, 0] = -100
    head[[id_ for id_, word in words.items() if word.isascii() and word.isalpha()], 0] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


class SharedHosts:
    """One of each for all test files, since a start takes longer than all of a file's tests."""

    _KEY = pytest.StashKey()

    def __init__(self, source):
        self._stack = contextlib.ExitStack()
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self.checkpoint = save_wordy_checkpoint(folder, source)
        self._hosts = {}

    @classmethod
    def of(cls, request):
        """A fixture would not do: each file that imported it would get its own."""
        config = request.config
        if cls._KEY not in config.stash:
            config.stash[cls._KEY] = shared = cls(request.getfixturevalue("tiny_llama"))
            config.add_cleanup(shared._stack.close)
        return config.stash[cls._KEY]

    def running(self):
        """Starts again any that a test has ended."""
        for kind in KINDS:
            if kind not in self._hosts or self._hosts[kind].process.poll() is not None:
                starting = started(kind, self.checkpoint, *cramped_flags(kind))
                self._hosts[kind] = self._stack.enter_context(starting)
        for host in self._hosts.values():
            host.wait_until_ready()
        return self._hosts


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]
