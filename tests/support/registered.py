"""Workers that start at once and register in etcd, and what a router makes of them."""

import stoker
from support.server import wait_until
from support.tensors import floats, infer


def tensor_worker(discover, **options):
    spec = {"x": ("FP32", [-1])}
    stoker.register_model("twice", lambda x: 2 * x, inputs=spec, outputs={"y": spec["x"]})
    return stoker.ModelServer(["twice"], discover=discover, **options)


def wait_for_workers(router, *workers):
    wanted = {worker.url: True for worker in workers}
    wait_until(lambda: {url: each["healthy"] for url, each in router.workers().items()} == wanted)


def assert_served(router):
    assert infer(router, "twice", {"x": floats(2)})["y"].tolist() == [4]
