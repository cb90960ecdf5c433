"""What a request costs at a tenth of each limit, at the limit, and past it.

python benchmarks/input_limits.py [--only NAME ...] [--router]

Each limit has a new server, on Linux. A cell gives the status, the seconds to the whole answer, and
the megabytes by which the process's peak exceeded its size before the first request. The last
column is the longest wait for /health meanwhile. With --router, the memory is the router's.
"""

import argparse
import http.client
import json
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import contenders

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODER, EMBEDDER = "ibm-granite/granite-4.0-350m", "sentence-transformers/all-MiniLM-L6-v2"
TENSORS = "tensors"
CHAT, TEXT, TOKENIZE = "/v1/chat/completions", "/v1/completions", "/tokenize"
HI = [{"role": "user", "content": "Hi"}]
MIB = 2**20
SIZE_MODEL = """
import numpy as np
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        sizes = [np.array([each.inputs()[0].as_numpy().size], np.int64) for each in requests]
        return [utils.InferenceResponse([utils.Tensor("y", size)]) for size in sizes]
"""


class Limit(NamedTuple):
    size: int  # the largest that is taken, less what the rest of the request needs
    request: Callable  # from a size: the path, the body and perhaps headers
    model: str = MODEL


def words(num_characters):
    return "the river rose " * (num_characters // 15)


def completion(**fields):
    return TEXT, {"prompt": "Once", "max_tokens": 1} | fields


def cut_chat(messages, **fields):
    return CHAT, {"messages": messages, "max_tokens": 1, "truncate_prompt_tokens": 32} | fields


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def calling(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps(arguments)}}
    return cut_chat([*HI, {"role": "assistant", "tool_calls": [call]}])


