"""Blocks that are read by another worker, and prefixes that are handed over."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_backend import fake_engine, held_blocks, make_sequence, run_to_end

from stoker.engine.kv_cache.connectors.peers import PeerConnector

PROMPT = [0, 1, 2, 3, 4, 5, 5, 4, 3, 2, 1, 0, 2, 2, 4, 4, 1]  # four blocks and a token
KINDS = [{}, {"window": 6}, {"num_states": 8, "checkpoint_interval": 8}]


def shared(*prompts, **limits):
    engine, _ = fake_engine(**limits)
    exchange = engine.share_cache(PeerConnector())
    for prompt in prompts:
        run_to_end(engine, make_sequence(prompt, 1))
    return engine, exchange


def hand_over(donor, heir):
    """Whether there was room for each prefix."""
    return [
        heir.adopt(prefix, {each.key: donor.read(each.key) for each in prefix.contents})
        for prefix in donor.hot_prefixes()
    ]


def outcome(engine, prompt):
    run_to_end(engine, sequence := make_sequence(prompt, 3))
    return sequence.num_cached_tokens, list(sequence.token_ids)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_an_heir_starts_where_the_donor_could(kind):
    (donor, given), (heir, taken) = shared(PROMPT, **kind), shared(**kind)
    assert hand_over(given, taken) == [True]
    assert not any(held_blocks(heir))
    assert outcome(heir, PROMPT) == outcome(donor, PROMPT)
    assert heir.scheduler.counters.hit_tokens >= 12


def test_an_heir_evicts_only_what_was_used_less_lately():
    oldest, cold, own, hot = ([first, *PROMPT[1:]] for first in range(4))
    heir, taken = shared(oldest, num_blocks=9)
    donor, given = shared(cold)
    run_to_end(heir, make_sequence(own, 1))
    run_to_end(donor, make_sequence(hot, 1))
    assert hand_over(given, taken) == [True, False]
    lengths = (
        heir.scheduler.cache.prefix_cache.find(make_sequence(each)) for each in (oldest, own, hot)
    )
    assert [hit.length for hit in lengths] == [0, 4, 4]


def test_a_block_that_is_evicted_while_it_is_copied_is_a_miss():
    engine, exchange = shared(PROMPT, num_blocks=5)
    key, read = next(exchange.hot_prefixes()).contents[-1].key, engine.backend.read_block
    assert exchange.read(key).tolist() == PROMPT[12:16]

    def read_as_steps_run(group, block):
        run_to_end(engine, make_sequence([5] * 17, 1))
        torn = read(group, block)
        run_to_end(engine, make_sequence(PROMPT, 1))
        return torn

    engine.backend.read_block = read_as_steps_run
    assert exchange.read(key) is None


prompts = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=24), max_size=5)


@settings(max_examples=40)
@given(st.sampled_from(KINDS), prompts, prompts, st.integers(8, 20))
def test_a_handover_changes_no_answer_and_orphans_no_block(kind, theirs, ours, num_blocks):
    heir, taken = shared(*ours, num_blocks=num_blocks, **kind)
    hand_over(shared(*theirs, **kind)[1], taken)
    known = {None}
    for content, _, _ in heir.cache_snapshot():
        assert content.group or content.parent_hash in known
        known.add(content.block_hash)
    for prompt in theirs + ours:
        assert outcome(heir, prompt)[1] == outcome(shared(**kind)[0], prompt)[1]
    assert not any(held_blocks(heir))
