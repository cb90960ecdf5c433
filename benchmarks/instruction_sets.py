"""Steps of the native back end on each SIMD instruction set of this CPU, taking turns in process.

python benchmarks/instruction_sets.py [MODEL] [--sets NAME ...] [--tokens COUNT ...]

The first set is the default, so on a new CPU this shows whether that is the fastest.
"""

import argparse
import statistics
import time

from stoker.backends.base import Chunk, PerGroup, StepBatch
from stoker.backends.native import _kernels
from stoker.backends.native.backend import NativeBackend
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.models import describe_model
from stoker.utils import host


def load(checkpoint, weights, instruction_set, most_tokens, threads):
    config = EngineConfig(
        model=checkpoint.name, weights=weights, max_num_batched_tokens=most_tokens
    )
    model = describe_model(checkpoint.config)
    backend = NativeBackend(config, checkpoint, model, most_tokens, threads, instruction_set)
    count = -(-most_tokens // backend.block_size)
    backend.allocate_cache(PerGroup(count, count * bool(backend.block_bytes.window), 1))
    return backend


def step_seconds(backend, num_tokens):
    """For the start of one prompt."""
    blocks = range(-(-num_tokens // backend.block_size))
    batch = StepBatch.from_chunks([Chunk(list(range(num_tokens)), 0, blocks, 1)])
    started_at = time.perf_counter()
    backend.forward(batch)
    return time.perf_counter() - started_at


def main():
    usable = _kernels.instruction_sets()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--sets", nargs="+", choices=usable, default=usable[:-1] or usable)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 16, 64, 256])
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--rounds", type=int, default=9, help="the median is reported")
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    arguments = parser.parse_args()

    checkpoint = locate(arguments.model)
    checkpoint.fetch_weights()
    backends = {
        name: load(checkpoint, arguments.weights, name, max(arguments.tokens), arguments.threads)
        for name in arguments.sets
    }
    print(f"| Tokens in the step | {' | '.join(backends)} |\n|---|{'---|' * len(backends)}")
    for count in arguments.tokens:
        rounds = [
            [step_seconds(backend, count) for backend in backends.values()]
            for _ in range(1 + arguments.rounds)  # the first one warms them
        ]
        speeds = [count / statistics.median(each) for each in zip(*rounds[1:], strict=True)]
        print(f"| {count} | {' | '.join(f'{speed:,.0f}' for speed in speeds)} |", flush=True)


if __name__ == "__main__":
    main()
