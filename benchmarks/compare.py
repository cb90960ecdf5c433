"""Stoker beside llama.cpp and OpenVINO GenAI, taking turns in one run.

python benchmarks/compare.py [MODEL] [--chart docs/images/speed.svg]
"""

import argparse
import json
import platform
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
    "single-stream": (1, 16, 128),
    "16-streams": (16, 128, 128),
    "prefill": (1, 1024, 1),
    "long": (1, 4096, 64),
}
CONTENDERS = {
    "native-int8": "Stoker native, int8",
    "openvino-int8": "Stoker OpenVINO, int8",
    "genai": "OpenVINO GenAI, int8",
    "llama-q8": "llama.cpp, Q8_0",
    "native-int4": "Stoker native, int4",
    "llama-q4": "llama.cpp, Q4_0",
    "limit": "Hardware limit, 8-bit",
}


def start(name, workload, checkpoint, peers, threads):
    match name.split("-"):
        case ["genai"]:
            return contenders.openvino_genai(peers, checkpoint, threads)
        case ["llama", bits]:
            # Its context is divided among its slots, so a long prompt needs fewer of them.
            slots, context = (1, 8192) if workload == "long" else (16, 16 * 2048)
            quantization = f"{bits.upper()}_0"
            return contenders.llama_cpp(peers, checkpoint, quantization, threads, slots, context)
        case [backend, weights]:
            flags = ["--backend", backend, "--weights", weights, "--threads", str(threads)]
            # Like the peers, it takes its cache at the start.
            flags += ["--kv-cache-tokens", "8192", "--no-speculation"]
            return contenders.stoker(checkpoint.name, *flags)
    return nullcontext(HardwareLimit(checkpoint, peers.folder, threads))


def speeds(workload, timing):
    """Tokens a second."""
    streams, input_len, output_len = WORKLOADS[workload]
    if workload == "prefill":
        return {"prefill": input_len / timing["seconds"]}
    if workload == "long":
        decode = (output_len - 1) / (timing["seconds"] - timing["ttft"])
        return {"prefill 4k": input_len / timing["ttft"], "decode 4k": decode}
    return {workload: streams * output_len / timing["seconds"]}


def run_rounds(running, workloads, rounds, samples):
    for contender in running.values():
        contender.measure(2, 64, 8)  # warms it
    for workload in workloads:
        for number in range(rounds):
            for name in list(running)[:: -1 if number % 2 else 1]:
                measured = speeds(workload, running[name].measure(*WORKLOADS[workload]))
                for column, speed in measured.items():
                    samples[CONTENDERS[name]][column].append(speed)
                    print(f"{column}, {name}: {speed:.1f}", file=sys.stderr)


def print_table(model, samples):
    columns = list(next(iter(samples.values())))
    print(f"| {model} | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for label, row in samples.items():
        cells = [f"{statistics.median(v):.{0 if min(v) >= 100 else 1}f}" for v in row.values()]
        print(f"| {label} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/stoker-peers")
    parser.add_argument("--chart", type=Path, help="draw the results into this SVG or PNG file")
    parser.add_argument("--output", type=Path, help="write every sample to this JSON file")
    arguments = parser.parse_args()

    checkpoint = locate(arguments.model)
    checkpoint.fetch_weights()
    peers = Peers(arguments.peers)
    names = [n for n in arguments.contenders if n != "limit" or platform.machine() == "x86_64"]
    samples = {CONTENDERS[name]: defaultdict(list) for name in names}
    short = [workload for workload in arguments.workloads if workload != "long"]
    for workloads in filter(None, [short, ["long"] * ("long" in arguments.workloads)]):
        with ExitStack() as stack:
            running = {
                name: stack.enter_context(
                    start(name, workloads[0], checkpoint, peers, arguments.threads)
                )
                for name in names
            }
            run_rounds(running, workloads, arguments.rounds, samples)
            if "limit" in running:
                read, work = map(statistics.median, zip(*running["limit"].rates, strict=True))
                print(f"{read / 1e9:.1f} GB/s read, {work / 1e9:.0f} G multiply-adds/s")

    print_table(arguments.model, samples)
    if arguments.output:
        arguments.output.write_text(json.dumps({"version": 1, "samples": samples}, indent=1))
    if arguments.chart:
        from chart import draw_chart

        samples.pop(CONTENDERS["limit"], None)
        title = f"{Path(arguments.model).name} on {arguments.threads} cores, tokens a second"
        draw_chart(samples, title, arguments.chart)


if __name__ == "__main__":
    main()
