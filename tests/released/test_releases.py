"""What was written against a release, or stored by it, still works.

Each folder here is a release. Its files were written or read by that release, and never change.
"""

import json
import shutil
from pathlib import Path

import pytest
from support import surface
from support.server import Server

from stoker import LLM, SamplingParams
from stoker.backends.bucketing.files import parse_buckets
from stoker.backends.native import _kernels

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def test_the_public_surface_is_kept(release, tiny_llama, tmp_path):
    served = surface.routes_and_metrics(tiny_llama, tmp_path)
    current = {*surface.python_api(), *surface.command_line(), *served}
    assert sorted(set((release / "surface.txt").read_text().splitlines()) - current) == []


def test_its_disk_cache_is_hit_and_gives_its_answer(release, monkeypatch):
    # An entry is bound to the instruction set that wrote it, and only this one is on every CPU.
    monkeypatch.setattr(_kernels, "instruction_sets", lambda: ["portable"])
    answer = json.loads((release / "answer.json").read_text())
    cache = {"kv_cache_tokens": 256, "kv_disk_cache": str(release / "kv-cache")}
    llm = LLM(release / "model", backend="native", threads=1, calibration=False, **cache)
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=0)
    (result,) = llm.generate([{"prompt_token_ids": answer["prompt"]}], params, use_tqdm=False)
    assert result.num_cached_tokens == 64
    assert result.outputs[0].token_ids == answer["token_ids"]
    assert result.outputs[0].cumulative_logprob == pytest.approx(answer["cumulative_logprob"])


@pytest.mark.parametrize(
    ("now", "then"), [("amx", "avx512-vnni"), ("avx512", "avx2"), ("arm-i8mm", "arm-dot")]
)
def test_a_cpu_with_new_kernels_keeps_the_identity_of_its_disk_cache(
    release, monkeypatch, now, then
):
    plan, pack = _kernels.Plan, _kernels.pack
    monkeypatch.setattr(_kernels, "instruction_sets", lambda: [now])
    monkeypatch.setattr(_kernels, "Plan", lambda _, threads: plan("portable", threads))
    monkeypatch.setattr(_kernels, "pack", lambda _, *rest: pack("portable", *rest))
    backend = LLM(release / "model", calibration=False)._engine.engine.backend
    assert backend.cache_identity == f"native kernels ({then}), int8 weights, 16-bit KV cache"
    assert now in backend.description


def test_its_bucket_file_opens(release):
    buckets = parse_buckets((release / "buckets.txt").read_text(), "the file")
    assert sorted(map(tuple, buckets)) == [(1, n, blocks) for n in (36, 64) for blocks in (0, 3)]


def test_its_config_file_starts_a_server(release, monkeypatch):
    monkeypatch.chdir(release)
    with Server("--config", "config.yaml") as server:
        assert server.get("/v1/models").status == 401
        server.api_key = "0123"
        cards = server.get("/v1/models").json["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [
            ("one", 128),
            ("no", 128),
        ]
        assert server.post("/tokenize", messages=[{"role": "user", "content": "w7"}]).json[
            "tokens"
        ] == [7]
