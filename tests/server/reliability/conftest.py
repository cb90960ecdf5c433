import threading
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from support.server import PATIENCE, RIGGED_STOKER, Server
from support.tensors import serving_functions

import stoker
from stoker import model_server as tensor_models
from stoker.config.server import ServerConfig


@pytest.fixture
def rigged(tiny_llama, tmp_path):
    """Makes a server that obeys the switches in tmp_path."""
    return partial(Server, tiny_llama, env={"SWITCHES": tmp_path}, program=RIGGED_STOKER)


class Gate:
    """A model that holds a request whose x is 0, and otherwise returns x zeros."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, x):
        if not x[0]:
            self.entered.set()
            self.opened.wait(PATIENCE)
        return np.zeros(int(x[0]), np.float32)


@pytest.fixture
def gated(monkeypatch):
    """Serves a Gate in this process, with any of ServerConfig's settings."""
    gate = Gate()
    vector = "FP32", [-1]
    stoker.register_model(
        "gate", gate, inputs={"x": vector}, outputs={"y": vector}, max_queue_size=1
    )

    def serve(**settings):
        monkeypatch.setattr(
            tensor_models, "ServerConfig", lambda **own: ServerConfig(**own | settings)
        )
        server = stack.enter_context(serving_functions(["gate"], grpc_port=0))
        server.gate = gate
        return server

    with ExitStack() as stack:
        yield serve
        gate.opened.set()
