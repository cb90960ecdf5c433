"""The KV index: time to score, blocks ingested a second, and memory for each entry.

python benchmarks/index.py [--entries N]
"""

import argparse
import random
import statistics
import time

import msgspec
import psutil

import stoker

BLOCK_SIZE = 16
NUM_WORKERS = 100
PROMPT_TOKENS = 8000

rng = random.Random(0)
some_tokens = [rng.randrange(150_000) for _ in range(2**16)]


def store(tokens, medium="GPU", parent=None):
    return {
        "type": "BlockStored",
        "block_hashes": [rng.getrandbits(64) for _ in range(len(tokens) // BLOCK_SIZE)],
        "parent_block_hash": parent,
        "token_ids": tokens,
        "block_size": BLOCK_SIZE,
        "lora_id": None,
        "medium": medium,
        "lora_name": None,
        "extra_keys": [None] * (len(tokens) // BLOCK_SIZE),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }


def batch(events):
    return msgspec.msgpack.encode([time.time(), events, 0])


def new_tokens(count):
    start = rng.randrange(len(some_tokens) - count)
    return [rng.getrandbits(31), *some_tokens[start : start + count - 1]]


def ingest(indexer, num_blocks, blocks_per_event, events_per_batch):
    """Blocks a second, from msgpack. Making the batches is not timed."""
    seconds = 0
    for number in range(num_blocks // (blocks_per_event * events_per_batch)):
        events = [store(new_tokens(blocks_per_event * BLOCK_SIZE)) for _ in range(events_per_batch)]
        payload = batch(events)
        started_at = time.perf_counter()
        indexer.add_events(f"pod-{number % NUM_WORKERS}", "m", payload)
        seconds += time.perf_counter() - started_at
    return num_blocks / seconds


def score(indexer, label, holdings):
    """`holdings` gives a worker's (blocks, tier) pairs of one prompt."""
    prompt = new_tokens(PROMPT_TOKENS)
    for worker in range(NUM_WORKERS):
        events = [store(prompt[: blocks * BLOCK_SIZE], tier) for blocks, tier in holdings(worker)]
        indexer.add_events(f"pod-{worker}", "m", batch(events))
    times = []
    for _ in range(1000):
        started_at = time.perf_counter()
        scores = indexer.score_tokens(prompt, "m")
        times.append(time.perf_counter() - started_at)
    assert len(scores) == NUM_WORKERS
    print(f"Scoring, {label}: median {1000 * statistics.median(times):.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--entries", type=int, default=5_000_000)
    num_entries = parser.parse_args().entries
    indexer = stoker.KVIndexer()
    before = psutil.Process().memory_info().rss
    speed = ingest(indexer, num_entries, 50, 1)
    print(f"Ingest, 50 blocks an event: {speed:,.0f} blocks/s")
    size = (psutil.Process().memory_info().rss - before) / num_entries
    print(f"Memory: {size:.0f} bytes an entry, at {num_entries:,} entries")
    speed = ingest(indexer, num_entries // 25, 1, 16)
    print(f"Ingest, 1 block an event: {speed:,.0f} blocks/s")
    score(indexer, "all workers hold it all", lambda worker: [(500, "GPU")])
    score(indexer, "each holds another length", lambda worker: [(5 + 5 * worker, "GPU")])
    score(
        indexer,
        "each holds other lengths on two tiers",
        lambda worker: [(1 + 2 * worker, "GPU"), (5 + 5 * worker, "CPU")],
    )


if __name__ == "__main__":
    main()
