"""A back end under a host's pages."""

import numpy as np
import pytest
from support.families import FAMILIES
from support.tiny import random_tokens, save_tiny_checkpoint

from stoker.backends.base import Chunk
from stoker.plugins.runner import Runner, engine_config
from stoker.protocol.errors import StokerError


def runner_of(checkpoint, page_size, cache_bytes=None, **settings):
    config = engine_config(str(checkpoint), "main", backend="native", threads=1, **settings)
    return Runner(config, page_size, cache_bytes)


def test_a_page_may_hold_several_blocks(tiny_llama):
    tokens, rows = random_tokens(150), []
    for page_size, pages, others in (32, [7, 1, 4, 2, 6, 0], [3, 5]), (96, [2, 0], [1]):
        runner = runner_of(tiny_llama, page_size)
        runner.allocate(8)
        runner.forward([Chunk(tokens[:70], 0, pages, 0), Chunk(tokens[90:], 0, others, 0)])
        rows.append(runner.forward([Chunk(tokens[70:], 70, pages, 1)]).to_array().copy())
    np.testing.assert_array_equal(*rows)


def test_a_page_must_be_whole_blocks(tiny_llama):
    with pytest.raises(StokerError, match="multiple of 32"):
        runner_of(tiny_llama, 48)


def test_the_cache_is_sized_in_tokens_or_bytes(tiny_llama):
    runner = runner_of(tiny_llama, 64, kv_cache_tokens=650)
    assert runner.affordable_pages() == 11
    assert runner_of(tiny_llama, 64, 20 * runner.page_bytes + 1).affordable_pages() == 20
    with pytest.raises(StokerError, match="is free"):
        runner_of(tiny_llama, 64, 1 << 50).affordable_pages()


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), **FAMILIES["qwen3.5"])


def test_requests_keep_their_recurrent_states_apart(hybrid):
    tokens, runner = random_tokens(100), runner_of(hybrid, 64, max_num_seqs=2)
    runner.allocate(3)
    alone = runner.forward([Chunk(tokens, 0, [0, 1], 1)]).to_array().copy()
    runner.forward([Chunk(tokens[:70], 0, [2, 0], 0, state_id=1)])
    runner.forward([Chunk(tokens[50:], 0, [1], 0, state_id=0)])
    found = runner.forward([Chunk(tokens[70:], 70, [2, 0], 1, state_id=1)]).to_array()
    np.testing.assert_array_equal(found, alone)


def test_states_take_at_most_half_of_the_cache_unless_told(hybrid, tiny_llama, caplog):
    state_bytes = runner_of(hybrid, 32).state_bytes
    runner = runner_of(hybrid, 32, 11 * state_bytes)
    assert runner.num_states == 5
    assert runner.affordable_pages() == 6 * state_bytes // runner.page_bytes
    assert "At most 5 requests run at once, not 64" in caplog.text
    assert runner_of(hybrid, 32, 11 * state_bytes, state_cache_slots=9).num_states == 9
    assert runner_of(hybrid, 32, max_num_seqs=1).num_states == 1
    assert runner_of(tiny_llama, 32).num_states == 0
