"""A served model in the test's own process, with no HTTP around it."""

from contextlib import closing, contextmanager

from prometheus_client import CollectorRegistry

from stoker.config.server import ServerConfig
from stoker.runtime.model_plan import plan_model
from stoker.runtime.registry import ModelRegistry


@contextmanager
def registry_of(config, metrics=None):
    """The model is named "tiny"."""
    with closing(ModelRegistry(ServerConfig(), metrics or CollectorRegistry())) as registry:
        registry.start([plan_model(config)], [["tiny"]])
        yield registry
