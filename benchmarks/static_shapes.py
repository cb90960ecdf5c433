"""The torch back end: warm-up, compilations under traffic, speed, and fitted buckets.

python benchmarks/static_shapes.py warmup [--device cpu] [--model MODEL] [--chart FILE]
python benchmarks/static_shapes.py speed [--device cpu] [--model MODEL]
python benchmarks/static_shapes.py fit TRACE
"""

import argparse
import random
import re
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import contenders
import numpy as np

from stoker.backends.bucketing import fitting, ranges
from stoker.tools.simulate.traffic import read_trace
from stoker.utils import host

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONTEXT, SEQUENCES, CACHE_TOKENS = 512, 4, 800  # a cache small enough to force evictions
NUM_REQUESTS = 500
WORKLOADS = {"single-stream": (1, 16, 128), "16-streams": (16, 128, 128)}  # streams, in, out


def metrics(server):
    page = urllib.request.urlopen(f"{server.url}/metrics").read().decode()
    pairs = re.findall(r"^(?:vllm:|stoker_)(\w+)_total\{\S* (\S+)$", page, re.MULTILINE)
    return {name: float(value) for name, value in pairs}


def mixed_traffic(server, count):
    """Seconds to each first token, of prompts that share prefixes and repeat themselves."""
    rng = random.Random(0)
    stems = [[rng.randrange(1000, 30_000) for _ in range(CONTEXT)] for _ in range(2)]
    bodies = []
    for _ in range(count):
        length = rng.choices(
            [CONTEXT - 1, rng.randrange(1, 60), rng.randrange(1, 400)], [1, 30, 19]
        )[0]
        own, token = rng.randrange(1, 40), rng.randrange(1000, 30_000)
        prompt = (rng.choice(stems)[: max(length - own, 0)] + [token] * own)[:length]
        repeats = {"logit_bias": {token: 100}} if rng.random() < 0.3 else {}
        bodies.append(
            {"prompt": prompt, "max_tokens": min(rng.randrange(1, 12), CONTEXT - length), **repeats}
        )
    with ThreadPoolExecutor(SEQUENCES) as pool:
        return list(pool.map(lambda body: server.time_first_token(**body), bodies))


def warmup(arguments):
    flags = ["--static-shapes", "--device", arguments.device, "--max-model-len", str(CONTEXT)]
    flags += ["--max-num-seqs", str(SEQUENCES), "--kv-cache-tokens", str(CACHE_TOKENS)]
    latencies = {}
    with tempfile.TemporaryDirectory() as kept, tempfile.TemporaryDirectory() as empty:
        for label, more, has_traffic in [
            ("First start", ["--cache-dir", kept], False),
            ("With warm-up", ["--cache-dir", kept], True),
            ("Without warm-up", ["--cache-dir", empty, "--skip-warmup"], True),
        ]:
            started_at = time.perf_counter()
            with contenders.stoker(arguments.model or SMALL_MODEL, *flags, *more) as server:
                seconds, before = time.perf_counter() - started_at, metrics(server)["compilations"]
                print(f"{label}: ready in {seconds:.0f} s, after {before:.0f} compilations")
                if has_traffic:
                    latencies[label] = times = mixed_traffic(server, NUM_REQUESTS)
                    totals = metrics(server)
                    totals["compilations"] -= before
                    p50, p99 = np.percentile(times, [50, 99])
                    print(f"  TTFT p50 {p50:.2f} s, p99 {p99:.2f} s; under traffic: {totals}")
    if arguments.chart:
        draw_latencies(latencies, arguments.chart)


def draw_latencies(latencies, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stoker", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7, 2.8), layout="constrained")
    ranks = np.linspace(0, 100, 201)
    for label, times in latencies.items():
        p99 = np.percentile(times, 99)
        axes.plot(ranks, np.percentile(times, ranks), label=f"{label}: p99 {p99:.1f} s")
    axes.set(yscale="log", xlabel="Percentile of requests", ylabel="Time to first token (s)")
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def speed(arguments):
    """Stoker through HTTP, and transformers in process, with the same sampling."""
    import torch
    import transformers

    dtype = "float32" if arguments.device == "cpu" else "bfloat16"
    torch.set_num_threads(host.usable_cores())
    source = arguments.model or SPEED_MODEL
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    model.to(arguments.device)

    def generate(streams, input_len, length):
        prompts = torch.randint(1000, 30_000, (streams, input_len), device=arguments.device)
        sampling = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95}
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        started_at = time.perf_counter()
        model.generate(
            prompts, attention_mask=torch.ones_like(prompts), **sampling, **lengths
        ).cpu()
        return time.perf_counter() - started_at

    flags = ["--device", arguments.device, "--dtype", dtype, "--kv-cache-tokens", "8192"]
    with contenders.stoker(source, *flags, "--no-speculation") as server:
        for workload, (streams, input_len, output_len) in WORKLOADS.items():
            generate(streams, input_len, 2)
            seconds = {"Stoker": [], "transformers": []}
            for _ in range(arguments.rounds):
                seconds["Stoker"].append(server.measure(streams, input_len, output_len)["seconds"])
                seconds["transformers"].append(generate(streams, input_len, output_len))
            for name, times in seconds.items():
                speeds = np.round(streams * output_len / np.array(times), 1)
                print(f"{workload}, {name}: {np.median(speeds):.1f} tokens/s, from {speeds}")


def fit(arguments):
    """Sizes from the first half of the trace, judged on the second. Both sets have the same top."""
    lengths = [request.input_length for request in read_trace(arguments.trace)]
    halves = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
    for label, top in (("Whole", max(lengths)), ("Chunks of 8192", 8192), ("Chunks of 2048", 2048)):
        seen, unseen = (fitting.chunk_lengths(half, top) for half in halves)
        fitted = fitting.padding(fitting.fit_sizes(seen, 8, top), unseen) / sum(unseen)
        print(f"{label}: fitted sizes add {fitted:.1%}")
        # From Gaudi's default minimum, and from the shortest that was seen.
        for lowest in sorted({128, max(min(seen), 128)}):
            sizes = ranges.exponential(lowest, 128, top, 8)
            waste = fitting.padding(sizes, unseen) / sum(unseen)
            ratio = fitted / waste
            print(f"  {len(sizes)} exponential from {lowest} add {waste:.1%}: ratio {ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["warmup", "speed", "fit"])
    parser.add_argument("trace", type=Path, nargs="?")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    parsed = parser.parse_args()
    {"warmup": warmup, "speed": speed, "fit": fit}[parsed.part](parsed)
