"""Scores have llm-d's meaning."""

import pytest

from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.kv_events.events import (
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    CacheId,
    pack_tokens,
)
from stoker.router.placement.kv_index.index import MAX_CACHES, KVIndex
from stoker.router.scoring.scorer import pod_scores

PROMPT = list(range(100, 228))


def stored(start, end, size=16, tokens=PROMPT, **fields):
    """Blocks `start` to `end` of the prompt. Block i has the hash i + 1."""
    packed = pack_tokens(tokens[start * size : end * size])
    return BlocksStored(list(range(start + 1, end + 1)), start or None, packed, size, **fields)


def removed(*blocks, **fields):
    return BlocksRemoved([block + 1 for block in blocks], **fields)


def index_of(weights=None, **events):
    index = KVIndex(weights)
    for pod, listed in events.items():
        index.apply(CacheId(pod, "m"), listed)
    return index


def scores(index, prompt=PROMPT, **options):
    return pod_scores(index, "m", prompt, **options)


def test_a_block_counts_at_its_best_tier_and_a_prefix_ends_at_the_first_gap():
    a = [stored(0, 6), stored(2, 3, tier="cpu"), removed(3, 4)]
    b = [stored(0, 5, tier="cpu"), removed(0, 1, 2, tier="cpu")]
    assert scores(index_of({"cpu": 0.5}, A=a, B=b)) == {"A": 3.0}
    assert scores(index_of({"cpu": 0.5}, A=[*a, removed(2)], B=b)) == {"A": 2.5}
    assert scores(index_of(A=[*a, removed(2)], B=b)) == {"A": 2.8}


def test_a_pod_without_the_first_block_or_outside_the_filter_is_absent():
    index = index_of(A=[stored(0, 4)], B=[stored(0, 2)], C=[stored(0, 4), removed(0)])
    assert scores(index) == {"A": 4, "B": 2}
    assert scores(index, pods=["B", "C"]) == {"B": 2}
    assert scores(index, pods=["Z"]) == {}
    assert pod_scores(index, "another model", PROMPT) == {}


def test_only_whole_blocks_count():
    index = index_of(A=[stored(0, 8)])
    assert [scores(index, PROMPT[:n]) for n in (15, 16, 47)] == [{}, {"A": 1}, {"A": 2}]


def test_a_removal_affects_only_its_tier():
    index = index_of(A=[stored(0, 4), stored(0, 4, tier="cpu"), removed(1)])
    assert scores(index) == {"A": 3.8}
    index.apply(CacheId("A", "m"), [removed(1, tier="cpu")])
    assert scores(index) == {"A": 1}


def test_slow_and_unknown_tiers_do_not_pass_for_the_gpu():
    tiers = ["cpu_pinned", "storage", "disk", "external", "tape"]
    events = {tier: [stored(0, 2, tier=tier)] for tier in tiers}
    assert list(map(scores(index_of(**events)).get, tiers)) == [1.6, 1, 1, 0.6, 0.6]
    assert scores(index_of({"TAPE": 0.1, "gpu": 0.5}, **events))["tape"] == 0.2
    with pytest.raises(StokerError, match="from 0 to 1"):
        KVIndex({"cpu": float("nan")})


def test_pods_with_different_block_sizes_are_scored_in_the_smallest():
    index = index_of(A=[stored(0, 2, size=64)], B=[stored(0, 3, size=16)])
    assert scores(index, PROMPT[:127]) == {"A": 4, "B": 3}
    index.clear_pod("B")
    assert scores(index) == {"A": 2}


def test_a_store_of_part_of_a_block_does_not_set_the_size():
    part = BlocksStored([99], None, pack_tokens(PROMPT[:4]), 4)
    index = index_of(A=[part, stored(0, 2), part])
    assert scores(index) == {"A": 2}
    assert index.skipped == {"other_block_size": 1}


