"""Several models within one memory budget."""

import pytest

from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError
from stoker.runtime import loader
from stoker.runtime.loader import load_models
from stoker.runtime.model_plan import plan_model
from stoker.utils import host


@pytest.fixture(autouse=True)
def _no_other_test_s_maps(monkeypatch):
    monkeypatch.setattr("stoker.backends.memory._file_maps", ())


def load(folder, count, **options):
    config = EngineConfig(
        model=str(folder), backend="native", threads=1, weight_cache_size=0, **options
    )
    return [each.engine for each in load_models([plan_model(config) for _ in range(count)])]


def cache_bytes(engine):
    return engine.limits.num_blocks.full * engine.backend.block_bytes.full


def test_default_caches_share_equally_what_one_would_take(tiny_llama, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 2**22)
    (alone,), pair = load(tiny_llama, 1), load(tiny_llama, 2)
    block_bytes = alone.backend.block_bytes.full
    assert alone.limits.num_blocks.full == 2**21 // block_bytes
    assert [each.limits.num_blocks.full for each in pair] == [2**20 // block_bytes] * 2


def test_caches_that_fit_alone_but_not_together_are_refused(tiny_llama, monkeypatch):
    (alone,) = load(tiny_llama, 1, kv_cache_tokens=4096)
    monkeypatch.setattr(host, "free_memory", lambda: 2 * cache_bytes(alone))
    assert len(load(tiny_llama, 2, kv_cache_tokens=4096)) == 2
    with pytest.raises(StokerError, match=r"a KV cache of 4096 tokens needs .*, but 0 .* is free"):
        load(tiny_llama, 3, kv_cache_tokens=4096)


def test_a_cache_on_an_accelerator_takes_nothing_from_the_hosts(tiny_llama, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 2**22)
    (alone,) = load(tiny_llama, 1)
    places = iter([("cuda:0", lambda: 2**24), (None, host.free_memory)])

    def load_weights(plan, original=loader.load_weights):
        backend = original(plan)
        backend.accelerator, backend.free_memory = next(places)
        return backend

    monkeypatch.setattr(loader, "load_weights", load_weights)
    on_device, on_host = load(tiny_llama, 2)
    assert cache_bytes(on_device) > 2**22
    assert cache_bytes(on_host) == cache_bytes(alone)
