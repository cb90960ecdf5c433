from types import SimpleNamespace

import pytest

from stoker.backends.base import PerGroup
from stoker.backends.sizing import CacheSize, size_cache
from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError

DENSE = PerGroup(2**20)


def size(free_blocks, block_bytes=DENSE, window=0, **options):
    backend = SimpleNamespace(
        cache_share=0.5,
        block_size=32,
        block_bytes=block_bytes,
        free_memory=lambda: free_blocks << 20,
    )
    config = EngineConfig(model="", max_num_seqs=4, **options)
    return size_cache(config, backend, options.get("max_model_len", 3200), window=window)


def test_the_default_is_half_the_memory_or_what_the_sequences_can_fill():
    assert size(free_blocks=600) == CacheSize(PerGroup(300), 3200)
    assert size(free_blocks=10_000) == CacheSize(PerGroup(400), 3200)


def test_the_default_context_shrinks_to_the_cache_with_a_warning(caplog):
    assert size(free_blocks=100) == CacheSize(PerGroup(50), 1600)
    assert "1600 tokens; the model allows 3200" in caplog.text


def test_a_context_that_was_asked_for_is_never_shrunk():
    assert size(free_blocks=100, max_model_len=2560) == CacheSize(PerGroup(80), 2560)
    with pytest.raises(StokerError, match="2560 does not fit in a KV cache of 1024 tokens"):
        size(free_blocks=100, max_model_len=2560, kv_cache_tokens=1000)


def test_windows_leave_their_memory_to_a_longer_context():
    gemma = PerGroup(2**20, 5 * 2**20)
    assert size(400, gemma) == CacheSize(PerGroup(33, 33), 1056)
    assert size(400, gemma, window=64) == CacheSize(PerGroup(100, 20), 3200)
    assert size(2000, gemma, window=64) == CacheSize(PerGroup(400, 40), 3200)
    assert size(20, PerGroup(0, 2**20), window=64) == CacheSize(PerGroup(100, 10), 3200)


def test_a_window_that_does_not_fit_is_not_given_all_the_memory():
    assert size(240, PerGroup(2**20, 5 * 2**20), window=1024) == CacheSize(PerGroup(20, 20), 640)


def test_tokens_that_were_asked_for_need_only_the_windows_that_fit():
    gemma = PerGroup(2**20, 10 * 2**20)
    assert size(400, gemma, 64, kv_cache_tokens=3200) == CacheSize(PerGroup(100, 10), 3200)
    assert size(400, PerGroup(0, 2**20), 64, kv_cache_tokens=10**13).num_blocks == PerGroup(400, 40)


def test_states_take_at_most_half_of_the_cache():
    hybrid = PerGroup(2**20, 0, 20 * 2**20)
    assert size(400, hybrid).num_blocks == PerGroup(100, 0, 5)
    assert size(400, hybrid, state_cache_slots=2).num_blocks == PerGroup(180, 0, 2)
    assert size(400, hybrid, state_cache_slots=10) == CacheSize(PerGroup(100, 0, 10), 3200)
    with pytest.raises(StokerError, match="lower --state-cache-slots"):
        size(400, hybrid, state_cache_slots=30)


def test_a_cache_larger_than_the_memory_is_refused():
    with pytest.raises(StokerError, match="needs 200 MiB, but 100 MiB is free"):
        size(free_blocks=100, kv_cache_tokens=6400)
