"""Driving a back end directly."""

import numpy as np

from stoker.backends.base import Chunk, PerGroup, StepBatch
from stoker.backends.choice import load_backend
from stoker.backends.sizing import longest_window
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.models import describe_model

COUNTS = PerGroup(full=256, window=96, state=12)


def open_backend(folder, max_model_len=None, threads=2, **options):
    checkpoint = locate(str(folder))
    model = describe_model(checkpoint.config)
    config = EngineConfig(model=str(folder), **{"max_num_batched_tokens": 512} | options)
    backend = load_backend(config, checkpoint, model, max_model_len or model.default_len, threads)
    backend.allocate_cache(
        PerGroup(
            *(count * bool(size) for count, size in zip(COUNTS, backend.block_bytes, strict=True))
        )
    )
    backend.window = longest_window(model)  # for run_together
    return backend


def run_together(backend, prompts, chunk_sizes, seed=0, slots=None):
    """Logits for every token of each prompt, computed in shared steps on scattered blocks.

    Prompt `i` takes its chunk sizes from the cycle `chunk_sizes`, starting at `i`. `slots` has each
    one's adapter.
    """
    rng, size = np.random.default_rng(seed), backend.block_size
    free, free_windows, states = (rng.permutation(count).tolist() for count in COUNTS)
    tables, window_tables = (
        [[pool.pop() for _ in range(0, len(ids), size)] for ids in prompts]
        for pool in (free, free_windows if backend.window else list(free))
    )
    rows = [[] for _ in prompts]
    step = 0
    while active := [i for i, ids in enumerate(prompts) if len(rows[i]) < len(ids)]:
        chunks = []
        for i in active:
            start = len(rows[i])
            tokens = prompts[i][start : start + chunk_sizes[(step + i) % len(chunk_sizes)]]
            num_blocks = -(-(start + len(tokens)) // backend.block_size)
            gone = max(start - backend.window + 1, 0) // size if backend.window else 0
            windows = [window_tables[i][max(at, gone)] for at in range(num_blocks)]
            state = states[i % len(states)]
            chunk = Chunk(tokens, start, tables[i][:num_blocks], len(tokens), windows, state)
            slot = slots[i] if slots else 0
            chunks.append(chunk._replace(adapter_slot=slot, earlier_ids=prompts[i][:start][-7:]))
        logits = iter(backend.forward(StepBatch.from_chunks(chunks)).to_array().copy())
        for i, chunk in zip(active, chunks, strict=True):
            rows[i] += [next(logits) for _ in chunk.token_ids]
        step += 1
    return [np.array(sequence_rows) for sequence_rows in rows]


def relative_error(actual, expected):
    """Of each row."""
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
