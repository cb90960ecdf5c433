"""Embedding and reranking through HTTP, against sentence-transformers in process.

    pip install sentence-transformers
    python benchmarks/embeddings.py [--rounds N] [--task embed|rerank] [flags for stoker serve]

Each round has fresh texts, and the contenders take turns on them. The answers are compared too.
"""

import argparse
import base64
import json
import re
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations
from pydoc_data.topics import topics

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
PER_REQUEST, NUM_CLIENTS = 32, 4
WORDS = re.findall(r"[A-Za-z']+[,.]?", " ".join(topics.values()))  # Python's own manual


def make_texts(rng, count, fewest=3, most=200):
    """With a number of words that is uniform on a log scale."""
    lengths = np.exp(rng.uniform(np.log(fewest), np.log(most), count)).astype(int)
    starts = rng.integers(len(WORDS) - most, size=count)
    return [" ".join(WORDS[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


@contextmanager
def serving(model, flags):
    command = [sys.executable, "-m", "stoker", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if match := re.search(r"Serving .* at (\S+)", line):
                    threading.Thread(target=process.stderr.read, daemon=True).start()
                    yield match[1]
                    return
            raise SystemExit("the server did not start")
        finally:
            process.terminate()


def ask_stoker(url, queries, texts):
    """Embeddings, or with a query for each request, scores. Also returns the tokens read."""

    def post(path, **body):
        data = json.dumps(body | {"truncate_prompt_tokens": -1}).encode()
        with urllib.request.urlopen(url + path, data) as reply:
            return json.load(reply)

    def ask(start):
        part = texts[start : start + PER_REQUEST]
        if queries is None:  # base64 is what OpenAI's client asks for
            answer = post("/v1/embeddings", input=part, encoding_format="base64")
            rows = [np.frombuffer(base64.b64decode(e["embedding"]), "<f4") for e in answer["data"]]
        else:
            answer = post("/v1/rerank", query=queries[start], documents=part)
            results = sorted(answer["results"], key=lambda each: each["index"])
            rows = [each["relevance_score"] for each in results]
        return rows, answer["usage"]["total_tokens"]

    with ThreadPoolExecutor(NUM_CLIENTS) as clients:
        rows, counts = zip(*clients.map(ask, range(0, len(texts), PER_REQUEST)), strict=True)
    return np.concatenate(rows), sum(counts)


def ask_peer(peer, queries, texts, batch_size):
    """In one call, which lets it sort all of the texts by length."""
    if queries is None:
        return peer.encode(texts, batch_size=batch_size)
    return peer.predict(list(zip(queries, texts, strict=True)), batch_size=batch_size)


def report_agreement(task, ours, theirs):
    if task == "embed":
        norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
        cosines = (ours * theirs).sum(1) / norms
        print(f"cosine: least {cosines.min():.5f}, mean {cosines.mean():.5f}, {len(ours)} texts")
        return
    groups = list(zip(ours.reshape(-1, PER_REQUEST), theirs.reshape(-1, PER_REQUEST), strict=True))
    pairs = [
        (a[i] - a[j], b[i] - b[j]) for a, b in groups for i, j in combinations(range(len(a)), 2)
    ]
    swapped = [abs(b) for a, b in pairs if a * b < 0]
    same_best = sum(a.argmax() == b.argmax() for a, b in groups)
    print(f"scores differ by at most {np.abs(ours - theirs).max():.5f}")
    print(f"the same best document for {same_best} of {len(groups)} queries")
    print(
        f"{len(swapped)} of {len(pairs)} pairs swapped, up to {max(swapped, default=0):.5f} apart"
    )


def compare(task, num_rounds, num_texts, flags):
    peer = (SentenceTransformer if task == "embed" else CrossEncoder)(MODELS[task], device="cpu")
    rng = np.random.default_rng(0)
    ratios, answers = {8: [], 32: []}, []  # by the peer's batch size, whose default is 32
    with serving(MODELS[task], flags) as url:
        for number in range(num_rounds + 1):  # the first warms up
            texts, queries = make_texts(rng, num_texts), None
            if task == "rerank":
                queries = np.repeat(make_texts(rng, num_texts // PER_REQUEST, 4, 12), PER_REQUEST)
                queries = queries.tolist()
            began_at = time.perf_counter()
            ours, num_tokens = ask_stoker(url, queries, texts)
            speed = num_texts / (time.perf_counter() - began_at)
            line = f"round {number}, {num_tokens} tokens, texts/s: Stoker {speed:.0f}"
            for batch_size, found in ratios.items():
                began_at = time.perf_counter()
                theirs = ask_peer(peer, queries, texts, batch_size)
                peer_speed = num_texts / (time.perf_counter() - began_at)
                found.append(speed / peer_speed)
                line += f", peer in batches of {batch_size} {peer_speed:.0f}"
            answers.append((ours, theirs))
            print(line, flush=True)
    for batch_size, (_, *found) in ratios.items():
        spread = f"{min(found):.2f} to {max(found):.2f}"
        print(f"{task}: {statistics.median(found):.2f}x batches of {batch_size} ({spread})")
    report_agreement(task, *map(np.concatenate, zip(*answers, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=8, help="in each round")
    parser.add_argument("--task", choices=MODELS)
    options, server_flags = parser.parse_known_args()
    for name in [options.task] if options.task else MODELS:
        compare(name, options.rounds, options.requests * PER_REQUEST, server_flags)
