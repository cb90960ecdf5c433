"""Lists the public surface of the Stoker that is installed, one promise on each line.

Run as a program with a release on the path, it writes that release's list to standard output:

    PYTHONPATH=RELEASE/src:tests python -m support.surface > tests/released/VERSION/surface.txt
"""

import dataclasses
import inspect
import re
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Protocol

import numpy as np
import typer

from support.embedders import save_pooled_model
from support.routing import Router
from support.server import Server
from support.tiny import save_tiny_checkpoint

ROUTE_LISTER = [sys.executable, str(Path(__file__).with_name("route_table.py"))]
# What docs/extending.md has a back end import.
BACKEND_INTERFACES = {
    "stoker.backends.dynamic": ["DynamicBackend"],
    "stoker.backends.host_logits": ["HostLogits"],
    "stoker.checkpoint.source": ["Checkpoint"],
    "stoker.checkpoint.tensors": ["Tensors", "Weight"],
    "stoker.core.backend": ["Backend", "Kind", "PerKind", "StepBatch"],
    "stoker.core.config": ["EngineConfig"],
    "stoker.core.logits": ["Edit", "Logits"],
    "stoker.models.ops": ["Model", "Ops"],
}


def python_api():
    for module, names in {"stoker": import_module("stoker").__all__, **BACKEND_INTERFACES}.items():
        for name in names:
            yield from _described(f"{module}.{name}", getattr(import_module(module), name))


def _described(name, value):
    yield f"name {name}"
    if inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith("stoker")]
        members = {key for base in own for key in vars(base) if not key.startswith("_")}
        if dataclasses.is_dataclass(value):
            members |= {field.name for field in dataclasses.fields(value)}
        for member in sorted(members):
            inner = getattr(value, member, None)
            yield from _described(f"{name}.{member}", inner if inspect.isroutine(inner) else None)
        has_constructor = any({"__init__", "__new__"} & vars(base).keys() for base in own)
        if not has_constructor or Protocol in value.__bases__:  # a protocol's only raises
            return
    if callable(value):
        for at, parameter in enumerate(inspect.signature(value).parameters.values()):
            is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            yield f"argument {name} {parameter.name}" + f" at {at}" * is_positional
            if isinstance(parameter.default, bool | int | float | str | None):
                yield f"default {name} {parameter.name}={parameter.default!r}"


def command_line():
    yield from _command("stoker", typer.main.get_command(import_module("stoker.cli.main").app))


def _command(name, command):
    for flag in command.params:
        for spelling in (*flag.opts, *flag.secondary_opts):
            yield f"flag {name} {spelling}"
        if flag.envvar:
            yield f"variable {name} {flag.envvar}"
        if flag.default is not None:
            yield f"default {name} {flag.name}={flag.default}"
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {inner_name}", inner)


def routes_and_metrics(language_model, folder):
    """Of a worker with every kind of model, and of a router, after a request of each kind."""
    model = folder / "repository/echo"
    (model / "1").mkdir(parents=True)
    tensor = 'name: "{}" data_type: TYPE_FP32 dims: [1]'
    (model / "config.pbtxt").write_text(
        f'backend: "python" input [{{ {tensor.format("x")} }}] output [{{ {tensor.format("y")} }}]'
    )
    (model / "1/model.py").write_text(
        "import triton_python_backend_utils as pb\n"
        "class TritonPythonModel:\n"
        "    def execute(self, requests):\n"
        "        x = pb.get_input_tensor_by_name(requests[0], 'x').as_numpy()\n"
        "        return [pb.InferenceResponse([pb.Tensor('y', x)])]\n"
    )
    flags = ["--served-model-name", "chat", "--served-model-name", "embed", "--grpc-port", 0]
    flags += ["--model-repository", model.parent, "--kv-disk-cache", folder / "kv"]
    embedder = save_pooled_model(folder / "embedder")
    with (
        Server(language_model, embedder, *flags, program=ROUTE_LISTER) as worker,
        Router([worker], "--grpc-port", 0, "--ext-proc-port", 0, program=ROUTE_LISTER) as router,
    ):
        router.complete(model="chat", prompt=np.arange(3, 99).tolist(), max_tokens=2)
        assert router.post("/v1/embeddings", model="embed", input="a").status == 200
        x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
        assert router.post("/v2/models/echo/infer", inputs=[x]).status == 200
        for name, server in (("worker", worker), ("router", router)):
            for route in re.findall(r"^(?:route|method) (.*)$", server.log, re.MULTILINE):
                yield f"route {name} {route}"
            for sample in server.samples():
                if not sample.name.endswith("_created"):
                    yield f"metric {name} {sample.name} {','.join(sorted(sample.labels))}".strip()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        served = routes_and_metrics(save_tiny_checkpoint(Path(scratch, "llama")), Path(scratch))
        print(*sorted({*python_api(), *command_line(), *served}), sep="\n")
