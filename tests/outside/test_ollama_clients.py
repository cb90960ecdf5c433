"""The recipes of docs/guides/ollama.md, as written, with real clients, at a worker and a router.

Clients and servers share a network that has only loopback. A client gets an empty home, and none of
this machine's variables.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from support.isolation import loopback_only
from support.routing import Router
from support.server import PATIENCE, STOKER, Server

from stoker.checkpoint.loader import locate

pytestmark = pytest.mark.outside

PAGE = (Path(__file__).parents[2] / "docs/guides/ollama.md").read_text()
PORTS = {"worker": 11434, "router": 11435}
QUIET = {"DO_NOT_TRACK": "1", "LANGSMITH_TRACING": "false", "OLLAMA_NO_CLOUD": "1"}
ONE_TILE = """
models:
  HuggingFaceTB/SmolVLM-256M-Instruct:
    mm-processor-kwargs: {do_image_splitting: false}
"""


def recipe(title, language):
    return re.search(rf"^#+ {title}\n.*?```{language}\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL)[1]


def find(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")


@pytest.fixture(scope="module")
def inside(tmp_path_factory):
    """The prefix for a client's command."""
    *pulls, serve = map(shlex.split, recipe("Use Stoker in place of Ollama", "sh").splitlines())
    for *_, name in pulls:  # the server cannot download them
        locate(name).fetch_weights()
    folder = tmp_path_factory.mktemp("server")
    (folder / "config.yaml").write_text(ONE_TILE)
    flags = *serve[2:], "--config", folder / "config.yaml", "--no-calibration"
    flags += "--kv-cache-tokens", 2048, "--threads", 1
    env = {"HF_HUB_OFFLINE": 1, "OLLAMA_MODELS": folder / "no-models"}
    with (
        loopback_only() as prefix,
        Server(*flags, program=[*prefix, *STOKER], env=env) as worker,
        Router([worker], "--port", PORTS["router"], program=[*prefix, *STOKER]) as router,
    ):
        router.wait_for_log(" is in: ")
        yield prefix


@pytest.fixture(params=PORTS)
def run(request, inside, tmp_path):
    port = PORTS[request.param]
    env = QUIET | ({} if request.param == "worker" else {"OLLAMA_HOST": f"127.0.0.1:{port}"})
    Image.new("RGB", (64, 64), "red").save(tmp_path / "photo.png")

    def run(*command):
        result = subprocess.run(
            [*inside, *(each.replace(":11434", f":{port}") for each in command)],
            cwd=tmp_path,
            env={"HOME": str(tmp_path), "PATH": os.environ["PATH"], **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    return run


@pytest.mark.parametrize(
    ("run", "title", "pattern"),
    [
        *(
            (each, "Python", r'17.*"capital": ?"Paris".*\b[Rr]ed\b.*384 .*v2:latest')
            for each in PORTS
        ),
        # It calls Ollama's client, which the rows above run at both.
        ("router", "LangChain", r"17.*\nParis\n.*\b[Rr]ed\b.*Cats purr"),
    ],
    ids=[*PORTS, "langchain"],
    indirect=["run"],
)
def test_a_python_recipe(run, title, pattern):
    printed = run(find("clients-python"), "-c", recipe(title, "python"))
    assert re.search(pattern, printed, re.DOTALL), printed


@pytest.mark.parametrize("run", ["worker"], indirect=True)
def test_the_javascript_recipe(run, tmp_path):
    parents = Path(find("codex")).resolve().parents
    (tmp_path / "node_modules").symlink_to(next(p for p in parents if (p / "ai").is_dir()))
    printed = run("node", "--input-type=module", "--eval", recipe("JavaScript", "js"))
    assert re.search(r'17.*"capital": ?"Paris".*\b[Rr]ed\b.*384', printed, re.DOTALL), printed


def test_ollamas_own_command(run):
    find("ollama")
    commands = map(shlex.split, recipe("Ollama's command", "sh").splitlines())
    printed = {command[1]: run(*command) for command in commands}
    assert re.search(r"granite-4.0-350m:latest +[0-9a-f]{12} +7\d\d MB", printed["list"])
    assert re.search(
        r"parameters +352\.\d+M.*context length +\d+.*tools", printed["show"], re.DOTALL
    )
    assert printed["run"].strip()
    assert re.search(r"granite-4.0-350m:latest .*100% CPU +2048", printed["ps"])
    assert "SmolVLM" not in run("ollama", "ps")
