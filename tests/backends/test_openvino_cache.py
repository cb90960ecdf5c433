"""OpenVINO's three pools of blocks."""

import numpy as np
import pytest
from support.families import FAMILIES
from support.steps import COUNTS, open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

from stoker.backends.base import Chunk, StepBatch
from stoker.protocol.kv_events.events import CacheGroup

EXACT = {"backend": "openvino", "weights": "float", "kv_cache_dtype": "f32"}
TOKENS = random_tokens(140)
LAYER_BYTES = 2 * 2 * 32 * 32 * 4  # keys and values of two heads of 32, for a block, in f32


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    def save(family, **changes):
        folder = tmp_path_factory.mktemp("model")
        return save_tiny_checkpoint(folder, **FAMILIES[family] | changes)

    return save


def step(backend, start, stop, blocks, windows=None, state=0):
    chunk = Chunk(TOKENS[start:stop], start, blocks, stop - start, windows, state)
    return backend.forward(StepBatch.from_chunks([chunk])).to_array().copy()


def spoil(backend, kind, block):
    backend.write_block(kind, block, np.full(backend.block_bytes[kind], 255, np.uint8))  # NaNs


def test_a_block_spans_the_layers_of_its_kind_that_own_a_cache(checkpoint):
    all_windows = open_backend(checkpoint("mixtral"), **EXACT)
    assert all_windows.block_bytes == (0, 2 * LAYER_BYTES, 0)
    half_shared = open_backend(checkpoint("gemma4-edge"), **EXACT)
    assert half_shared.block_bytes == (2 * LAYER_BYTES, LAYER_BYTES, 0)


@pytest.mark.parametrize("count", [1, 12])
def test_a_gone_window_block_is_never_read(checkpoint, count):
    folder = checkpoint("gpt-oss")
    backend = open_backend(folder, **EXACT)
    step(backend, 0, 128, [0, 1, 2, 3])
    for block in range(3):
        spoil(backend, CacheGroup.WINDOW, block)
    actual = step(backend, 128, 128 + count, [0, 1, 2, 3, 4])
    (expected,) = reference_logits(folder, [TOKENS[: 128 + count]])
    assert relative_error(actual, expected[128:]).max() < 1e-4


@pytest.mark.parametrize("family", ["gemma4-edge", "qwen3.5"])
def test_a_sequence_goes_on_from_blocks_that_were_moved(checkpoint, family):
    backend = open_backend(checkpoint(family), backend="openvino")
    step(backend, 0, 32, [0])
    kinds = [kind for kind in CacheGroup if backend.block_bytes[kind]]
    saved = {kind: backend.read_block(kind, 0) for kind in kinds}
    expected = step(backend, 32, 40, [0, 1])
    for kind, data in saved.items():
        assert len(data) == backend.block_bytes[kind]
        spoil(backend, kind, 0)
        backend.write_block(kind, COUNTS[kind] - 1, data)
    full, window, state = (count - 1 for count in COUNTS)
    assert np.array_equal(step(backend, 32, 40, [full, 1], [window, 1], state), expected)


def test_a_state_starts_from_zeros_and_can_be_copied(checkpoint):
    folder = checkpoint("qwen3.5")
    backend = open_backend(folder, **EXACT)
    (expected,) = reference_logits(folder, [TOKENS[:30]])
    spoil(backend, CacheGroup.STATE, 3)
    step(backend, 0, 2, [0], state=3)  # fewer tokens than the convolution has taps
    backend.copy_state(3, 5)
    for state in (3, 5):
        assert relative_error(step(backend, 2, 30, [0], state=state), expected[2:]).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gemma4-edge", {"head_dim": 256, "global_head_dim": 512}),
        (
            "qwen3.5-moe",
            {
                "head_dim": 256,
                "linear_key_head_dim": 128,
                "linear_value_head_dim": 128,
                "num_experts": 256,
                "num_experts_per_tok": 8,
                "moe_intermediate_size": 16,
            },
        ),
    ],
)
def test_the_heads_and_experts_of_published_models(checkpoint, family, sizes):
    folder = checkpoint(family, **sizes)
    prompts = [TOKENS, TOKENS[5:50]]
    actual = run_together(open_backend(folder, **EXACT), prompts, [70, 1, 9])
    errors = relative_error(*map(np.concatenate, (actual, reference_logits(folder, prompts))))
    assert errors.max() < 1e-3
