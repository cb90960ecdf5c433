"""A back end under a host's pages."""

import numpy as np
import pytest
from support.tiny import random_tokens

from stoker.core.backend import Chunk
from stoker.core.errors import StokerError
from stoker.plugins.runner import Runner, engine_config


def runner_of(checkpoint, page_size, **settings):
    config = engine_config(str(checkpoint), "main", backend="native", threads=1, **settings)
    return Runner(config, page_size)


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
    assert runner.affordable_pages(20 * runner.page_bytes + 1) == 20
    with pytest.raises(StokerError, match="is free"):
        runner.affordable_pages(1 << 50)
