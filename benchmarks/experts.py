"""Speed and peak memory with experts, beside a dense model of the size that a token reads.

python benchmarks/experts.py [--backend NAME ...] [--folder DIR]
"""

import argparse
import statistics
import time
from pathlib import Path

import contenders
from behaviour import KV_CACHE_TOKENS, status_megabytes
from random_checkpoint import save_random_checkpoint

from stoker.checkpoint.config import Config
from stoker.models import describe_model

ROUNDS = 3
WORKLOADS = {"single-stream": (1, 16, 128), "prefill": (1, 1024, 1)}


def compare(backend, sparse, dense):
    flags = ["--backend", backend, "--no-speculation", "--kv-cache-tokens", str(KV_CACHE_TOKENS)]
    started_at = time.perf_counter()
    with contenders.stoker(sparse, *flags) as with_experts:
        print(f"{backend}: ready in {time.perf_counter() - started_at:.0f} s")
        with contenders.stoker(dense, *flags) as without:
            for name, workload in WORKLOADS.items():
                servers = with_experts, without
                rounds = [[s.measure(*workload)["seconds"] for s in servers] for _ in range(ROUNDS)]
                ours, theirs = (
                    max(workload) / statistics.median(t) for t in zip(*rounds, strict=True)
                )
                print(f"  {name}: {ours:.1f} against {theirs:.1f} tokens/s ({ours / theirs:.0%})")
        print(f"  peak memory: {status_megabytes(with_experts, 'VmHWM'):.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", nargs="+", default=["native", "openvino", "torch"])
    parser.add_argument("--folder", type=Path, default=Path("build/checkpoints"))
    arguments = parser.parse_args()
    folders = [arguments.folder / name for name in ("moe-2b", "moe-2b-active")]
    for folder in folders:
        if not (folder / "tokenizer_config.json").exists():
            save_random_checkpoint(folder.name, folder)
        size = sum(weight.size for weight in describe_model(Config.read(folder)).weights)
        print(f"{folder.name}: {size / 1e6:.0f} M parameters")
    for backend in arguments.backend:
        compare(backend, *folders)


if __name__ == "__main__":
    main()
