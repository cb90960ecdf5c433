"""Static shapes at the smallest limits, where a dimension of 1 takes other paths."""

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support.families import FAMILIES
from support.static_shapes import OperationLog, mixed_requests
from support.tiny import VOCAB_SIZE, save_tiny_checkpoint
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from stoker import LLM, SamplingParams

BLOCK = 32
MODELS = {
    "dense": {"num_attention_heads": 2, "num_key_value_heads": 2},
    "windows and experts": FAMILIES["gpt-oss"],
    "state": FAMILIES["qwen3.5"],
    "indexer": FAMILIES["qwen4"],
}
RELEASED_FILE = "# Stoker buckets, version 1\n(1, [8, 64], [0, 4])\n(2, 1, range(1, 9, 4))\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smallest")
    for name, family in MODELS.items():
        save_tiny_checkpoint(folder / name, **family)
    (folder / "buckets").write_text(RELEASED_FILE)
    return folder


@pytest.fixture
def compilations(xpu, monkeypatch):
    """What `torch.compile` would have compiled: it tells calls apart by shapes and strides."""
    seen = set()

    def compile_(function, **_):
        def compiled(*arguments):
            layouts = (
                (each.shape, each.stride(), each.dtype) if torch.is_tensor(each) else each
                for each in tree_leaves(arguments)
            )
            seen.add((function, *layouts))
            return function(*arguments)

        return compiled

    monkeypatch.setattr(torch, "compile", compile_)
    return seen


def generated(llm, requests):
    results = llm.generate(*requests, use_tqdm=False)
    return [[output.token_ids for output in result.outputs] for result in results]


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    model=st.sampled_from(list(MODELS)),
    strategy=st.sampled_from(["compact", "exp", "lin", "pad", "file"]),
    length=st.sampled_from([2, BLOCK - 1, BLOCK, BLOCK + 1]) | st.integers(BLOCK, 3 * BLOCK),
    num_seqs=st.integers(1, 3),
    step_tokens=st.sampled_from([1, 2, 3, BLOCK - 1, BLOCK, BLOCK + 1, 256]),
    spare_blocks=st.integers(0, 2),
)
@example("dense", "exp", BLOCK, 1, 256, 0)
@example("state", "compact", BLOCK, 1, 1, 0)
@example("windows and experts", "file", BLOCK, 2, 2, 0)
@example("indexer", "lin", BLOCK, 2, BLOCK, 0)
def test_nothing_compiles_under_traffic(
    folder, compilations, model, strategy, length, num_seqs, step_tokens, spare_blocks
):
    options = (
        {"bucket_file": folder / "buckets"} if strategy == "file" else {"bucket_strategy": strategy}
    )
    options |= {"max_num_seqs": num_seqs, "max_num_batched_tokens": step_tokens}
    options |= {"kv_cache_tokens": length + spare_blocks * BLOCK, "state_cache_slots": 2 * num_seqs}
    common = {"max_model_len": length, "dtype": "f32", "backend": "torch", "threads": 1}
    prompts, params = mixed_requests(3, length, VOCAB_SIZE, seed=length)
    # The whole context, as one prompt and as one token's continuation.
    requests = [*prompts, [7] * (length - 1), [7] * max(length - 3, 1)], [*params]
    requests[1].extend(_to_the_end(length - len(prompt)) for prompt in requests[0][-2:])

    compilations.clear()
    # Inductor fails on attention that is not fused.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        with OperationLog() as warm_up:
            llm = LLM(folder / model, device="xpu", **common, **options)
        warmed = set(compilations)
        with OperationLog() as traffic:
            tokens = generated(llm, requests)
    assert warmed and compilations == warmed
    assert traffic.calls.keys() - warm_up.calls.keys() == set()
    assert tokens == generated(LLM(folder / model, device="cpu", **common), requests)


def _to_the_end(count):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
