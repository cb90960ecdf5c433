from contextlib import ExitStack

import pytest
from support.tensors import serving_functions

import stoker


@pytest.fixture
def serve(monkeypatch):
    """Serves the tensor model "same" in this process, with ModelServer's options."""
    monkeypatch.delenv("STOKER_FLEET_KEY", raising=False)
    vector = "FP32", [-1]
    stoker.register_model("same", lambda x: x, inputs={"x": vector}, outputs={"y": vector})
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(serving_functions(["same"], **options))
