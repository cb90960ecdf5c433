"""On a real GPU: `pytest -m cuda`, which also checks each family's logits there."""

import pytest
from support.families import FAMILIES
from support.static_shapes import mixed_requests
from support.tiny import VOCAB_SIZE, save_tiny_checkpoint

from stoker import LLM

pytestmark = pytest.mark.cuda

LIMITS = {
    "max_model_len": 150,
    "max_num_seqs": 5,
    "max_num_batched_tokens": 75,
    "kv_cache_tokens": 290,
    "dtype": "f32",
    "threads": 1,
}


@pytest.mark.parametrize("family", ["llama3", "gpt-oss", "qwen3.5-moe"])
def test_graphs_are_captured_only_at_start_and_give_the_cpus_tokens(tmp_path, family):
    folder = save_tiny_checkpoint(tmp_path / "model", **FAMILIES[family])

    def tokens(llm):
        results = llm.generate(*mixed_requests(300, 150, VOCAB_SIZE), use_tqdm=False)
        return [[output.token_ids for output in result.outputs] for result in results]

    llm = LLM(folder, **LIMITS)
    engine = llm._engine.engine
    assert "cuda" in engine.backend.description
    before = engine.backend.counters().compilations
    assert tokens(llm) == tokens(LLM(folder, device="cpu", **LIMITS))
    assert engine.backend.counters().compilations == before > 0
    counts = engine.scheduler.counters
    assert min(counts.preemptions, counts.hit_tokens) > 0
    assert counts.accepted_tokens > 0 or engine.backend.block_bytes.state
