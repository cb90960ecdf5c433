"""A back end whose logits depend on exactly what its cache holds."""

import zlib

import numpy as np

from stoker.backends.host_logits import HostLogits
from stoker.core.sampling import SamplingParams
from stoker.engine.disk.tier import DiskTier
from stoker.engine.engine import Engine
from stoker.engine.scheduler import SchedulerLimits
from stoker.engine.sequence import Sequence

VOCAB_SIZE = 6
BLOCK_SIZE = 4


def logits_after(context):
    """Mostly set by the last token, so that text repeats and drafts are often right."""
    noise = np.random.default_rng(zlib.crc32(bytes(context))).normal(size=VOCAB_SIZE)
    noise[(context[-1] + 1) % 3] += 2.5
    return noise.astype(np.float32)


class FakeBackend:
    """Caches the tokens themselves, so a wrong, stale or overwritten block changes the output."""

    block_bytes = BLOCK_SIZE

    def __init__(self, num_blocks):
        self.slots = np.full((num_blocks, BLOCK_SIZE), 255, np.uint8)
        self.batches = []

    def read_block(self, block):
        return self.slots[block].copy()

    def write_block(self, block, data):
        self.slots[block] = data

    def forward(self, batch):
        self.batches.append(batch)
        places = []
        for index, past in enumerate(batch.past_lens):
            table = batch.block_ids[batch.block_starts[index] : batch.block_starts[index + 1]]
            tokens = batch.token_ids[batch.token_starts[index] : batch.token_starts[index + 1]]
            assert len(table) == -(-(past + len(tokens)) // BLOCK_SIZE)
            for position, token in enumerate(tokens, past):
                self.slots[table[position // BLOCK_SIZE], position % BLOCK_SIZE] = token
                places.append((table, position))
        assert batch.positions.tolist() == [position for _, position in places]
        wanted = [places[row] for row in batch.wanted_rows]
        rows = [
            logits_after(self.slots[table].ravel()[: end + 1].tolist()) for table, end in wanted
        ]
        return HostLogits(np.array(rows, np.float32).reshape(-1, VOCAB_SIZE))


def fake_engine(num_blocks=64, speculate=False, folder=None, disk_bytes=2**20, **limits):
    backend = FakeBackend(num_blocks)
    defaults = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "max_scored_tokens": 64}
    disk = folder and DiskTier(folder, disk_bytes, backend)
    limits = SchedulerLimits(BLOCK_SIZE, num_blocks, **defaults | limits)
    return Engine(backend, limits, speculate, disk), backend


def make_sequence(prompt, max_tokens=8, salt=None, seed=0, **params):
    params = SamplingParams(**params)
    return Sequence(
        token_ids=list(prompt),
        params=params,
        max_tokens=max_tokens,
        stop_token_ids=frozenset(params.stop_token_ids),
        noise_seed=seed,
        cache_salt=salt,
        prompt_scores=None if params.prompt_logprobs is None else [],
    )


def run_to_end(engine, *sequences):
    for sequence in sequences:
        engine.scheduler.add(sequence)
    updates = []
    for _ in range(10_000):
        if not engine.is_busy:
            return updates
        updates += engine.step()
    raise AssertionError("the engine makes no progress")
