"""On a real GPU: `pytest -m cuda`, which also checks each family's logits there."""

import pytest
from support.static_shapes import mixed_requests
from support.tiny import VOCAB_SIZE

from stoker import LLM

pytestmark = pytest.mark.cuda

LIMITS = {
    "max_model_len": 150,
    "max_num_seqs": 5,
    "max_num_batched_tokens": 75,
    "kv_cache_tokens": 290,
    "dtype": "f32",
}


def test_graphs_are_captured_only_at_start_and_give_the_cpus_tokens(tiny_llama):
    def tokens(llm):
        results = llm.generate(*mixed_requests(300, 150, VOCAB_SIZE), use_tqdm=False)
        return [[output.token_ids for output in result.outputs] for result in results]

    llm = LLM(tiny_llama, **LIMITS)
    engine = llm._engine.engine
    assert "cuda" in engine.backend.description
    before = engine.backend.counters().compilations
    assert tokens(llm) == tokens(LLM(tiny_llama, device="cpu", **LIMITS))
    assert engine.backend.counters().compilations == before > 0
    counts = engine.scheduler.counters
    assert min(counts.preemptions, counts.hit_tokens, counts.accepted_tokens) > 0
