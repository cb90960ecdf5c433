import asyncio
from contextlib import ExitStack

import pytest
from support.embedders import save_modules, save_pooled_model, save_reranker
from support.workers import registry_of

from stoker.config.engine import EngineConfig
from stoker.protocol.pooling import PoolingRequest


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """Mean pooling, normalised. Copy it before changing it."""
    folder = save_pooled_model(tmp_path_factory.mktemp("embedder"))
    return save_modules(folder, ("Pooling", {"pooling_mode": "mean"}), ("Normalize", None))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return save_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Gives a function from a request's fields to its values, whose `engine` is the model's.

    Its `read` gives the token ids that the model would get.
    """
    for name in ("STOKER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    registries = ExitStack()

    def load(folder, **options):
        options = options or {"backend": "torch"}  # exact, and the quickest to load
        config = EngineConfig(model=str(folder), threads=1, **options)
        registry = registries.enter_context(registry_of(config))
        (worker,) = registry._workers()

        def pool(inputs, **fields):
            return asyncio.run(worker.pool(PoolingRequest(inputs=inputs, **fields))).values

        def read(inputs, **fields):
            made = worker._model.input_processor.read(PoolingRequest(inputs=inputs, **fields))
            return [each.token_ids.tolist() for each in made]

        pool.engine, pool.read = worker._engine, read
        return pool

    with registries:
        yield load
