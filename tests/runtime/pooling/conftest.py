import asyncio

import pytest
from prometheus_client import CollectorRegistry
from support.embedders import save_modules, save_pooled_model, save_reranker

from stoker.checkpoint.config import Config
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.models.pooling import detect_task
from stoker.protocol.pooling import PoolingRequest
from stoker.runtime.device_lock import DeviceLock
from stoker.runtime.metric_families import MetricFamilies
from stoker.runtime.pooling.worker import PoolingWorker
from stoker.runtime.pooling_loading import load_pooling_model, plan_pooling_model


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
    """Gives a function from a request's fields to its values, whose `model` is what was loaded."""
    for name in ("STOKER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    workers = []

    def load(folder, **options):
        options = options or {"backend": "torch"}  # exact, and the quickest to load
        config = EngineConfig(model=str(folder), threads=1, **options)
        task = detect_task(folder, Config.read(folder))
        model = load_pooling_model(plan_pooling_model(config, locate(str(folder)), task))
        families = MetricFamilies(CollectorRegistry())
        workers.append(worker := PoolingWorker(model, "tiny", ["tiny"], families, DeviceLock()))

        def pool(inputs, **fields):
            return asyncio.run(worker.pool(PoolingRequest(inputs=inputs, **fields))).values

        pool.model = model
        return pool

    yield load
    for worker in workers:
        worker.stop()
