"""`stoker run-batch`, killed twice, beside the engine's own throughput on the same chats.

python benchmarks/batch.py [MODEL] [--rows 2000] [--max-tokens 32]

The engine's figure is one call of `LLM.chat`, with the chats in the best order for its cache. The
batch's input has them shuffled. A batch's seconds run from its first row to its kill or its exit,
so they include the work that a kill loses; the model's three starts are shown apart.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stoker import LLM, SamplingParams

ROWS_PER_DOCUMENT = 20
DOCUMENT_WORDS = 100


def make_chats(count):
    words = (Path(__file__).parent / "texts/prose.txt").read_text().split()
    rng, chats = random.Random(0), []
    for number in range(count):
        if number % ROWS_PER_DOCUMENT == 0:
            start = rng.randrange(len(words) - DOCUMENT_WORDS)
            document = f"Text {number}: {' '.join(words[start : start + DOCUMENT_WORDS])}"
        question = f"Question {number}: what does it say about {rng.choice(words)}?"
        chats.append(
            [{"role": "system", "content": document}, {"role": "user", "content": question}]
        )
    return chats


def run_batch(command, output, kill_at):
    """Returns the seconds until its first row began, and from then on."""
    started_at = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = ""
        while " INFO Running " not in (line := process.stderr.readline()):
            log += line
            if not line:
                assert process.wait() == 0, log  # the last kill came after the last row
                return time.perf_counter() - started_at, 0
        running_at = time.perf_counter()
        if kill_at is not None:
            with output.open("rb") as rows:
                while kill_at > 0 and process.poll() is None:
                    kill_at -= rows.read().count(b"\n")
                    time.sleep(0.05)
            process.kill()
        log += process.stderr.read()
    assert kill_at is not None or process.returncode == 0, log
    return running_at - started_at, time.perf_counter() - running_at


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--kills", type=int, default=2)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    chats, kills = make_chats(arguments.rows), arguments.kills
    settings = {"max_tokens": arguments.max_tokens, "temperature": 0, "ignore_eos": True}

    with LLM(arguments.model, threads=arguments.threads) as llm:
        started_at = time.perf_counter()
        expected = llm.chat(chats, SamplingParams(**settings), use_tqdm=False)
        engine_seconds = time.perf_counter() - started_at

    order = random.Random(0).sample(range(len(chats)), len(chats))
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for at in order:
                row = {"custom_id": str(at), "method": "POST", "url": "/v1/chat/completions"}
                print(json.dumps(row | {"body": {"messages": chats[at], **settings}}), file=file)
        command = [sys.executable, "-m", "stoker", "run-batch", "--model", arguments.model]
        command += ["-i", source, "-o", output]
        command += ["--threads", str(arguments.threads)] if arguments.threads else []
        stops = [len(chats) * (number + 1) // (kills + 1) for number in range(kills)]
        runs = [run_batch(command, output, kill_at) for kill_at in (*stops, None)]
        rows = [json.loads(line) for line in output.read_bytes().splitlines()]

    assert [row["custom_id"] for row in rows] == list(map(str, order))
    texts = [row["response"]["body"]["choices"][0]["message"]["content"] for row in rows]
    num_same = sum(
        expected[at].outputs[0].text == text for at, text in zip(order, texts, strict=True)
    )
    starting, running = map(sum, zip(*runs, strict=True))
    print(f"{len(rows)} rows, each exactly once; {num_same} have the engine's text\n")
    print("| | Seconds | Output tokens/s | Of the engine's |\n|---|---|---|---|")
    for name, seconds in (
        ("The engine", engine_seconds),
        (f"run-batch, killed {kills} times", running),
        ("The same, with its starts", running + starting),
    ):
        rate = len(rows) * arguments.max_tokens / seconds
        print(f"| {name} | {seconds:.1f} | {rate:.0f} | {engine_seconds / seconds:.0%} |")


if __name__ == "__main__":
    main()
