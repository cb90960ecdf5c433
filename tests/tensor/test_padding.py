from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton

import stoker

SPECS = {
    "inputs": {"x": ("INT32", [-1, 2])},
    "outputs": {"y": ("INT32", [-1, 2]), "top": ("INT32", [])},
}


def test_requests_of_different_lengths_share_a_padded_batch():
    seen = []

    def model(x):
        seen.append(x.shape)
        return x * 2, x.max(axis=(1, 2))

    batching = {"max_batch_size": 3, "max_queue_delay": 60}
    stoker.register_model(
        "padded", model, **SPECS, **batching, buckets=[4, 8], pad_values={"x": -99}
    )
    with (
        stoker.ModelServer(["padded"], port=0, grpc_port=0) as server,
        triton.InferenceServerClient(server.grpc_address) as client,
    ):

        def ask(length):
            x = -np.arange(1, 2 * length + 1, dtype=np.int32).reshape(1, length, 2)
            given = triton.InferInput("x", x.shape, "INT32").set_data_from_numpy(x)
            result = client.infer("padded", [given])
            return result.as_numpy("y").tolist() == (x * 2).tolist(), result.as_numpy(
                "top"
            ).tolist()

        with ThreadPoolExecutor(3) as pool:
            for lengths in ([1, 3, 4], [5, 8, 6]):
                assert list(pool.map(ask, lengths)) == [(True, [-1])] * 3
        assert seen == [(3, 4, 2), (3, 8, 2)]
        with pytest.raises(triton.InferenceServerException, match="beyond the largest bucket, 8"):
            ask(9)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"buckets": [0]}, "sizes from 1"),
        ({"buckets": 8}, "list of sizes"),
        ({"buckets": [8], "pad_values": {"x": 0.5}}, "no INT32"),
        ({"buckets": [8], "pad_values": {"z": 0}}, "no input that is padded"),
        ({"buckets": [8], "inputs": {"x": ("INT32", [2])}}, "variable axis"),
    ],
)
def test_a_mistake_shows_at_registration(options, words):
    with pytest.raises(stoker.StokerError, match=words):
        stoker.register_model("unpadded", lambda x: x, **SPECS | options)