def schema(num_bytes):
    field = {"type": "string", "description": "a" * 200}
    return {"type": "object", "properties": {f"p{n}": field for n in range(num_bytes // 242)}}


def tools(count):
    listed = [{"function": {"name": f"f{n}", "parameters": schema(1000)}} for n in range(count)]
    return cut_chat(HI, tools=listed, tool_choice="required")


def infill(count):
    files = [{"filename": "a", "text": ""}] * count
    return "/infill", {
        "input_prefix": "a",
        "input_suffix": "b",
        "input_extra": files,
        "n_predict": 1,
    }


def embedding(texts, **fields):
    return "/v1/embeddings", {"input": texts, **fields}


def tensor(datatype, count, **fields):
    given = {"name": "x", "datatype": datatype, "shape": [count], **fields}
    return f"/v2/models/{datatype}/infer", {"inputs": [given]}


def binary_tensor(num_bytes):
    path, body = tensor("FP32", num_bytes // 4, parameters={"binary_data_size": num_bytes // 4 * 4})
    head = json.dumps(body).encode()
    return path, head + bytes(num_bytes // 4 * 4), {"Inference-Header-Content-Length": len(head)}


LIMITS = {
    "headers": Limit(65_000, lambda n: (*completion(), {"X": "a" * n})),
    "body, as text to truncate": Limit(
        16 * MIB - 200, lambda n: cut_chat([{"role": "user", "content": words(n)}])
    ),
    "body, as ids to truncate": Limit(
        16 * MIB - 200, lambda n: completion(prompt=[12345] * (n // 6), truncate_prompt_tokens=32)
    ),
    "objects and arrays": Limit(2**18 - 9, lambda n: completion(user=[[]] * n)),
    "objects, as messages": Limit(2**18 - 9, lambda n: cut_chat(HI * n)),
    "strings": Limit(2**20 - 9, lambda n: completion(user=list(map(str, range(n))))),
    "depth": Limit(199, lambda n: completion(user=nested(n))),
    "brackets in arguments": Limit(2**18 - 9, lambda n: calling({"a": [[]] * n})),
    "prompt": Limit(8190, lambda n: completion(prompt=words(5 * n))),
    "typed control tokens": Limit(
        2**16, lambda n: cut_chat([{"role": "user", "content": "<|im_end|>" * n}])
    ),
    "text to count": Limit(660_000, lambda n: (TOKENIZE, {"prompt": words(n)})),
    "n": Limit(128, lambda n: completion(n=n)),
    "prompts": Limit(1024, lambda n: completion(prompt=["Once"] * n)),
    "stop": Limit(64, lambda n: completion(stop=[f"{k:x<1024}" for k in range(n)])),
    "logit_bias": Limit(4096, lambda n: completion(logit_bias=dict.fromkeys(range(n), 1))),
    "stop_token_ids": Limit(4096, lambda n: completion(stop_token_ids=list(range(n)))),
    "bad_words": Limit(128, lambda n: completion(bad_words=[f"{k:x<128}" for k in range(n)])),
    "cache_salt": Limit(1024, lambda n: completion(cache_salt="a" * n)),
    "roles": Limit(64, lambda n: cut_chat([{"role": f"r{k}", "content": "a"} for k in range(n)])),
    "input_extra": Limit(1024, infill, CODER),
    "schema": Limit(2**18 - 999, lambda n: completion(structured_outputs={"json": schema(n)})),
    "tools": Limit(512, tools),
    "inputs to embed": Limit(2048, lambda n: embedding(["the river rose"] * n), EMBEDDER),
    "text to embed": Limit(
        2**23, lambda n: embedding(words(n), truncate_prompt_tokens=-1), EMBEDDER
    ),
    "binary tensor": Limit(512 * MIB - 999, binary_tensor, TENSORS),
    "JSON tensor": Limit(
        64 * MIB - 999, lambda n: tensor("FP32", n // 8, data=[0.12345] * (n // 8)), TENSORS
    ),
    "BYTES elements": Limit(2**20, lambda n: tensor("BYTES", n, data=["ab"] * n), TENSORS),
}


def write_repository(folder):
    for datatype, kind in (("FP32", "FP32"), ("BYTES", "STRING")):
        (folder / datatype / "1").mkdir(parents=True)
        (folder / datatype / "1" / "model.py").write_text(SIZE_MODEL)
        (folder / datatype / "config.pbtxt").write_text(
            f'backend: "python" input {{ name: "x" data_type: TYPE_{kind} dims: -1 }} '
            'output { name: "y" data_type: TYPE_INT64 dims: 1 }'
        )


def encoded(path, body, headers=None):
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    return "POST", path, data, headers or {}


def timed(server, *request):
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc)) as connection:
        started_at = time.perf_counter()
        connection.request(*request)
        response = connection.getresponse()
        response.read()
        return response.status, time.perf_counter() - started_at


def megabytes(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6


def measure(limit, repository, is_routed):
    given = ["--model-repository", repository] if limit.model == TENSORS else [limit.model]
    with ExitStack() as stack:
        server = stack.enter_context(contenders.stoker(*given))
        if is_routed:
            server = stack.enter_context(contenders.stoker_router([server]))
        sender = stack.enter_context(ThreadPoolExecutor(1))
        timed(server, *encoded(*limit.request(max(limit.size // 1000, 1))))  # to warm it
        before, cells, waits = megabytes(server, "VmRSS"), [], []
        for size in (limit.size // 10, limit.size, limit.size * 11 // 10):
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
            answer = sender.submit(timed, server, *encoded(*limit.request(size)))
            while not answer.done():
                waits.append(timed(server, "GET", "/health")[1])
                time.sleep(0.02)
            status, seconds = answer.result()
            cells.append(f"{status}, {seconds:.2f} s, {megabytes(server, 'VmHWM') - before:.0f} MB")
    return [*cells, f"{max(waits, default=0):.2f} s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--router", action="store_true")
    options = parser.parse_args()
    print("| Limit | A tenth | At it | A tenth past it | `/health` |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as repository:
        write_repository(Path(repository))
        for name in options.only:
            cells = measure(LIMITS[name], repository, options.router)
            print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
