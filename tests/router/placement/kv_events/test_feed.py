"""A worker's own feed, which has hashes and no tokens."""

import msgspec
from support.fake_backend import BLOCK_SIZE, fake_engine, make_sequence, run_to_end

from stoker import KVIndexer
from stoker.engine.kv_cache.changes import as_events
from stoker.protocol.kv_events.wire import decode_batch, encode_batch

PROMPT = [0, 1, 2, 3, 4, 5, 5, 4, 3, 2, 1, 0, 2]  # three blocks and a token


def feed(**options):
    engine, _ = fake_engine()
    run_to_end(engine, make_sequence(PROMPT, 1, "pepper"))
    return encode_batch(as_events(engine.scheduler.cache.snapshot(), BLOCK_SIZE), **options)


def test_it_has_only_hashes():
    _, events, _ = msgspec.msgpack.decode(feed())
    assert {key for event in events for key in event} == {
        *("type", "block_hashes", "medium", "block_size", "hash_scheme")
    }
    assert b"pepper" in feed(reveals_prompts=True)


def test_it_scores_as_tokens_do_in_the_same_index():
    indexer = KVIndexer()
    indexer.add_events("hashes", "m", feed())
    indexer.add_events("tokens", "m", feed(reveals_prompts=True))
    for prompt, blocks in ((PROMPT, 3), ([*PROMPT[:9], 0, 0, 0], 2)):
        scores = indexer.score_tokens(prompt, "m", cache_salt="pepper")
        assert scores == {"hashes": blocks, "tokens": blocks}
    assert indexer.score_tokens(PROMPT, "m") == {}


def test_hashes_of_another_scheme_are_counted_and_not_filed():
    batch = decode_batch(feed().replace(b"sha256-1", b"sha256-9"))
    assert not batch.events
    assert batch.num_unreadable
