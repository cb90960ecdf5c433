"""`stoker run-batch`, killed twice, beside the engine's own throughput on the same chats.

python benchmarks/batch.py [MODEL] [--rows 2000] [--max-tokens 16]

The engine's figure is one call of `LLM.chat`, with the chats in the best order for its cache. The
batch's input has them shuffled. A batch's seconds run from its first row to its SIGKILL or its
exit, so they include the work that a kill loses, and the final sort. Loading the model is in
neither figure; the last line adds the batch's starts.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from stoker import LLM, SamplingParams

ROWS_PER_DOCUMENT = 20
DOCUMENT_WORDS = 60


class Run(NamedTuple):
    starting: float  # seconds, as is the next
    running: float
    lines: list[bytes]  # the whole ones in the output afterwards


def make_chats(count):
    words = (Path(__file__).parent / "texts/prose.txt").read_text().split()
    rng, chats = random.Random(0), []
    for number in range(count):
        if number % ROWS_PER_DOCUMENT == 0:
            start = rng.randrange(len(words) - DOCUMENT_WORDS)
            document = f"Text {number}: {' '.join(words[start : start + DOCUMENT_WORDS])}"
        question = f"Explain {' '.join(rng.sample(words, 2))}"
        chats.append(
            [{"role": "system", "content": document}, {"role": "user", "content": question}]
        )
    return chats


def run_batch(command, output, kill_at):
    """Kills it once the output has `kill_at` rows, unless that is None."""
    started_at = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = ""
        while not (line := process.stderr.readline()).endswith(" rows\n"):  # Running N rows
            log += line
            assert line, f"it ran no row; kills need more --rows\n{log}"
        running_at = time.perf_counter()
        if kill_at is not None:
            with output.open("rb") as rows:
                count = 0
                while (count := count + rows.read().count(b"\n")) < kill_at:
                    assert process.poll() is None, log + process.stderr.read()
                    time.sleep(0.05)
            process.kill()
        log += process.stderr.read()
    ended_at = time.perf_counter()
    assert process.returncode == (0 if kill_at is None else -signal.SIGKILL), log
    return Run(
        running_at - started_at, ended_at - running_at, output.read_bytes().split(b"\n")[:-1]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--max-tokens", type=int, default=16)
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

    *killed, last = runs
    rows = list(map(json.loads, last.lines))
    assert [row["custom_id"] for row in rows] == list(map(str, order))
    # A line has a random request_id, so one that was run again would differ.
    assert all(set(run.lines) < set(last.lines) for run in killed)
    bodies = [row["response"]["body"] for row in rows]
    num_same = sum(
        expected[at].outputs[0].text == body["choices"][0]["message"]["content"]
        for at, body in zip(order, bodies, strict=True)
    )
    usages = [body["usage"] for body in bodies]
    num_out = sum(usage["completion_tokens"] for usage in usages)
    assert num_out == sum(len(each.outputs[0].token_ids) for each in expected)
    num_in = sum(usage["prompt_tokens"] for usage in usages)
    num_cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    engine_cached = sum(each.num_cached_tokens for each in expected)

    print(f"{len(rows)} rows, each exactly once; {num_same} have the engine's text")
    print(f"Killed after these rows: {[len(run.lines) for run in killed]}")
    print(f"Of {num_in} prompt tokens, {num_cached} were cached; in the engine, {engine_cached}\n")
    print("| | Seconds | Rows/s | Output tokens/s | Of the engine's |\n|---|---|---|---|---|")
    running, starting = sum(run.running for run in runs), sum(run.starting for run in runs)
    for name, seconds in (
        ("The engine", engine_seconds),
        (f"run-batch, killed {kills} times", running),
        (f"The same, with its {len(runs)} starts", running + starting),
    ):
        rates = f"{len(rows) / seconds:.1f} | {num_out / seconds:.0f}"
        print(f"| {name} | {seconds:.1f} | {rates} | {engine_seconds / seconds:.0%} |")


if __name__ == "__main__":
    main()
