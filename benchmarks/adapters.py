"""Sixteen streams over four LoRA adapters, and on a server with none, taking turns in one run.

python benchmarks/adapters.py [MODEL] [--backend NAME] [--rank N]
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import contenders
import numpy as np
from compare import WORKLOADS, take_turns
from safetensors.numpy import save_file

from stoker.checkpoint.loader import locate
from stoker.checkpoint.weights import Role
from stoker.models import describe_model
from stoker.tools.bench.load import run_load
from stoker.tools.bench.workload import Workload

ADAPTERS = ["first", "second", "third", "fourth"]
PROJECTIONS = Role.QKV, Role.OUTPUT, Role.GATE_UP, Role.DOWN


def save_random_adapter(folder, model, rank, seed):
    """It changes every projection, as PEFT's `all-linear` does."""
    rng, tensors = np.random.default_rng(seed), {}
    for weight in model.weights:
        if weight.role in PROJECTIONS and not weight.is_expert:
            stem, (outputs, inputs) = weight.name.removesuffix(".weight"), weight.shape
            for half, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = rng.normal(0, 0.01, shape).astype(np.float32)
                tensors[f"base_model.model.{stem}.lora_{half}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))


async def tokens_per_second(server, names, streams, input_len, output_len):
    share = streams // len(names)
    workload, started_at = Workload(share, share, input_len, output_len), time.perf_counter()
    runs = await asyncio.gather(*(run_load(server.url, workload, name, None) for name in names))
    timings = [timing for run in runs for timing in run.timings]
    if any(timing.error or timing.output_tokens != output_len for timing in timings):
        raise RuntimeError(f"{server.url} did not do the work: {timings}")
    return streams * output_len / (time.perf_counter() - started_at)


def main():
    streams, _, tokens = WORKLOADS["16-streams"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=tokens, help="in, and out")
    parser.add_argument("--rounds", type=int, default=5, help="the median is reported")
    arguments = parser.parse_args()

    model = describe_model(locate(arguments.model).config)
    flags = ["--backend", arguments.backend, "--kv-cache-tokens", "8192", "--no-speculation"]
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as root:
        for seed, name in enumerate(ADAPTERS):
            save_random_adapter(Path(root, name), model, arguments.rank, seed)
        modules = ["--lora-modules", *(f"{name}={root}/{name}" for name in ADAPTERS)]
        with (
            contenders.stoker(arguments.model, *flags) as base,
            contenders.stoker(arguments.model, *flags, *modules) as adapted,
        ):
            running = {"base": (base, [None] * len(ADAPTERS)), "adapters": (adapted, ADAPTERS)}
            for each in running.values():
                asyncio.run(tokens_per_second(*each, len(ADAPTERS), 8, 4))  # warms it
            for name, each in take_turns(running, arguments.rounds):
                load = tokens_per_second(*each, streams, arguments.tokens, arguments.tokens)
                samples[name].append(asyncio.run(load))
    for name, speeds in samples.items():
        print(f"{name}: {', '.join(f'{speed:.1f}' for speed in speeds)} tokens a second")
    base, adapted = map(statistics.median, samples.values())
    print(f"Adapters keep {adapted / base:.0%} of the base model's speed")


if __name__ == "__main__":
    main()
