"""Writing Triton repositories. The Python models here run on Triton too."""

import textwrap

import onnx
from onnx import helper

from support.tensors import SAMPLES

PRELUDE = """\
import json, os, pathlib, threading, time
import numpy as np
import triton_python_backend_utils as pb

def get(request, name="x"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def reply(**arrays):
    return pb.InferenceResponse([pb.Tensor(*pair) for pair in arrays.items()])

class TritonPythonModel:
"""
ECHO = """
def execute(self, requests):
    return [reply(**{"y" + t.name()[1:]: t.as_numpy() for t in r.inputs()}) for r in requests]
"""
# It counts to x[0], pausing x[1] milliseconds before each number. At 13 it fails.
COUNT = """
def execute(self, requests):
    for request in requests:
        arguments = request.get_response_sender(), *get(request)
        threading.Thread(target=self.count, args=arguments).start()

def count(self, sender, end, pause):
    for number in range(end):
        time.sleep(pause / 1000)
        if number == 13:
            error = pb.InferenceResponse(error=pb.TritonError("unlucky"))
            return sender.send(error, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        sender.send(reply(y=np.array([number], np.int32)))
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"


def tensor(side, name, datatype="FP32", dims=(-1,), extra=""):
    datatype = datatype.replace("BYTES", "STRING")
    return f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: {list(dims)} {extra} }}\n'


def x_to_y(datatype="FP32", dims=(-1,)):
    return tensor("input", "x", datatype, dims) + tensor("output", "y", datatype, dims)


def write_model(repository, name, config=None, files=None):
    files = (files or {}) | ({} if config is None else {"config.pbtxt": config})
    for path, content in files.items():
        target = repository / name / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content.encode() if isinstance(content, str) else content)


def python_source(methods):
    return PRELUDE + textwrap.indent(textwrap.dedent(methods), "    ")


def write_python(repository, name, config, methods, files=None, instances=1):
    config = f'backend: "python"\ninstance_group {{ kind: KIND_CPU count: {instances} }}\n{config}'
    write_model(repository, name, config, {"1/model.py": python_source(methods)} | (files or {}))


def write_common_models(repository, datatypes=tuple(SAMPLES)):
    """`echo` gives y_TYPE for each optional x_TYPE, `scores` has labels, and `count` streams."""
    config = "".join(
        tensor("input", f"x_{name}", name, extra="optional: true")
        + tensor("output", f"y_{name}", name)
        for name in datatypes
    )
    write_python(repository, "echo", config, ECHO)
    config = "max_batch_size: 4\ndynamic_batching {}\n" + tensor("input", "x", dims=[3])
    config += tensor("output", "y", dims=[3], extra='label_filename: "labels.txt"')
    write_python(repository, "scores", config, ECHO, {"labels.txt": "cat\ndog\nowl\n"})
    write_python(repository, "count", x_to_y("INT32") + DECOUPLED, COUNT)


def ensemble_config(signature, *steps):
    """A step is a model from x to y, the name of its input, and that of its output."""
    listed = "".join(
        f'step {{ model_name: "{model}" model_version: -1 '
        f'input_map {{ key: "x" value: "{given}" }} output_map {{ key: "y" value: "{made}" }} }}\n'
        for model, given, made in steps
    )
    return f'platform: "ensemble"\n{signature}ensemble_scheduling {{ {listed} }}'


def onnx_model(nodes, inputs, outputs, **constants):
    """A node is an operator, its inputs, its output and perhaps attributes. Tensors map names to a
    dtype and a shape."""

    def described(tensors):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (dtype, shape) in tensors.items()
        ]

    graph = helper.make_graph(
        [
            helper.make_node(op, given.split(), [made], **dict(*rest))
            for op, given, made, *rest in nodes
        ],
        "graph",
        described(inputs),
        described(outputs),
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
