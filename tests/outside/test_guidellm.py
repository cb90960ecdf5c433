"""guidellm's load, on its default route."""

import json

import pytest
from support.server import Server

pytestmark = pytest.mark.outside


def test_every_request_succeeds_and_is_counted(run_program, tiny_llama, tmp_path):
    with Server(tiny_llama) as server:
        run_program(
            *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url}"),
            *("--profile", "kind=concurrent,streams=4"),
            *("--constraint", "kind=max_requests,count=12"),
            *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
            *("--output", "kind=json,path=report.json", "--disable-progress"),
        )
        generated = server.metric("generation_tokens_total")
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (
        12,
        0,
    )
    assert metrics["output_token_count"]["successful"]["total_sum"] == generated == 12 * 16
    assert metrics["time_to_first_token_ms"]["successful"]["mean"] > 0
