"""The index agrees with a model that keeps whole prefixes, and with the engine's own cache."""

from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_backend import BLOCK_SIZE, fake_engine, make_sequence, run_to_end

from stoker.engine.kv_cache.changes import as_events
from stoker.protocol.kv_events.events import (
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    CacheId,
    pack_tokens,
)
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.scoring.scorer import pod_scores

WEIGHTS = {"gpu": 1, "cpu": 0.8, "disk": 0.5}
SIZES = {"A": 1, "B": 2, "C": 2}
CACHES = [CacheId("A", "m"), CacheId("B", "m"), CacheId("C", "m"), CacheId("C", "m", 1)]

prompts = st.builds(
    lambda shared, own: (0,) * shared + tuple(own),
    st.integers(0, 6),
    st.lists(st.integers(0, 1), max_size=4),
)
salts = st.sampled_from([None, None, "s"])
actions = st.tuples(
    st.sampled_from(["store"] * 6 + ["remove"] * 4 + ["clear"]),
    st.sampled_from(CACHES),
    st.sampled_from(list(WEIGHTS)),
    prompts,
    salts,
    st.integers(0, 3),  # the first block concerned
)


class Model:
    def __init__(self):
        self.copies = defaultdict(Counter)  # cache -> (tier, salt, prefix) -> how many
        self.seen = defaultdict(set)

    def act(self, action, cache, tier, prompt, salt, first):
        size = SIZES[cache.pod]
        blocks = [(salt, prompt[:end]) for end in range(size, len(prompt) + 1, size)]
        hashes = [hash((cache, block)) % 2**64 for block in blocks]
        if action == "clear":
            self.copies[cache], self.seen[cache] = Counter(), set()
            return [CacheCleared()]
        if first >= len(blocks):
            return []
        if action == "remove":
            self.copies[cache] -= Counter([(tier, *blocks[first])])
            return [BlocksRemoved([hashes[first]], tier)]
        if not first or blocks[first - 1] in self.seen[cache]:
            self.copies[cache].update((tier, *block) for block in blocks[first:])
            self.seen[cache].update(blocks[first:])
        tokens = pack_tokens(prompt[first * size : len(blocks) * size])
        parent = hashes[first - 1] if first else None
        return [BlocksStored(hashes[first:], parent, tokens, size, tier, cache_salt=salt)]

    def tokens(self, prompt, salt):
        best = {}
        for cache, copies in self.copies.items():
            size, total = SIZES[cache.pod], 0
            for end in range(size, len(prompt) + 1, size):
                held = [w for tier, w in WEIGHTS.items() if copies[tier, salt, prompt[:end]]]
                if not held:
                    break
                total += max(held) * size
                best[cache.pod] = max(total, best.get(cache.pod, 0))
        return best


@settings(max_examples=300)
@given(st.lists(actions, min_size=5, max_size=40))
def test_random_events(history):
    index, model = KVIndex(), Model()
    for action in history:
        index.apply(action[1], model.act(*action))
    unit = min(index.block_sizes("m"), default=1)
    for _, _, _, prompt, salt, _ in history:
        expected = {pod: count / unit for pod, count in model.tokens(prompt, salt).items()}
        assert pod_scores(index, "m", prompt, cache_salt=salt) == pytest.approx(expected)
    assert index.num_entries == sum(map(len, model.copies.values()))


requests = st.tuples(st.integers(1, 20), st.lists(st.integers(0, 5), max_size=8), salts)


@settings(max_examples=100)
@given(st.lists(st.lists(requests, min_size=1, max_size=3), min_size=2, max_size=6))
def test_the_engines_events_and_its_snapshot_both_predict_its_hits(waves):
    engine, _ = fake_engine(num_blocks=12, max_num_batched_tokens=9)
    pool, cache, followed = engine.scheduler.cache.pools[0], CACHES[0], KVIndex()
    pool.changes.take()
    for wave in waves:
        first, *others = (make_sequence([1] * n + own, salt=salt) for n, own, salt in wave)
        restarted = KVIndex()
        restarted.apply(cache, as_events(pool.snapshot(), BLOCK_SIZE))
        prompt = PromptKeys(first.token_ids[:-1], cache_salt=first.cache_salt)
        predicted = [index.match("m", prompt).get(cache, [0])[0] for index in (followed, restarted)]
        run_to_end(engine, first, *others)
        followed.apply(cache, as_events(pool.changes.take(), BLOCK_SIZE))
        assert predicted == [first.num_cached_tokens] * 2
        assert followed.num_entries == len(pool.snapshot())
        assert not followed.skipped and not restarted.skipped
