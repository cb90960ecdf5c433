"""Embedding and reranking through HTTP, against other engines in process.

    pip install sentence-transformers onnxruntime
    python benchmarks/embeddings.py [--rounds N] [--task embed|rerank] [flags for stoker serve]

Each round has fresh texts, and the contenders take turns on them. Their answers are compared with
those of sentence-transformers.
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
from functools import partial
from itertools import combinations
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
ONNX_INT8 = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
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
    """Embeddings, or with a query for each request, scores."""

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
        return rows

    with ThreadPoolExecutor(NUM_CLIENTS) as clients:
        return np.concatenate(list(clients.map(ask, range(0, len(texts), PER_REQUEST))))


def ask_peer(peer, queries, texts, batch_size):
    """In one call, which lets it sort all of the texts by length."""
    if queries is None:
        return peer.encode(texts, batch_size=batch_size)
    return peer.predict(list(zip(queries, texts, strict=True)), batch_size=batch_size)


class OnnxEmbedder:
    """With the `encode` of sentence-transformers, but only the work that this model needs."""

    def __init__(self, max_len):
        self._session = onnxruntime.InferenceSession(hf_hub_download(*ONNX_INT8))
        self._tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_INT8[0], "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(max_len)

    def encode(self, texts, batch_size):
        prompts = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort([len(each) for each in prompts]), []
        for start in range(0, len(order), batch_size):
            batch = [prompts[at] for at in order[start : start + batch_size]]
            ids = np.array([each + [0] * (len(batch[-1]) - len(each)) for each in batch])
            inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}
            states = self._session.run(None, inputs)[0]
            sums.extend(rows[: len(each)].sum(0) for rows, each in zip(states, batch, strict=True))
        return np.array(sums)[np.argsort(order)]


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
    peers = {"sentence-transformers": (peer, (32, 8))}  # 32 is its default
    if task == "embed":
        peers["ONNX Runtime int8"] = OnnxEmbedder(peer.max_seq_length), (32, 8, 1)
    rng = np.random.default_rng(0)
    with (
        serving(MODELS[task], flags) as url,
        serving(MODELS[task], ["--backend", "openvino"]) as openvino_url,
    ):
        contenders = {
            "Stoker": partial(ask_stoker, url),
            "Stoker on OpenVINO": partial(ask_stoker, openvino_url),
        }
        for name, (model, sizes) in peers.items():
            for size in sizes:
                contenders[f"{name}, batches of {size}"] = partial(ask_peer, model, batch_size=size)
        speeds, answers = {name: [] for name in contenders}, {name: [] for name in contenders}
        for _ in range(num_rounds + 1):  # the first warms up
            texts, queries = make_texts(rng, num_texts), None
            if task == "rerank":
                queries = np.repeat(make_texts(rng, num_texts // PER_REQUEST, 4, 12), PER_REQUEST)
                queries = queries.tolist()
            for name, ask in contenders.items():
                time.sleep(0.3)  # until the threads of the one before have stopped spinning
                began_at = time.perf_counter()
                answers[name].extend(ask(queries, texts))
                speeds[name].append(num_texts / (time.perf_counter() - began_at))
    expected = np.array(answers["sentence-transformers, batches of 32"])
    for name, found in speeds.items():
        ratios = np.divide(speeds["Stoker"], found)[1:]
        print(
            f"{task}, {name}: {statistics.median(found[1:]):.0f} texts/s; Stoker is "
            f"{statistics.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        )
        if not name.startswith("sentence-transformers"):
            report_agreement(task, np.array(answers[name]), expected)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=8, help="in each round")
    parser.add_argument("--task", choices=MODELS)
    options, server_flags = parser.parse_known_args()
    for name in [options.task] if options.task else MODELS:
        compare(name, options.rounds, options.requests * PER_REQUEST, server_flags)
