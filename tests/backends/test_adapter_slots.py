"""Each back end's adapter slots, against checkpoints that have the changes merged in."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.families import FAMILIES
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

from stoker.backends.base import Chunk, StepBatch
from stoker.checkpoint.weights import LowRank
from stoker.protocol.errors import StokerError

PROMPTS = [random_tokens(length, seed=length) for length in (150, 40, 33, 21)]
SLOTS = [2, 0, 1, 2]
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20}
EXACT = {
    "openvino": {"backend": "openvino", "weights": "float", "kv_cache_dtype": "f32"},
    "torch": {"backend": "torch"},
    "torch-padded": {"backend": "torch", "static_shapes": True},
}


def random_changes(folder, seed, ranks):
    """The ranks take turns among the projections. One of 0 leaves its matrix alone."""
    rng, stored, changes = np.random.default_rng(seed), load_file(folder / "model.safetensors"), {}
    names = [name for name in sorted(stored) if "_proj" in name and stored[name].ndim == 2]
    for at, name in enumerate(names):
        (outputs, inputs), rank = stored[name].shape, ranks[at % len(ranks)]
        if rank:
            a = rng.normal(0, inputs**-0.5, (rank, inputs))
            b = rng.normal(0, 0.6 * rank**-0.5, (outputs, rank))
            changes[name] = LowRank(a.astype(np.float32), b.astype(np.float32))
    return changes


def merged_logits(folder, changes, copy):
    shutil.copytree(folder, copy)
    stored = load_file(folder / "model.safetensors")
    stored |= {name: stored[name] + b @ a for name, (a, b) in changes.items()}
    save_file(stored, copy / "model.safetensors")
    return reference_logits(copy, PROMPTS)


@pytest.fixture(scope="module", params=["llama-odd-sizes", "phi3-window", "qwen3.5"])
def adapted(request, tmp_path_factory):
    """The base, each slot's changes, and each prompt's logits with its own slot."""
    root = tmp_path_factory.mktemp("adapted")
    folder = save_tiny_checkpoint(root / "base", **FAMILIES[request.param])
    changes = [{}, random_changes(folder, 1, [5, 0, 20]), random_changes(folder, 2, [16])]
    logits = [merged_logits(folder, each, root / str(at)) for at, each in enumerate(changes)]
    return folder, changes, [logits[slot][at] for at, slot in enumerate(SLOTS)]


def with_adapters(adapted, **options):
    folder, changes, _ = adapted
    backend = open_backend(folder, **LORA, **options)
    backend.set_adapter(1, changes[2])  # of which nothing may be left
    for slot in (1, 2):
        backend.check_adapter(changes[slot])
        backend.set_adapter(slot, changes[slot])
    return backend


@pytest.mark.parametrize("variant", EXACT)
def test_a_mixed_batch_matches_merged_weights(adapted, variant, monkeypatch, tmp_path):
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    backend = with_adapters(adapted, **EXACT[variant])
    actual = run_together(backend, PROMPTS, [45, 1, 1, 7], slots=SLOTS)
    assert relative_error(np.concatenate(actual), np.concatenate(adapted[2])).max() < 1e-4

    # The last layer sees only the wanted rows.
    chunks = [
        Chunk(PROMPTS[at][:20], 0, [at], 1, state_id=at, adapter_slot=slot)
        for at, slot in enumerate(SLOTS)
    ]
    last = backend.forward(StepBatch.from_chunks(chunks)).to_array()
    assert relative_error(last, np.array([rows[19] for rows in adapted[2]])).max() < 1e-4


def test_native_adapters_are_as_exact_as_merged_weights(adapted):
    folder, _, expected = adapted
    actual = run_together(with_adapters(adapted, backend="native"), PROMPTS, [45, 1], slots=SLOTS)
    for at in (0, 2):
        merged = open_backend(folder.parent / str(SLOTS[at]), backend="native")
        (rounded,) = run_together(merged, [PROMPTS[at]], [150])
        errors = [np.median(relative_error(each, expected[at])) for each in (actual[at], rounded)]
        assert errors[0] < 1.25 * errors[1] < 0.15


@pytest.mark.parametrize("threads", [1, 7])
def test_native_logits_do_not_depend_on_the_other_adapters_in_a_batch(adapted, threads):
    backend = with_adapters(adapted, backend="native", threads=threads)
    together = run_together(backend, PROMPTS, [140, 1, 3, 9], slots=SLOTS)
    for prompt, slot, rows in zip(PROMPTS, SLOTS, together, strict=True):
        assert np.array_equal(run_together(backend, [prompt], [1, 30], slots=[slot])[0], rows)
    plain = open_backend(adapted[0], backend="native")
    assert np.array_equal(run_together(plain, [PROMPTS[1]], [64])[0], together[1])
    chunks = [
        Chunk(PROMPTS[at][:20], 0, [at], 1, state_id=at, adapter_slot=slot)
        for at, slot in enumerate(SLOTS)
    ]
    last = backend.forward(StepBatch.from_chunks(chunks)).to_array()
    assert np.array_equal(last, [rows[19] for rows in together])


@pytest.mark.parametrize("name", ["native", "openvino", "torch"])
def test_changes_that_cannot_be_applied_are_refused(name, tmp_path):
    backend = open_backend(
        save_tiny_checkpoint(tmp_path, **FAMILIES["mixtral"]), backend=name, **LORA
    )
    query = "model.layers.0.self_attn.q_proj.weight"
    for tensor, (outputs, rank, inputs), message in [
        ("model.layers.0.mlp.experts.0.up_proj.weight", (192, 4, 128), "experts.0.up_proj"),
        ("model.layers.0.mlp.router.weight", (6, 4, 128), "router.weight, which is not"),
        ("lm_head.weight", (403, 4, 128), "lm_head.weight, which is not supported"),
        ("model.layers.9.self_attn.q_proj.weight", (128, 4, 128), "layers.9"),
        (query, (128, 4, 64), "made for another model"),
        (query, (128, 21, 128), "rank 21 .* --max-lora-rank is 20"),
    ]:
        change = LowRank(np.ones((rank, inputs), "f4"), np.ones((outputs, rank), "f4"))
        with pytest.raises(StokerError, match=message):
            backend.check_adapter({tensor: change})
