"""Driving a back end directly."""

import numpy as np

from stoker.backends.choice import load_backend
from stoker.checkpoint.config import Config
from stoker.checkpoint.source import locate
from stoker.core.backend import Chunk, StepBatch
from stoker.core.config import EngineConfig
from stoker.models import describe_model

NUM_BLOCKS = 256


def open_backend(folder, max_model_len=None, threads=2, **options):
    checkpoint = locate(str(folder))
    model = describe_model(Config.read(checkpoint.folder))
    config = EngineConfig(model=str(folder), **{"max_num_batched_tokens": 512} | options)
    backend = load_backend(config, checkpoint, model, max_model_len or model.default_len, threads)
    backend.allocate_cache(NUM_BLOCKS)
    return backend


def run_together(backend, prompts, chunk_sizes, seed=0):
    """Logits for every token of each prompt, computed in shared steps on scattered blocks.

    Prompt `i` takes its chunk sizes from the cycle `chunk_sizes`, starting at `i`.
    """
    free = np.random.default_rng(seed).permutation(NUM_BLOCKS).tolist()
    tables = [[free.pop() for _ in range(0, len(ids), backend.block_size)] for ids in prompts]
    rows = [[] for _ in prompts]
    step = 0
    while active := [i for i, ids in enumerate(prompts) if len(rows[i]) < len(ids)]:
        chunks = []
        for i in active:
            start = len(rows[i])
            tokens = prompts[i][start : start + chunk_sizes[(step + i) % len(chunk_sizes)]]
            num_blocks = -(-(start + len(tokens)) // backend.block_size)
            chunks.append(Chunk(tokens, start, tables[i][:num_blocks], len(tokens)))
        logits = iter(backend.forward(StepBatch.from_chunks(chunks)).to_array().copy())
        for i, chunk in zip(active, chunks, strict=True):
            rows[i] += [next(logits) for _ in chunk.token_ids]
        step += 1
    return [np.array(sequence_rows) for sequence_rows in rows]


def relative_error(actual, expected):
    """Of each row."""
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
