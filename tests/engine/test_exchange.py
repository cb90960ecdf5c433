"""Blocks that are read by another worker, and prefixes that are handed over."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_backend import fake_engine, held_blocks, make_sequence, run_to_end

from stoker.engine.kv_cache.connectors.peers import PeerConnector
from stoker.protocol.kv_events.events import CacheGroup

PROMPT = [0, 1, 2, 3, 4, 5, 5, 4, 3, 2, 1, 0, 2, 2, 4, 4, 1]  # four blocks and a token
KINDS = [{}, {"window": 6}, {"num_states": 8, "checkpoint_interval": 8}]


def shared(*prompts, **limits):
    engine, _ = fake_engine(**limits)
    exchange = engine.share_cache(PeerConnector())
    for prompt in prompts:
        run_to_end(engine, make_sequence(prompt, 1))
    return engine, exchange


def hand_over(donor, heir):
    """For how many prefixes there was room."""
    prefixes = list(donor.hot_prefixes())
    keys = (each.key for prefix in prefixes for each in prefix.contents)
    return heir.adopt(prefixes, {key: donor.read(key) for key in keys})


def outcome(engine, prompt):
    run_to_end(engine, sequence := make_sequence(prompt, 3))
    return sequence.num_cached_tokens, list(sequence.token_ids)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_an_heir_starts_where_the_donor_could(kind):
    (donor, given), (heir, taken) = shared(PROMPT, **kind), shared(**kind)
    assert hand_over(given, taken) == 1
    assert not any(held_blocks(heir))
    assert outcome(heir, PROMPT) == outcome(donor, PROMPT)
    assert heir.scheduler.counters.hit_tokens >= 12


def test_an_heir_evicts_only_what_was_used_less_lately():
    oldest, cold, own, hot = ([first, *PROMPT[1:]] for first in range(4))
    heir, taken = shared(oldest, num_blocks=9)
    donor, given = shared(cold)
    run_to_end(heir, make_sequence(own, 1))
    run_to_end(donor, make_sequence(hot, 1))
    assert hand_over(given, taken) == 1
    lengths = (
        heir.scheduler.cache.prefix_cache.find(make_sequence(each)) for each in (oldest, own, hot)
    )
    assert [hit.length for hit in lengths] == [0, 4, 4]


def test_inherited_prefixes_keep_their_age():
    cold, own, hot, *newer = ([first, *PROMPT[1:]] for first in range(5))
    (donor, given), (heir, taken) = shared(cold), shared(own, num_blocks=13)
    run_to_end(donor, make_sequence(hot, 1))
    assert hand_over(given, taken) == 2
    for prompt, wanted in zip(newer, ([0, 4, 4], [0, 0, 4]), strict=True):
        run_to_end(heir, make_sequence(prompt, 1))
        hits = (heir.scheduler.cache.prefix_cache.find(make_sequence(p)) for p in (cold, own, hot))
        assert [hit.length for hit in hits] == wanted


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_running_stream_can_go_on_at_the_heir(kind):
    (donor, given), (heir, taken) = shared(**kind), shared(**kind)
    donor.add_request([running := make_sequence(PROMPT, 80)])
    while running.num_generated < 50:
        donor.step()
    hand_over(given, taken)
    assert outcome(heir, list(running.token_ids))[0] >= 60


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


def chain(first, num_blocks=4):
    return [first] * (4 * num_blocks + 1)


def cached(engine, *prompts):
    find = engine.scheduler.cache.prefix_cache.find
    return [find(make_sequence(each)).length for each in prompts]


def look_up(exchange, prompt):
    """Returns the keys that the peer is to pull."""
    sequence = make_sequence(prompt)
    hashes = [sequence.block_hash(at, 4) for at in range((len(prompt) - 1) // 4)]
    exchange.touch(runs := exchange.runs_of(hashes))
    exchange.expect_move(runs)
    return [(CacheGroup.FULL, each) for each in hashes]


@pytest.mark.parametrize(("num_pulled", "kept"), [(0, [4, 0]), (3, [4, 0]), (4, [0, 4])])
def test_a_prefix_is_kept_until_all_of_it_has_moved_and_then_goes_first(num_pulled, kept):
    engine, exchange = shared(chain(0), chain(1), num_blocks=9)
    for key in look_up(exchange, chain(0))[:num_pulled]:
        exchange.demote(exchange.take_moved([key]))
    run_to_end(engine, make_sequence(chain(2), 1))
    assert cached(engine, chain(0), chain(1)) == kept


@pytest.mark.parametrize(
    ("num_blocks", "is_reused", "kept"), [(1, False, 0), (1, True, 3), (3, False, 5)]
)
def test_only_a_short_branch_that_was_used_once_goes_with_a_moved_prefix(
    num_blocks, is_reused, kept
):
    branch = chain(0)[:8] + chain(3, num_blocks)
    engine, exchange = shared(chain(1), chain(0), num_blocks=9 + num_blocks)
    sequence = make_sequence(branch, 1)
    sequence.num_reused_tokens = is_reused * len(branch)
    run_to_end(engine, sequence)
    exchange.demote(exchange.take_moved(look_up(exchange, chain(0))))
    run_to_end(engine, make_sequence(chain(2, 5), 1))
    assert cached(engine, branch) == [kept]


def test_a_reused_prefix_outlives_new_ones_but_not_for_ever():
    engine, _ = shared(num_blocks=13)
    sequence = make_sequence(chain(0), 1)
    sequence.num_reused_tokens = 8
    run_to_end(engine, sequence)
    lengths = []
    for number in range(40):
        run_to_end(engine, make_sequence([1 + number % 5, number // 5 % 6, *chain(1)[2:]], 1))
        lengths += cached(engine, chain(0))
    assert (lengths[0], lengths[8], lengths[-1]) == (4, 2, 0)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 1), max_size=5),
            st.integers(0, 20),
            st.sampled_from(["finish", "start", "look up", "move"]),
        ),
        min_size=8,
        max_size=20,
    )
)
def test_no_order_of_moves_and_reuse_orphans_a_block(actions):
    engine, exchange = shared(num_blocks=9)
    for blocks, num_reused, action in actions:
        sequence = make_sequence(prompt := [token for token in blocks for _ in range(4)] + [2], 3)
        sequence.num_reused_tokens = num_reused
        if action == "finish":
            run_to_end(engine, sequence)
        elif action == "start":
            engine.add_request([sequence])
            engine.step()
        elif (keys := look_up(exchange, prompt)) and action == "move":
            exchange.demote(exchange.take_moved(keys))
        known = {None}
        for content, _, _ in engine.cache_snapshot():
            assert content.parent_hash in known
            known.add(content.block_hash)
