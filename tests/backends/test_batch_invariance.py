"""The native back end gives a token the same logits, bit for bit, however it is computed."""

import numpy as np
import pytest
from support.families import FAMILIES
from support.steps import open_backend, run_together
from support.tiny import random_tokens, save_tiny_checkpoint

from stoker import LLM, SamplingParams
from stoker.backends.base import Chunk, StepBatch
from stoker.backends.native import _kernels
from stoker.protocol.kv_events.events import CacheGroup

# Longer than two spans of keys, so that dividing attention among threads is covered.
PROMPT = random_tokens(1_200)
MODELS = {
    "full": {"model_type": "qwen3", "head_dim": 40, "num_attention_heads": 6, "hidden_size": 150},
    "window": {"model_type": "mistral", "sliding_window": 600},
}
CASES = [
    *((name, weights) for name in MODELS for weights in ("int8", "int4")),
    ("full", "int6-u8"),
    ("window", "int5-u8"),
    ("gpt-oss", "int4"),
    ("gemma4-edge", "int8"),
    ("qwen3.5-moe", "int8"),
    ("qwen4-moe", "int8"),
    ("deepseek-v3", "int8-u8"),
]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def logits_of(request, tmp_path_factory):
    name, (weights, _, cache) = request.param[0], request.param[1].partition("-")
    options = (MODELS | FAMILIES)[name] | {"max_position_embeddings": 2048}
    folder = save_tiny_checkpoint(tmp_path_factory.mktemp("long"), **options)

    def logits_of(chunk_sizes, neighbours=(), threads=1):
        backend = open_backend(
            folder,
            backend="native",
            weights=weights,
            kv_cache_dtype=cache or "auto",
            threads=threads,
            weight_cache_size=0,
            max_num_batched_tokens=4096,
        )
        return run_together(backend, [*neighbours, PROMPT], chunk_sizes, seed=threads)[-1]

    logits_of.whole = logits_of([len(PROMPT)])
    return logits_of


@pytest.mark.parametrize(
    ("chunk_sizes", "num_neighbours", "threads"),
    [
        ([1], 0, 1),
        ([1], 0, 3),
        ([2, 3, 127, 1, 140], 0, 2),
        ([1, 9, 1, 64], 4, 2),
        ([500], 2, 7),
        ([700, 1, 2, 3, 4, 5, 6, 7, 8], 0, 24),
    ],
)
def test_chunks_batch_and_threads_do_not_matter(logits_of, chunk_sizes, num_neighbours, threads):
    neighbours = [random_tokens(250 * number + 50, number + 1) for number in range(num_neighbours)]
    assert np.array_equal(logits_of(chunk_sizes, neighbours, threads), logits_of.whole)


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets()[1:])
def test_the_instruction_set_does_not_matter(logits_of, monkeypatch, instruction_set):
    monkeypatch.setattr(_kernels, "instruction_sets", lambda: [instruction_set])
    assert np.array_equal(logits_of([1, 2, 50]), logits_of.whole)


@pytest.mark.parametrize("name", ["llama3", "qwen3.5"])
def test_every_instruction_set_caches_the_same_bytes(tmp_path, monkeypatch, name):
    """So workers on different CPUs may use each other's blocks."""
    folder, found = save_tiny_checkpoint(tmp_path, **FAMILIES[name]), set()
    for instruction_set in _kernels.instruction_sets():
        monkeypatch.setattr(_kernels, "instruction_sets", lambda own=instruction_set: [own])
        backend = open_backend(folder, backend="native", threads=1)
        backend.forward(StepBatch.from_chunks([Chunk(PROMPT[:32], 0, [0], 1)]))
        blocks = (backend.read_block(g, 0).tobytes() for g in CacheGroup if backend.block_bytes[g])
        found.add((backend.fleet_identity, *blocks))
    assert len(found) == 1


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "u8"])
def test_reading_a_shared_prefix_together_does_not_matter(tmp_path, threads, kv_cache_dtype):
    folder = save_tiny_checkpoint(tmp_path, **MODELS["full"], max_position_embeddings=2048)
    backend = open_backend(folder, backend="native", threads=threads, kv_cache_dtype=kv_cache_dtype)

    def forward(*chunks):
        return backend.forward(StepBatch.from_chunks(chunks)).to_array().copy()

    forward(Chunk(PROMPT, 0, range(38), 0))
    # A tree: blocks that are shared, own tokens after them, and new tokens in the step.
    branches = [
        (37, 5, 1),
        (37, 40, 3),
        (20, 1, 1),
        (37, 0, 40),
        (20, 130, 1),
        (5, 9, 2),
        (0, 9, 1),
    ]
    chunks, free = [], iter(range(255, 38, -1))
    for number, (shared, own, new) in enumerate(branches * 2):
        tokens, past = random_tokens(own + new, number), 32 * shared
        blocks = [*range(shared), *(next(free) for _ in range(0, own + new, 32))]
        if own:
            forward(Chunk(tokens[:own], past, blocks, 0))
        chunks.append(Chunk(tokens[own:], past + own, blocks, new))
    alone = np.concatenate([forward(chunk) for chunk in chunks])
    assert np.array_equal(forward(*chunks), alone)


@pytest.mark.parametrize("temperature", [0, 0.25])
def test_caching_preemption_and_speculation_do_not_matter(tiny_llama, monkeypatch, temperature):
    monkeypatch.setattr("stoker.engine.speculation.proposer.StepCosts.min_chance", lambda *_: 0.01)
    prompts = [PROMPT[:40] + PROMPT[number : number + 20] * 2 for number in range(5)]
    # A few favoured tokens make the text repeat, so that some drafts are right.
    bias = dict.fromkeys(PROMPT[:3], 8)
    params = SamplingParams(
        max_tokens=100,
        temperature=temperature,
        seed=1,
        logprobs=2,
        logit_bias=bias,
        ignore_eos=True,
    )
    plain = LLM(
        tiny_llama, backend="native", speculation=False, enable_prefix_caching=False, max_num_seqs=1
    )
    crowded = LLM(tiny_llama, backend="native", kv_cache_tokens=352, max_num_batched_tokens=25)
    expected, actual = (llm.generate(prompts, params, use_tqdm=False) for llm in (plain, crowded))

    assert [result.outputs for result in actual] == [result.outputs for result in expected]
    counters = crowded._engine.engine.scheduler.counters
    assert min(counters.preemptions, counters.hit_tokens) > 0
    assert 0 < counters.accepted_tokens < counters.drafted_tokens
