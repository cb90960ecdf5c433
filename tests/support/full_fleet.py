"""A worker with every kind of model and route, and a router in front of it."""

from contextlib import contextmanager
from typing import NamedTuple

from support.classifiers import save_tagger
from support.embedders import save_modules, save_pooled_model, save_reranker
from support.repositories import ECHO, write_python, x_to_y
from support.routing import Router
from support.server import Server

KEY, ADMIN_KEY = "client-key", "admin-key"


class FullFleet(NamedTuple):
    worker: Server
    router: Router


@contextmanager
def full_fleet(checkpoint, folder, *shared_flags, worker_flags=(), router_flags=(), **options):
    """It serves tiny, embedder, reranker, tagger and echo. Requests carry the key unless told."""
    embedder = save_pooled_model(folder / "embedder")
    save_modules(embedder, ("Pooling", {"pooling_mode": "mean"}))
    models = {"tiny": checkpoint, "embedder": embedder, "reranker": save_reranker(folder / "rank")}
    models["tagger"] = save_tagger(folder / "tagger")
    write_python(folder / "repository", "echo", x_to_y(), ECHO)
    shared = ["--api-key", KEY, "--grpc-port", 0, *shared_flags]
    flags = [f"--served-model-name={name}" for name in models]
    flags += ["--kv-cache-tokens", 2048, "--model-repository", folder / "repository"]
    with (
        Server(*models.values(), *flags, *shared, *worker_flags, **options) as worker,
        Router([worker], "--admin-key", ADMIN_KEY, *shared, *router_flags, **options) as router,
    ):
        worker.api_key = router.api_key = KEY
        router.wait_for(worker, healthy=True)
        yield FullFleet(worker, router)
