"""A back end whose logits depend on exactly what its cache holds."""

import zlib
from concurrent.futures import Future

import numpy as np

from stoker.backends.base import BackendCounters, PerGroup
from stoker.backends.logits import HostLogits
from stoker.engine.adapters import Adapter
from stoker.engine.engine import Engine
from stoker.engine.kv_cache.changes import ChangeLog
from stoker.engine.kv_cache.connectors.base import ConnectorStats
from stoker.engine.kv_cache.connectors.disk.connector import DiskConnector
from stoker.engine.limits import SchedulerLimits
from stoker.engine.sequence import Sequence, SequenceGroup
from stoker.engine.speculation.ngram import NgramProposer
from stoker.engine.tokens import SharedPrompt
from stoker.protocol.kv_events.events import CacheGroup
from stoker.protocol.sampling_params import SamplingParams

VOCAB_SIZE = 6
BLOCK_SIZE = 4


def logits_after(context):
    """Mostly set by the last token, so that text repeats and drafts are often right."""
    noise = np.random.default_rng(zlib.crc32(bytes(context))).normal(size=VOCAB_SIZE)
    noise[(context[-1] + 1) % 3] += 2.5
    return noise.astype(np.float32)


def fake_adapter(number, name=None):
    """It adds eight times its number to each token that is cached, and so changes the logits."""
    return Adapter(name or f"adapter-{number}", "nowhere", f"digest-{number}", {"mark": 8 * number})


class FakeBackend:
    """Caches the tokens themselves, and as its state their checksum. It checks that all agree."""

    def __init__(self, num_blocks, window):
        self.block_bytes = PerGroup(
            BLOCK_SIZE, BLOCK_SIZE * bool(window), 4 * bool(num_blocks.state)
        )
        self.window = window
        self.memory = [np.full((count, 4), 255, np.uint8) for count in num_blocks]
        self.batches = []
        self.marks, self.num_slot_changes = {0: 0}, 0

    def check_adapter(self, changes):
        pass

    def set_adapter(self, slot, changes):
        self.marks[slot] = changes["mark"]
        self.num_slot_changes += 1

    def read_block(self, group, block):
        return self.memory[group][block].copy()

    def write_block(self, group, block, data):
        self.memory[group][block] = data

    def counters(self):
        return BackendCounters()

    def copy_state(self, source, target):
        self.memory[CacheGroup.STATE][target] = self.memory[CacheGroup.STATE][source]

    def forward(self, batch):
        self.batches.append(batch)
        full, windows, states = self.memory
        contexts = []
        for index, past in enumerate(batch.past_lens):
            blocks = slice(*batch.block_starts[index : index + 2])
            tokens = batch.token_ids[slice(*batch.token_starts[index : index + 2])].tolist()
            mark = self.marks[0 if batch.adapter_slots is None else batch.adapter_slots[index]]
            tokens = [token + mark for token in tokens]
            context = _cached(full, batch.block_ids[blocks], past, tokens)
            contexts += (context[: end + 1] for end in range(past, len(context)))
            if self.window:
                seen = slice(max(past - self.window + 1, 0), None)
                recent = _cached(windows, batch.window_block_ids[blocks], past, tokens)
                assert recent[seen] == context[seen]
            if len(states):
                state = states[batch.state_ids[index]].view(np.uint32)
                state[0] = zlib.crc32(bytes(tokens), int(state[0]) if past else 0)
                assert state[0] == zlib.crc32(bytes(context))
        assert batch.positions.tolist() == [len(context) - 1 for context in contexts]
        rows = [logits_after(contexts[row]) for row in batch.wanted_rows]
        return HostLogits(np.array(rows, np.float32).reshape(-1, VOCAB_SIZE))


def _cached(memory, table, past, tokens):
    """Writes the tokens, and reads all back."""
    assert len(table) == -(-(past + len(tokens)) // BLOCK_SIZE)
    for position, token in enumerate(tokens, past):
        memory[table[position // BLOCK_SIZE], position % BLOCK_SIZE] = token
    return memory[table].ravel()[: past + len(tokens)].tolist()


class FakeConnector:
    """Keeps all that it is offered. Loads come only when the test delivers them."""

    def __init__(self):
        self.blocks, self.asked, self.changes = {}, [], ChangeLog()

    def has(self, group, block_hash):
        return (group, block_hash) in self.blocks

    def peek(self, key):
        return None

    def save(self, run, read):
        self.blocks |= {(each.group, each.block_hash): read(each) for each in run}

    def touch(self, group, block_hash):
        pass

    def snapshot(self):
        return []

    def stats(self):
        return ConnectorStats(sum(map(len, self.blocks.values())), 0)

    def load(self, content):
        self.asked.append(((content.group, content.block_hash), future := Future()))
        return future

    def deliver(self, lose=None):
        """All that were asked for, but the one at that index."""
        for at, (key, future) in enumerate(self.asked):
            if at == lose:
                self.blocks.pop(key, None)
            if future.set_running_or_notify_cancel():
                future.set_result(self.blocks.get(key))
        self.asked = []


def fake_engine(
    num_blocks=64,
    speculate=False,
    folder=None,
    connector=None,
    disk_bytes=2**20,
    window=0,
    spare_windows=16,
    num_states=0,
    **limits,
):
    """The pool of window blocks has `spare_windows` more than the fewest that will do."""
    num_windows = -(-max(window - 1, 1) // BLOCK_SIZE) + 2 + spare_windows if window else 0
    counts = PerGroup(num_blocks, num_windows, num_states)
    backend = FakeBackend(counts, window)
    defaults = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "max_logprob_tokens": 64}
    defaults["max_loras"] = 2
    connector = DiskConnector(folder, disk_bytes, backend.block_bytes) if folder else connector
    limits = SchedulerLimits(BLOCK_SIZE, counts, window=window, **defaults | limits)
    return Engine(backend, limits, NgramProposer() if speculate else None, connector), backend


def held_blocks(engine):
    return [pool.num_blocks - pool.num_free for pool in engine.scheduler.cache.pools.values()]


def make_choices(prompt, n, max_tokens=8, salt=None, seed=0, priority=0, adapter=None, **params):
    """One request's. Their seeds count up from `seed`."""
    params = SamplingParams(**params)
    shared, group = SharedPrompt(list(prompt), salt, adapter), SequenceGroup(n, priority)
    scores = None if params.prompt_logprobs is None else []
    stops = frozenset(params.stop_token_ids)
    return [
        Sequence(shared, params, max_tokens, stops, seed + number, scores, group=group)
        for number in range(n)
    ]


def make_sequence(prompt, *settings, **named):
    return make_choices(prompt, 1, *settings, **named)[0]


def run_to_end(engine, *sequences):
    engine.add_request(sequences)
    outputs = []
    for _ in range(10_000):
        if not engine.is_busy:
            return outputs
        outputs += engine.step()
    raise AssertionError("the engine makes no progress")
