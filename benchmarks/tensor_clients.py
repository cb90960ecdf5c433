"""The clients of tensors.py. Those that time give requests a second."""

import asyncio
import csv
import json
import re
import subprocess
import tempfile
import time

import grpc
import tritonclient.grpc
import tritonclient.http
import uvloop
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

CONCURRENCY = 8


def infer(server, protocol, model, arrays, outputs, binary=True):
    """One request through tritonclient."""
    module = getattr(tritonclient, protocol)
    options = {"binary_data": binary} if protocol == "http" else {}
    inputs = [
        module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, **options
        )
        for name, array in arrays.items()
    ]
    wanted = [module.InferRequestedOutput(name, **options) for name in outputs]
    extra = {} if binary or not options else {"headers": {"Content-Type": "application/json"}}
    with module.InferenceServerClient(server.address(protocol)) as client:
        result = client.infer(model, inputs, outputs=wanted, **extra)
    return [result.as_numpy(name) for name in outputs]


def perf_analyzer(programs, server, protocol, model, seconds, *flags):
    """It measures three windows, and averages them."""
    with tempfile.NamedTemporaryFile("r") as report:
        command = [
            *(programs / "perf_analyzer", "-m", model, "-i", protocol),
            *("-u", server.address(protocol), "--concurrency-range", str(CONCURRENCY)),
            *("-p", str(round(seconds * 1000 / 3.6)), "-s", "999", "-f", report.name, *flags),
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stdout + result.stderr)
        (row,) = csv.DictReader(report)
    return float(row["Inferences/Second"])


def equal_client(server, protocol, model, arrays, seconds):
    """For MLServer, on which perf_analyzer does not run: JSON, or gRPC with raw contents.

    It sends bytes that were made once, so that it leaves the processor to the server.
    """
    load = _http_load if protocol == "http" else _grpc_load
    return uvloop.run(load(server, model, arrays, seconds))


async def _http_load(server, model, arrays, seconds):
    inputs = [
        {"name": name, "datatype": "FP32", "shape": array.shape, "data": array.ravel().tolist()}
        for name, array in arrays.items()
    ]
    body = json.dumps({"inputs": inputs})
    request = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()
    opened = [
        await asyncio.open_connection("127.0.0.1", server.ports["http"]) for _ in range(CONCURRENCY)
    ]

    async def send(number):
        reader, writer = opened[number]
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(head)
        await reader.readexactly(int(re.search(rb"(?i)\ncontent-length: (\d+)", head)[1]))

    try:
        return await _rate(send, seconds)
    finally:
        for _, writer in opened:
            writer.close()


async def _grpc_load(server, model, arrays, seconds):
    message = service_pb2.ModelInferRequest(model_name=model)
    for name, array in arrays.items():
        message.inputs.add(name=name, datatype="FP32", shape=array.shape)
        message.raw_input_contents.append(array.tobytes())
    request = message.SerializeToString()
    async with grpc.aio.insecure_channel(server.address("grpc")) as channel:
        method = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        await method(request)
        return await _rate(lambda _: method(request), seconds)


async def _rate(send, seconds):
    started_at = time.perf_counter()

    async def repeat(number):
        count = 0
        while time.perf_counter() < started_at + seconds:
            await send(number)
            count += 1
        return count

    counts = await asyncio.gather(*map(repeat, range(CONCURRENCY)))
    return sum(counts) / (time.perf_counter() - started_at)
