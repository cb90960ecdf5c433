"""`stoker bench`, against Stoker and against servers that behave otherwise."""

import asyncio
import json
import re
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as MockServer
from support.server import Server, error_line, run_stoker
from support.tiny import save_tiny_checkpoint

from stoker.protocol.errors import StokerError
from stoker.tools.bench.load import Run, Timing, run_load
from stoker.tools.bench.report import summarize
from stoker.tools.bench.workload import Workload

SMALL = ["--num-prompts", 5, "--max-concurrency", 2, "--input-len", 20, "--output-len", 6]
TOKEN = '{"choices": [{"text": "a", "finish_reason": null}]}'
END = '{"choices": [{"text": "", "finish_reason": "length"}]}'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_tiny_checkpoint(tmp_path_factory.mktemp("wide"), vocab_size=30_000)
    with Server(folder, "--api-key", "key", "--served-model-name", "wide") as running:
        yield running


def test_the_table_and_the_json_agree_with_the_server(server, tmp_path):
    before = server.metric("generation_tokens_total")
    path = tmp_path / "report.json"
    result = run_stoker("bench", f"{server.url}/v1/", *SMALL, "--api-key", "key", "--output", path)
    report = json.loads(path.read_text())
    assert (report["model"], report["completed"], report["total_input_tokens"]) == ("wide", 5, 100)
    assert report["total_output_tokens"] == server.metric("generation_tokens_total") - before == 30
    assert result.stdout.split()[0] == "wide"
    assert f"{report['output_throughput']:.2f}" in result.stdout
    assert f"{report['ttft_ms']['p99']:.1f}" in result.stdout


def test_failed_requests_fail_the_command_but_still_give_json(server):
    result = run_stoker("bench", server.url, "--json", "--model", "wide")
    assert "16 of 16 requests failed: 'HTTP 401" in error_line(result)
    assert json.loads(result.stdout)["ttft_ms"] is None


def test_a_closed_port_is_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = run_stoker("bench", f"127.0.0.1:{unused.getsockname()[1]}")
    assert re.search(r"cannot reach http://127.0.0.1:\d+: Connection refused$", error_line(result))


def test_the_default_is_a_language_model_that_is_loaded():
    cards = [
        {"id": "embedder", "task": "embed", "loaded": True},
        {"id": "on disk", "task": "generate", "loaded": False},
        {"id": "loaded", "task": "generate", "loaded": True},
    ]

    async def chosen(listed):
        async def models(request):
            return web.json_response({"data": listed})

        app = web.Application()
        app.router.add_get("/v1/models", models)
        async with MockServer(app, host="127.0.0.1") as mock:
            return (await run_load(str(mock.make_url("")), Workload(1, 1, 1, 1), None, None)).model

    assert [asyncio.run(chosen(cards[:count])) for count in (3, 2)] == ["loaded", "on disk"]
    with pytest.raises(StokerError, match="lists no language model"):
        asyncio.run(chosen(cards[:1]))


def test_the_statistics():
    timings = [Timing(0, [1, 2, 4], 10, 7), Timing(1, [4], 10, 1), Timing(0, [9], error="lost")]
    report = summarize(Run("m", 4, timings), Workload(3, 3, 10, 7))
    assert (report["completed"], report["failed"], report["output_throughput"]) == (2, 1, 2)
    assert report["ttft_ms"] == pytest.approx({"mean": 2000, "p50": 2000, "p90": 2800, "p99": 2980})
    assert [report[name]["mean"] for name in ("itl_ms", "tpot_ms", "e2el_ms")] == [1500, 500, 3500]


def run_against(events, workload):
    """The timings, and the most requests that the server held at once."""
    active, counts = set(), []

    async def complete(request):
        active.add(id(request))
        counts.append(len(active))
        await asyncio.sleep(0.05)
        active.remove(id(request))
        return web.Response(text="".join(f": ping\r\ndata:{event}\r\n\r\n" for event in events))

    async def run():
        app = web.Application()
        app.router.add_post("/v1/completions", complete)
        async with MockServer(app, host="127.0.0.1") as mock:
            return await run_load(str(mock.make_url("")), workload, "m", None)

    return asyncio.run(run()).timings, max(counts)


def test_without_usage_chunks_are_counted_and_concurrency_is_bounded():
    timings, most = run_against([TOKEN, TOKEN, END, "[DONE]"], Workload(6, 2, 9, 2))
    assert [(t.error, t.prompt_tokens, t.output_tokens) for t in timings] == [(None, 9, 2)] * 6
    assert most <= 2


@pytest.mark.parametrize(
    ("last", "words"),
    [("[DONE]", "ended before"), ('{"error": "on fire"}', "on fire"), ("[1]", "malformed")],
)
def test_a_broken_stream_counts_as_failed(last, words):
    (timing,), _ = run_against([TOKEN, last], Workload(1, 1, 9, 2))
    assert words in timing.error
