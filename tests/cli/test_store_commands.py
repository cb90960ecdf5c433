"""`stoker pull`, `list`, `rm` and `ps`."""

import os
import pty
import re
import signal
import subprocess
import termios
from contextlib import suppress

import pytest
from support.hub import MODEL, serve_hub, use_hub
from support.on_demand import OnDemandServer, cache_model
from support.routing import Router
from support.server import STOKER, environment, wait_until
from typer.testing import CliRunner

from stoker.checkpoint.store.suggestions import SUGGESTIONS
from stoker.cli.main import app
from stoker.tools.store.tables import table

KEY = "key-of-a-client"


@pytest.fixture
def hub(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "stoker"))  # which `rm` frees too
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # or else `pull` leaves it set
    with serve_hub(tiny_llama) as hub:
        use_hub(hub, tmp_path / "hub", monkeypatch)
        yield hub


def stoker(*arguments, status=0, **variables):
    result = CliRunner().invoke(app, list(map(str, arguments)), env=variables)
    assert result.exit_code == status, (result.output, result.exception)
    return result


def rows(result):
    """By name."""
    header, *lines = (re.split("  +", line) for line in result.stdout.split("\n\n")[0].splitlines())
    return {line[0]: dict(zip(header, line, strict=True)) for line in lines}


def test_pull_list_and_rm(hub):
    empty = stoker("list")
    assert rows(empty) == {} and "stoker list --suggested" in empty.stderr

    pulled = stoker("pull", "acme/none", MODEL, status=1)
    assert "error: 'acme/none' is neither" in pulled.stderr
    assert "pulling model.safetensors: 0% of " in pulled.stderr and "\r" not in pulled.stderr
    assert pulled.stdout.startswith(f"{MODEL} is ready")
    (row,) = rows(stoker("list")).values()
    assert [row[key] for key in ("NAME", "TASK", "TYPE")] == [MODEL, "generate", "F32"]

    stoker("rm", status=2, STOKER_MODEL=MODEL)  # a server's variable deletes nothing
    removed = stoker("rm", "acme/none", MODEL, status=1)
    assert "error: there is no model 'acme/none'" in removed.stderr
    assert removed.stdout == f"Removed {MODEL}, which freed {row['SIZE']}\n"
    assert rows(stoker("list")) == {}


def test_a_terminal_gets_a_bar_and_ctrl_c_keeps_the_part_that_came(hub, tmp_path):
    hub.stalls, hub.has_ranges = True, False
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 0}
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 100))
    with subprocess.Popen(
        [*STOKER, "pull", MODEL], env=environment(HF_TOKEN="", **variables), stderr=writer
    ) as process:
        os.close(writer)
        wait_until(lambda: "model.safetensors" in hub.downloads or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        shown = b""
        with os.fdopen(reader, "rb", buffering=0) as terminal, suppress(OSError):
            while more := terminal.read(4096):
                shown += more
    assert process.returncode == 130 and b"Traceback" not in shown, shown
    assert re.search(rb"\rpulling model.safetensors +0%\|.*Stopped", shown, re.DOTALL), shown
    assert f"`stoker pull {MODEL}` goes on" in stoker("list").stderr


def test_suggestions_follow_the_free_memory_and_disk(hub, tiny_llama, tmp_path, monkeypatch):
    small, stored, large = (
        f"HuggingFaceTB/SmolLM{n}" for n in ("2-360M-Instruct", "2-1.7B-Instruct", "3-3B")
    )
    cache_model(tmp_path / "hub", stored, tiny_llama)
    monkeypatch.setattr("stoker.tools.store.tables.free_disk", lambda: 2**30)
    monkeypatch.setattr("stoker.utils.host.free_memory", lambda: 3 * 2**30)
    listed = rows(stoker("list", "--suggested"))
    assert list(listed) == [each.name for each in SUGGESTIONS]
    assert [listed[name]["FITS"] for name in (small, stored, large)] == [
        "yes",
        "yes",
        "no: memory, disk",
    ]
    assert listed[stored]["DOWNLOAD"] == "on disk"
    assert rows(stoker("pull")) == listed and hub.downloads == []


def test_a_name_cannot_steer_the_terminal():
    assert table(["NAME"], [["a\x1b[2J\nb é"]]) == "NAME\na\\x1b[2J\\nb é"


def test_ps_asks_a_worker_or_a_router(tiny_llama, tmp_path):
    for name in "acme/a", "acme/b", "acme/idle":
        cache_model(tmp_path, name, tiny_llama)
    with OnDemandServer(tmp_path) as worker, Router([worker], "--api-key", KEY) as router:
        assert rows(stoker("ps", STOKER_PORT=str(worker.port))) == {}
        for name, keep_alive in ("acme/a", "3h"), ("acme/b", -1):
            body = {"model": name, "prompt": "a", "max_tokens": 1, "keep_alive": keep_alive}
            assert worker.post("/v1/completions", **body).status == 200
        listed = rows(stoker("ps", "--url", f"{worker.url}/v1"))
        assert {name: row["UNLOADS"] for name, row in listed.items()} == {
            "acme/a": "in 3 h",
            "acme/b": "no time limit",
        }
        length = worker.client.models.retrieve("acme/a").max_model_len
        assert (listed["acme/a"]["DEVICE"], listed["acme/a"]["CONTEXT"]) == ("CPU", str(length))

        assert rows(stoker("ps", "--port", router.port, STOKER_API_KEY=f"{KEY} other")) == listed
        assert "needs a valid key" in str(stoker("ps", "--url", router.url, status=1).exception)
    assert "cannot reach" in str(stoker("ps", "--url", worker.url, status=1).exception)
