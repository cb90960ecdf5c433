"""The queries of the Grafana dashboard, and servers that give every one of them data."""

import json
from contextlib import contextmanager
from pathlib import Path

from support.repositories import write_common_models
from support.routing import Router, Worker

DASHBOARD = json.loads(
    (Path(__file__).parents[2] / "deploy" / "grafana-dashboard.json").read_text(encoding="utf-8")
)
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
VARIABLES = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]


@contextmanager
def worker_and_router(checkpoint, repository):
    """The worker has a language model and tensor models."""
    write_common_models(repository)
    with (
        Worker(checkpoint, "--model-repository", repository, wait=False) as worker,
        Router([worker]) as router,
    ):
        router.wait_for(worker, healthy=True, kv_events="exact")
        yield worker, router


def infer(server):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
    reply = server.post("/v2/models/scores/infer", inputs=[tensor])
    assert reply.status == 200, reply.text
