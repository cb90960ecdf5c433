"""A model with and without a draft model, on Stoker and on llama.cpp, taking turns in one run.

python benchmarks/drafts.py [MODEL] [DRAFT] [--no-llama]
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import contenders
from compare import WORKLOADS, print_table, speeds, take_turns
from peers import Peers

from stoker.checkpoint.loader import locate
from stoker.utils import host

# A round takes the next of each kind, so no answer has been seen before.
QUESTIONS = {
    "prose": [
        "Describe a market town on the morning after a flood.",
        "What should someone think about before moving abroad for work?",
        "Why do some languages have grammatical gender?",
    ],
    "code": [
        "Write a Python function that merges overlapping intervals, with a docstring and tests.",
        "Write a JavaScript class for a rate limiter that uses a token bucket.",
        "Write a C function that reverses the words of a string in place.",
    ],
}


def answer(server, question, temperature, max_tokens):
    """Its text, and tokens a second with the prompt's time included."""
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": max_tokens}
    body |= {"temperature": temperature, "top_k": 40, "top_p": 0.95, "min_p": 0, "seed": 1}
    started_at = time.perf_counter()
    reply = server.post("/v1/chat/completions", **body)
    seconds = time.perf_counter() - started_at
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"] / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("draft", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--batch-rounds", type=int, default=2, help="of 16 streams, on Stoker")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--no-llama", action="store_true")
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/stoker-peers")
    arguments = parser.parse_args()

    cache = ["--kv-cache-tokens", "4608"]
    starting = {
        "Stoker": contenders.stoker(arguments.model, *cache),
        "Stoker with the draft": contenders.stoker(
            arguments.model, *cache, "--draft-model", arguments.draft
        ),
    }
    samples = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        ours = {name: stack.enter_context(server) for name, server in starting.items()}
        running = dict(ours)
        if not arguments.no_llama:
            peers, threads = Peers(arguments.peers), host.usable_cores()
            common = peers, locate(arguments.model), "Q8_0", threads, "-np", 1, "-c", 1024
            drafting = ["-md", peers.gguf(locate(arguments.draft), "Q4_0"), "-td", threads]
            drafting += ["--spec-type", "draft-simple"]
            for name, flags in {"llama.cpp": [], "llama.cpp with the draft": drafting}.items():
                running[name] = stack.enter_context(contenders.llama_cpp(*common, *flags))
        for server in running.values():
            answer(server, "Who are you?", 0, 16)  # warms it

        for kind, questions in QUESTIONS.items():
            for temperature in (0, 0.7):
                texts, column = defaultdict(list), f"{kind} at {temperature}"
                for name, server in take_turns(running, arguments.rounds):
                    question = questions[len(texts[name])]
                    text, speed = answer(server, question, temperature, arguments.max_tokens)
                    texts[name].append(text)
                    samples[name][column].append(speed)
                    print(f"{column}, {name}: {speed:.1f}", file=sys.stderr)
                assert texts["Stoker"] == texts["Stoker with the draft"]
        for name, server in take_turns(ours, arguments.batch_rounds):
            timing = server.measure(*WORKLOADS["16-streams"])
            samples[name]["16-streams"] += speeds("16-streams", timing).values()

    print_table(arguments.model, samples)
    for column, plain in samples["Stoker"].items():
        gains = [
            b / a for a, b in zip(plain, samples["Stoker with the draft"][column], strict=True)
        ]
        print(f"{column}: {statistics.median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f})")


if __name__ == "__main__":
    main()
