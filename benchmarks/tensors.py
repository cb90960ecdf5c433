"""Tensor serving against Triton, MLServer and the bare runtime, and its peak memory.

    python benchmarks/tensors.py [triton] [mlserver] [onnx] [memory]

It installs the peers, and checks each server's values before it times them. Contenders take turns
in each round. It needs Python 3.11 on x86-64 Linux, and the `test` extra.
"""

import argparse
import json
import re
import runpy
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import tensor_servers as servers
import triton_install
from tensor_clients import CONCURRENCY, equal_client, infer, perf_analyzer

from stoker.backends.openvino.runtime import ov
from stoker.utils import host

EXAMPLES = Path(__file__).parents[1] / "examples"
PROTOCOLS = ("http", "grpc")
ADDENDS = {f"INPUT{n}": np.random.default_rng(n).random((1, 16), np.float32) for n in range(2)}
NUM_TOKENS = 128
LARGE_BYTES = 64 * 2**20

ECHO_CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""
ECHO_MODEL = """import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        arrays = [pb.get_input_tensor_by_name(each, "x").as_numpy() for each in requests]
        return [pb.InferenceResponse([pb.Tensor("y", array)]) for array in arrays]
"""


def against_triton(options, folder):
    programs, repository = triton_install.install(options.peers), EXAMPLES / "repository"
    with servers.stoker(repository) as ours, servers.triton(programs, repository) as theirs:
        for protocol in PROTOCOLS:
            runs = {}
            for name, server in {"Stoker": ours, "Triton": theirs}.items():
                check_add_sub(server, protocol, "add_sub", binary=True)
                runs[name] = partial(perf_analyzer, programs, server, protocol, "add_sub")
            compare(f"add_sub, perf_analyzer, {protocol}", runs, options)


def against_mlserver(options, folder):
    with (
        servers.stoker(EXAMPLES / "repository") as ours,
        servers.mlserver(options.peers, folder) as theirs,
    ):
        contenders = {
            "Stoker": (ours, "add_sub"),
            "MLServer": (theirs, "add_sub"),
            "MLServer, batching": (theirs, "add_sub_batched"),
        }
        for protocol in PROTOCOLS:
            runs = {}
            for name, (server, model) in contenders.items():
                check_add_sub(server, protocol, model, binary=False)
                runs[name] = partial(equal_client, server, protocol, model, ADDENDS)
            compare(f"add_sub, equal client, {protocol}", runs, options)


def check_add_sub(server, protocol, model, binary):
    first, second = ADDENDS.values()
    outputs = infer(server, protocol, model, ADDENDS, ["OUTPUT0", "OUTPUT1"], binary)
    np.testing.assert_array_equal(outputs, [first + second, first - second])


def against_the_runtime(options, folder):
    programs = triton_install.install(options.peers)
    onnx_file = runpy.run_path(EXAMPLES / "minilm.py")["make_repository"](folder / "models")
    ids = np.random.default_rng(0).integers(1000, 30000, (1, NUM_TOKENS))
    tokens = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    data = {
        name: {"content": row[0].tolist(), "shape": [NUM_TOKENS]} for name, row in tokens.items()
    }
    (folder / "tokens.json").write_text(json.dumps({"data": [data]}))
    flags = ["--input-data", folder / "tokens.json"]
    flags += [part for name in tokens for part in ("--shape", f"{name}:{NUM_TOKENS}")]

    threads = host.usable_cores()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(onnx_file, settings)
    (expected,) = session.run(None, tokens)
    core = ov.Core()
    properties = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(onnx_file, "CPU", properties).create_infer_request()
    np.testing.assert_allclose(request.infer(tokens)[0], expected, atol=1e-4)

    with servers.stoker(folder / "models") as server:

        def served(protocol, seconds):
            return perf_analyzer(programs, server, protocol, "minilm", seconds, *flags)

        for protocol in PROTOCOLS:
            (states,) = infer(server, protocol, "minilm", tokens, ["last_hidden_state"])
            np.testing.assert_allclose(states, expected, atol=1e-4)
        runs = {f"Stoker, {protocol}": partial(served, protocol) for protocol in PROTOCOLS}
        runtimes = {"OpenVINO": request.infer, "ONNX Runtime": partial(session.run, None)}
        for name, run in runtimes.items():
            for rows in (1, CONCURRENCY):
                runs[f"{name}, batches of {rows}"] = partial(in_process, run, tokens, rows)
        compare(f"all-MiniLM-L6-v2, {NUM_TOKENS} tokens", runs, options)


def in_process(run, tokens, rows, seconds):
    batch = {name: row.repeat(rows, axis=0) for name, row in tokens.items()}
    run(batch)
    count, started_at = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started_at) < seconds:
        run(batch)
        count += rows
    return count / elapsed


def compare(title, runs, options):
    rates = {name: [] for name in runs}
    for number in range(options.rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            rates[name].append(runs[name](options.seconds))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    best_peer = max(rate for name, rate in medians.items() if not name.startswith("Stoker"))
    print(f"\n{title}: requests a second, the range of the rounds, and against the best peer")
    for name, each in rates.items():
        spread = f"{min(each):.1f} to {max(each):.1f}"
        print(f"  {name:28}{medians[name]:9.1f}  {spread:20}{medians[name] / best_peer:5.2f}x")


def memory(options, folder):
    (folder / "echo/1").mkdir(parents=True)
    (folder / "echo/config.pbtxt").write_text(ECHO_CONFIG)
    (folder / "echo/1/model.py").write_text(ECHO_MODEL)
    kinds = {"function": servers.stoker_function, "Python model": partial(servers.stoker, folder)}
    print("\nCopies of a 64 MiB tensor that is echoed: most at once, and each process's own peak")
    for kind, start in kinds.items():
        for protocol in PROTOCOLS:
            with start() as server:  # a new one, which holds no memory that it could use again
                together, apart = peak_copies(server, protocol, options.rounds)
            peaks = " + ".join(f"{each:.2f}" for each in apart)
            print(f"  {kind:14}{protocol:6}{together:5.2f}   {peaks}")


def peak_copies(server, protocol, rounds):
    """Growth in resident memory. The sum is sampled, and each peak is the kernel's own record."""
    tensor = np.arange(LARGE_BYTES // 4, dtype=np.float32)
    infer(server, protocol, "echo", {"x": tensor[:4]}, ["y"])
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children(recursive=True)]
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the record
    idle = [process.memory_info().rss for process in processes]
    totals, is_done = [], threading.Event()

    def sample():
        while not is_done.wait(0.0005):
            totals.append(sum(process.memory_info().rss for process in processes))

    with ExitStack() as stack:
        (sampler := threading.Thread(target=sample)).start()
        stack.callback(sampler.join)
        stack.callback(is_done.set)
        for _ in range(rounds):
            (echo,) = infer(server, protocol, "echo", {"x": tensor}, ["y"])
            assert np.array_equal(echo, tensor)
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    peaks = [int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 for status in statuses]
    apart = [(peak - before) / LARGE_BYTES for peak, before in zip(peaks, idle, strict=True)]
    return max((max(totals) - sum(idle)) / LARGE_BYTES, *apart), apart


PARTS = {
    "triton": against_triton,
    "mlserver": against_mlserver,
    "onnx": against_the_runtime,
    "memory": memory,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each turn")
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/stoker-peers")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}; there are {', '.join(PARTS)}")
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](options, Path(folder))


if __name__ == "__main__":
    main()
