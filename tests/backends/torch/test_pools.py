"""Blocks of each kind: what a step may read and write, and moving them between steps."""

import numpy as np
import pytest
from support.families import FAMILIES
from support.steps import COUNTS, open_backend
from support.tiny import random_tokens, save_tiny_checkpoint

from stoker.backends.base import Chunk, StepBatch
from stoker.protocol.kv_events.events import CacheGroup

EXACT = {"backend": "torch", "device": "cpu", "threads": 1}
PADDED = {"device": "xpu", "dtype": "f32", "static_shapes": True, "threads": 1}
TOKENS = random_tokens(131)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), **FAMILIES["qwen3.5"])


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("windowed"), **FAMILIES["gemma3"])


def step(backend, *chunk):
    return backend.forward(StepBatch.from_chunks([Chunk(*chunk)])).to_array().copy()


def poison(backend, kind, block):
    backend.write_block(kind, block, np.full(backend.block_bytes[kind], 0xFF, np.uint8))  # NaN


def test_a_state_is_copied_or_restored_and_a_new_sequence_ignores_what_is_there(hybrid):
    backend = open_backend(hybrid, **EXACT)
    poison(backend, CacheGroup.STATE, 0)
    step(backend, TOKENS[:20], 0, [0], 0, None, 0)
    backend.copy_state(0, 1)
    backend.write_block(CacheGroup.STATE, 2, backend.read_block(CacheGroup.STATE, 0))
    own, copied, restored, other = (
        step(backend, TOKENS[20:25], 20, [0], 1, None, state) for state in range(4)
    )
    assert (own == copied).all() and (own == restored).all() and (own != other).any()


@pytest.mark.parametrize(
    ("model", "kind"), [("hybrid", CacheGroup.STATE), ("windowed", CacheGroup.WINDOW)]
)
def test_padding_writes_to_no_block_of_the_engines(request, xpu, model, kind):
    backend = open_backend(request.getfixturevalue(model), **PADDED)
    step(backend, TOKENS[:5], 0, [7], 1, [3], 3)
    step(backend, TOKENS[5:6], 5, [7], 1, [3], 3)
    assert backend.counters().padding_tokens > 0
    for each, own in ((CacheGroup.FULL, 7), (kind, 3)):
        written = [block for block in range(COUNTS[each]) if backend.read_block(each, block).any()]
        assert written == [own]


@pytest.mark.parametrize("num_new", [1, 3])
def test_blocks_that_left_the_window_are_never_gathered(windowed, num_new):
    backend = open_backend(windowed, **EXACT)
    step(backend, TOKENS[:128], 0, range(4), 0)
    chunk = TOKENS[128 : 128 + num_new], 128, range(5), 1
    expected = step(backend, *chunk)
    for block in (0, 1):
        poison(backend, CacheGroup.WINDOW, block)
    assert (step(backend, *chunk) == expected).all()
