"""Stoker beside llama.cpp, OpenVINO GenAI and any running server, taking turns in one run.

python benchmarks/compare.py [MODEL] [--contenders NAME ...] [--peer NAME=URL ...] [--output FILE]
"""

import argparse
import json
import platform
import random
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from pathlib import Path

import contenders
from limits import HardwareLimit
from peers import Peers

from stoker.checkpoint.loader import locate
from stoker.utils import host

# streams, tokens in, tokens out
WORKLOADS = {
    "prefill": (1, 1024, 1),  # first, since some servers slow down once their slots hold tokens
    "single-stream": (1, 16, 128),
    "16-streams": (16, 128, 128),
}
# Each has one prompt, which is timed once. The rounds then decode after it, from the prefix cache.
LONG_WORKLOADS = {"4k": (1, 4096, 64), "shared-4k": (16, 4096, 64), "16k": (1, 16_000, 64)}
# A program, its weights, and options.
CONTENDERS = [
    *("native-int8", "native-int6", "native-int5", "native-int4", "openvino-int8", "genai-int8"),
    *("llama-q8_0", "llama-q5_k_m", "llama-q4_0", "limit"),
]
MORE_CONTENDERS = ["native-int8-u8", "native-int8-uncalibrated", "openvino-int8-f16"]
MORE_CONTENDERS += ["llama-q6_k", "llama-q4_k_m"]
# Stoker on llama.cpp's own file, with its default weights; and the limit for a file of that size.
MORE_CONTENDERS += [
    f"{program}-{quantization}"
    for program in ("native", "openvino", "limit")
    for quantization in ("q8_0", "q5_k_m", "q4_k_m", "q4_0")
]


def start(name, workloads, checkpoint, peers, threads):
    longest = max((WORKLOADS | LONG_WORKLOADS)[workload][1] for workload in workloads)
    match name.split("-"):
        case ["genai", _]:
            return contenders.openvino_genai(peers, checkpoint, threads)
        case ["llama", quantization]:
            # Its context is divided among its slots, so a long prompt needs fewer of them.
            slots = 16 if {"16-streams", "shared-4k"} & set(workloads) else 1
            flags = ["-np", slots, "-c", slots * (longest + 1024)]
            return contenders.llama_cpp(peers, checkpoint, quantization.upper(), threads, *flags)
        case ["limit", quantization]:
            size = peers.gguf(checkpoint, quantization.upper()).stat().st_size
            return nullcontext(HardwareLimit(checkpoint, peers.folder, threads, size))
        case [backend, weights, *options]:
            model, flags = checkpoint.name, ["--backend", backend, "--threads", str(threads)]
            if weights.startswith("q"):
                model = str(peers.gguf(checkpoint, weights.upper()))
            else:
                flags += ["--weights", weights]
            # Like the peers, it takes its cache at the start.
            flags += ["--kv-cache-tokens", str(max(longest + 1024, 8192)), "--no-speculation"]
            flags += ["--kv-cache-dtype", contenders.kv_cache_dtype(options)]
            flags += ["--no-calibration"] * ("uncalibrated" in options)
            return contenders.stoker(model, *flags)
    return nullcontext(HardwareLimit(checkpoint, peers.folder, threads))


def speeds(workload, timing):
    """Tokens a second."""
    streams, input_len, output_len = WORKLOADS[workload]
    counted = input_len if workload == "prefill" else streams * output_len
    return {workload: counted / timing["seconds"]}


def take_turns(running, rounds):
    for number in range(rounds):
        yield from list(running.items())[:: -1 if number % 2 else 1]


def measure_short(running, workload, rounds):
    for name, contender in take_turns(running, rounds):
        yield name, speeds(workload, contender.measure(*WORKLOADS[workload]))


def measure_long(running, workload, rounds, seed, is_new):
    streams, input_len, output_len = LONG_WORKLOADS[workload]
    servers = {name: each for name, each in running.items() if isinstance(each, contenders.Server)}
    for name, server in servers.items() if is_new else ():
        seconds = server.measure(1, input_len, 1, seed)["seconds"]
        yield name, {f"prefill {workload.removeprefix('shared-')}": input_len / seconds}
    for name, server in take_turns(servers, rounds):
        seconds = server.time_decoding(streams, input_len, output_len, seed)
        yield name, {f"decode {workload}": streams * (output_len - 1) / seconds}


def measure(running, workloads, rounds):
    """Yields a contender's name, and its speed by column."""
    for contender in running.values():
        contender.measure(2, 64, 8)  # warms it
    seed, lengths = random.getrandbits(32), set()
    for workload in workloads:
        if workload in WORKLOADS:
            yield from measure_short(running, workload, rounds)
        else:
            length = LONG_WORKLOADS[workload][1]
            yield from measure_long(running, workload, rounds, seed + length, length not in lengths)
            lengths.add(length)


def print_table(model, samples):
    columns = list(dict.fromkeys(column for row in samples.values() for column in row))
    print(f"| {model} | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, row in samples.items():
        medians = [statistics.median(row[column]) if column in row else None for column in columns]
        cells = [f"{each:.{0 if each >= 100 else 1}f}" if each else "" for each in medians]
        print(f"| {name} | {' | '.join(cells)} |")


def peer(text):
    name, _, url = text.partition("=")
    if not name or not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=URL")
    return name, contenders.Server(url.rstrip("/").removesuffix("/v1"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--contenders", nargs="*", choices=CONTENDERS + MORE_CONTENDERS, default=CONTENDERS
    )
    parser.add_argument(
        "--peer",
        type=peer,
        action="append",
        default=[],
        metavar="NAME=URL",
        help="a running server of the same model, whose /v1/completions takes token ids",
    )
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS | LONG_WORKLOADS, default=list(WORKLOADS)
    )
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/stoker-peers")
    parser.add_argument("--output", type=Path, help="write every sample to this JSON file")
    arguments = parser.parse_args()

    checkpoint = locate(arguments.model)
    checkpoint.fetch_weights()
    settings = arguments.workloads, checkpoint, Peers(arguments.peers), arguments.threads
    names = [n for n in arguments.contenders if "limit" not in n or platform.machine() == "x86_64"]
    samples = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        running = {name: stack.enter_context(start(name, *settings)) for name in names}
        running |= arguments.peer
        for name, measured in measure(running, arguments.workloads, arguments.rounds):
            for column, speed in measured.items():
                samples[name][column].append(speed)
                print(f"{column}, {name}: {speed:.1f}", file=sys.stderr)
    if "limit" in running:
        read, work = map(statistics.median, zip(*running["limit"].rates, strict=True))
        print(f"{read / 1e9:.1f} GB/s read, {work / 1e9:.0f} G multiply-adds/s")

    print_table(arguments.model, samples)
    if arguments.output:
        arguments.output.write_text(json.dumps({"version": 1, "samples": samples}, indent=1))


if __name__ == "__main__":
    main()