def test_salts_adapters_and_images_keep_prefixes_apart():
    index = index_of(
        plain=[stored(0, 2)],
        salted=[stored(0, 1, cache_salt="s"), stored(1, 2)],
        tuned=[stored(0, 2, lora_name="s")],
        image=[stored(0, 2, extras=[b"", b"cat"])],
    )
    assert scores(index) == {"plain": 2, "image": 1}
    assert scores(index, cache_salt="s") == {"salted": 2}
    assert scores(index, lora_name="s") == {"tuned": 2}
    assert (index.base_model("s"), index.base_model("m")) == ("m", None)


def test_a_block_under_an_unknown_parent_is_not_taken_for_a_start():
    index = index_of(A=[stored(2, 4), stored(4, 5)])
    assert scores(index) == scores(index, PROMPT[32:]) == {}
    assert index.skipped == {"unknown_parent": 2}


def test_blocks_left_out_of_the_hashes_are_not_guessed():
    event = stored(0, 3)
    del event.block_hashes[0]
    index = index_of(A=[event])
    assert (scores(index), index.skipped) == ({}, {"misaligned": 1})


def test_an_offloaded_block_is_known_by_its_hash_even_just_after_its_removal():
    offload = BlocksStored([1, 2, 77], None, b"", 0, tier="cpu")
    assert scores(index_of(A=[stored(0, 2), removed(0, 1), offload])) == {"A": 1.6}


def test_two_hashes_for_the_same_tokens_are_removed_one_by_one():
    twin = BlocksStored([50], None, pack_tokens(PROMPT[:16]), 16)
    assert scores(index_of(A=[stored(0, 1), twin, removed(0)])) == {"A": 1}
    assert scores(index_of(A=[stored(0, 1), twin, removed(0, 49)])) == {}


@pytest.mark.parametrize("order", [1, -1])
def test_a_hybrid_model_holds_what_all_its_full_attention_groups_hold(order):
    stores = [stored(0, 4, group=0, is_full_attention=False), stored(0, 4, group=1)][::order]
    index = index_of(A=[*stores, stored(0, 4, group=2), removed(0, 1, group=0)])
    assert scores(index) == {"A": 4}
    index.apply(CacheId("A", "m"), [removed(3, group=2)])
    assert scores(index) == {"A": 3}
    index.apply(CacheId("A", "m"), [removed(0, group=1)])
    assert scores(index) == {}
    assert scores(index_of(A=[stored(0, 2, is_full_attention=False)])) == {"A": 2}


def test_ranks_do_not_add_up_and_are_cleared_apart():
    index = index_of(A=[stored(0, 2)])
    index.apply(CacheId("A", "m", 1), [stored(0, 4), removed(1)])
    assert scores(index) == {"A": 2}
    index.apply(CacheId("A", "m"), [CacheCleared()])
    assert scores(index) == {"A": 1}


def test_a_block_can_have_any_number_of_holders():
    index = index_of(**{str(pod): [stored(0, 1 + pod % 8)] for pod in range(300)})
    assert scores(index) == {str(pod): 1 + pod % 8 for pod in range(300)}


def test_a_full_index_gives_up_the_ends_of_prompts_of_the_pod_that_has_been_silent_longest():
    index = KVIndex(max_entries=10)
    for pod in "ABA":
        index.apply(CacheId(pod, "m"), [stored(0, 4)])
    index.apply(CacheId("C", "m"), [stored(0, 4)])
    assert scores(index) == {"A": 4, "B": 2, "C": 4}
    assert (index.num_entries, index.num_trimmed) == (10, 2)


def test_the_number_of_caches_is_bounded():
    index = index_of(**{str(pod): [stored(0, 1)] for pod in range(MAX_CACHES + 1)})
    assert scores(index).keys() == {str(pod) for pod in range(1, MAX_CACHES + 1)}


@pytest.mark.parametrize("tokens", [[-1], [2**32], [1.5], "text", None])
def test_what_is_no_token_is_refused(tokens):
    with pytest.raises(RequestError, match="token ids"):
        scores(KVIndex(), tokens)
