"""Talking KServe v2 to a server, through tritonclient and by hand."""

import queue
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import stoker
from support.server import PATIENCE, Endpoint, wait_until

PROTOCOLS = ("http", "grpc")
INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]


def _extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, 1, 2, limits.max], dtype)


SAMPLES = {
    "BOOL": np.array([True, False, False, True]),
    **{name: _extremes(name.lower()) for name in INTEGERS},
    **{f"FP{n}": np.array([0.1, -2.5, np.inf, np.nan], f"float{n}") for n in (16, 32, 64)},
    "BF16": np.array([1.5, -2, 0, 2.0**100], ml_dtypes.bfloat16),
    "BYTES": np.array([b"", "é".encode(), b"nul\0", b"a b"], object),
}
BINARY_ONLY = ("FP16", "BF16")
GRPC_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
}


def floats(*values):
    return np.array(values, np.float32)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.hasobject:
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes(), (actual, expected)


def client(server, protocol):
    """A context manager."""
    if protocol == "grpc":
        return tritonclient.grpc.InferenceServerClient(server.grpc_address)
    return tritonclient.http.InferenceServerClient(
        f"127.0.0.1:{server.port}", connection_timeout=PATIENCE, network_timeout=PATIENCE
    )


def make_inputs(protocol, arrays, **options):
    return [
        getattr(tritonclient, protocol)
        .InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        .set_data_from_numpy(array, **options)
        for name, array in arrays.items()
    ]


def infer(server, model, arrays, protocol="http", outputs=None, **options):
    """`outputs` maps names to a number of classes. The protocol `json` is HTTP with no binary."""
    form = {"binary_data": False} if protocol == "json" else {}
    protocol = "http" if form else protocol
    wanted = [
        getattr(tritonclient, protocol).InferRequestedOutput(name, class_count=count, **form)
        for name, count in (outputs or {}).items()
    ]
    if server.api_key:
        options.setdefault("headers", {"authorization": f"Bearer {server.api_key}"})
    with client(server, protocol) as connection:
        inputs = make_inputs(protocol, arrays, **form)
        return outputs_of(connection.infer(model, inputs, outputs=wanted or None, **options))


def outputs_of(result):
    response = result.get_response()
    is_json = isinstance(response, dict)
    names = (
        [e["name"] for e in response["outputs"]] if is_json else [e.name for e in response.outputs]
    )
    return {name: result.as_numpy(name) for name in names}


@contextmanager
def refused(status, cause=""):
    """Expects the HTTP status, or its gRPC code."""
    with pytest.raises(InferenceServerException) as caught:
        yield
    error = caught.value
    assert error.status() in (str(status), f"StatusCode.{GRPC_CODES[status]}"), error
    assert cause in error.message()


class TensorStream:
    """gRPC's ModelStreamInfer, for the length of a `with` block."""

    def __init__(self, server):
        self._client = client(server, "grpc")
        self._received = queue.Queue()
        self._client.start_stream(lambda result, error: self._received.put(error or result))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.stop_stream(cancel_requests=True)
        self._client.close()

    def send(self, model, arrays, **options):
        inputs = make_inputs("grpc", arrays)
        self._client.async_stream_infer(model, inputs, enable_empty_final_response=True, **options)

    def receive(self):
        """A result, or an error."""
        return self._received.get(timeout=PATIENCE)

    def rest(self, output="y"):
        """One request's values of an output, and then the message of its error if it fails."""
        values = []
        while not isinstance(result := self.receive(), Exception):
            if (array := result.as_numpy(output)) is not None:
                values.append(array.tolist())
            if result.get_response().parameters["triton_final_response"].bool_param:
                return values
        return [*values, result.message()]


def streamed(server, model, arrays):
    with TensorStream(server) as stream:
        stream.send(model, arrays)
        return stream.rest()


def wait_for_queue(server, model, length):
    name = "nv_inference_pending_request_count"

    def waiting():
        return [
            s.value for s in server.samples() if (s.name, s.labels.get("model")) == (name, model)
        ]

    wait_until(lambda: waiting() == [length])


def index_of(server):
    """Each model's highest version."""
    return {entry["name"]: entry for entry in server.post("/v2/repository/index").json}


@contextmanager
def serving_functions(models, **options):
    """In this process."""
    with stoker.ModelServer(models, port=0, **options) as server:
        endpoint = Endpoint()
        endpoint.url, endpoint.grpc_address = server.url, server.grpc_address
        endpoint.port, endpoint.api_key = int(server.url.rpartition(":")[2]), options.get("api_key")
        endpoint.stop = server.stop
        yield endpoint
