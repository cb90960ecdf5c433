"""Seconds from the command to the first token, at a first and at a later start, beside llama.cpp.

python benchmarks/start_up.py [MODEL] [--no-llama] [--peer NAME=COMMAND ...]
"""

import argparse
import os
import shlex
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import contenders
from compare import print_table
from peers import Peers

from stoker.checkpoint.loader import locate
from stoker.utils import host


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--no-llama", action="store_true")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="another server of the model, which is also given --host and --port",
    )
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/stoker-peers")
    arguments = parser.parse_args()
    checkpoint = locate(arguments.model)
    checkpoint.fetch_weights()

    samples = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(dir=Path.home()) as parent:  # /tmp may be in memory
        cache = Path(parent, "cache")
        for _ in range(arguments.rounds):
            shutil.rmtree(cache, ignore_errors=True)
            starting = {
                name: contenders.stoker(arguments.model, "--cache-dir", cache)
                for name in ("Stoker, first start", "Stoker, second start")
            }
            if not arguments.no_llama:
                settings = Peers(arguments.peers), checkpoint, "Q8_0", host.usable_cores()
                starting["llama.cpp"] = contenders.llama_cpp(*settings)
            for name, _, command in (each.partition("=") for each in arguments.peer):
                starting[name] = contenders.server(*shlex.split(command))
            for name, each in starting.items():
                os.sync()  # or the last one's writing would slow this one
                started_at = time.perf_counter()
                with each as server:
                    server.post("/v1/completions", prompt="Hello", max_tokens=1)
                    samples[name]["seconds"].append(time.perf_counter() - started_at)
    print_table(arguments.model, samples)


if __name__ == "__main__":
    main()
