"""Placement in a fleet whose blocks move."""

import pytest
from support.placement import Fleet, text

from stoker.protocol.kv_transfer import TransferPlan, TransferStatus
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.lease import RequestInfo

PREFIX = text(1, 2048)
PROMPT = PREFIX + text(2, 20)


def moving(*roles, **options):
    fleet = Fleet(len(roles), **options)
    for target, role in zip(fleet.targets, roles, strict=True):
        target.transfer = TransferStatus("weights", role)
    return fleet


def place_on(fleet, rank, tokens=PROMPT, **info):
    """The others can still send blocks."""
    others = dict.fromkeys(fleet.targets, (PromptKeys(tokens),))
    eligible = {fleet.targets[rank]: others.pop(fleet.targets[rank])}
    return fleet.balancer.place(eligible, RequestInfo(**info), fleet.now, others)


@pytest.mark.parametrize("policy", ["cache-aware", "round-robin", "least-loaded"])
def test_the_source_is_the_least_busy_of_those_that_hold_the_most(policy):
    fleet = moving(*["both"] * 5, policy=policy)
    for rank, length in enumerate([512, 1024, 2048, 2048, 2048]):
        fleet.announce(rank, PREFIX[:length])
    for rank in (2, 4):
        fleet.place(text(9, 20), only=rank)
    lease = place_on(fleet, 0)
    assert (lease.plan.sources, lease.move.num_tokens, lease.matched) == (("w3",), 1536, 2048)
    assert place_on(fleet, 2).plan.sources == ()
    assert place_on(fleet, 1, reads_cache=False).plan.sources == ()


@pytest.mark.parametrize("status", [None, TransferStatus("other weights")])
def test_another_identity_or_none_is_no_source_and_no_puller(status):
    for odd in (0, 1):
        fleet = moving("both", "both")
        fleet.targets[odd].transfer = status
        fleet.announce(1, PREFIX)
        lease = place_on(fleet, 0)
        assert (lease.plan, lease.matched) == (TransferPlan(), 0)


@pytest.mark.parametrize(("seconds_per_token", "sources"), [(0.0009, ("w1",)), (0.0011, ())])
def test_a_link_that_is_slower_than_computing_moves_nothing(seconds_per_token, sources):
    fleet = moving("both", "both")
    fleet.serve(text(9, 1000), seconds=1)
    fleet.targets[0].transfer = TransferStatus("weights", "both", seconds_per_token)
    fleet.announce(1, PREFIX)
    assert place_on(fleet, 0).plan.sources == sources


def test_a_chat_moves_for_a_long_queue_but_not_for_a_short_one():
    for queued, rank in ((100, 0), (2000, 1)):
        fleet = moving("both", "both")
        fleet.announce(0, PREFIX)
        fleet.place(text(9, queued), only=0)
        assert fleet.place(PROMPT).target.rank == rank


def test_chats_move_to_an_empty_cache_until_the_two_are_level():
    fleet = moving("both", "both", cache_tokens=16_384, events=False)
    for chat in range(12):
        fleet.serve(text(chat, 1024), only=0)
    ranks = [fleet.serve(text(chat, 1050)).target.rank for chat in range(12)]
    assert 3 <= sum(ranks) <= 6
    assert [fleet.serve(text(chat, 1080)).target.rank for chat in range(12)] == ranks


def test_no_chat_leaves_a_cache_that_is_far_from_full():
    fleet = moving("both", "both", events=False)
    for chat in range(12):
        fleet.serve(text(chat, 1024), only=0)
    assert {fleet.serve(text(chat, 1030)).target.rank for chat in range(12)} == {0}


def test_a_hot_prefix_is_awaited_while_it_is_computed_and_then_copied():
    fleet = moving("both", "both")
    leases = [fleet.place(PREFIX + text(number, 100)) for number in range(2, 14)]
    assert {lease.target.rank for lease in leases} == {0}
    fleet.announce(0, PREFIX)
    lease = fleet.place(PROMPT)
    assert (lease.target.rank, lease.plan.sources) == (1, ("w0",))


def test_a_system_prompt_that_is_being_computed_is_not_awaited():
    fleet = moving("both", "both")
    leases = [fleet.place(text(1, 64) + text(number, 1000)) for number in (2, 3)]
    assert [lease.target.rank for lease in leases] == [0, 1]


def test_a_prompt_that_comes_back_is_named_though_no_worker_has_it():
    for fleet, expected in ((moving("both", "both"), 2048), (Fleet(), 0)):
        assert fleet.serve(PREFIX).plan.num_reused_tokens == 0
        fleet.now += 60
        lease = fleet.place(PREFIX + text(2, 1024))
        assert (lease.matched, lease.plan.num_reused_tokens) == (0, expected)


def test_only_what_is_long_and_cached_nowhere_goes_to_a_prefill_worker():
    fleet = moving("prefill", "decode", "both")
    fleet.announce(1, PREFIX)
    assert fleet.serve(text(3, 128)).plan == TransferPlan()
    assert fleet.serve(PROMPT).plan.prefiller is None
    assert place_on(fleet, 1, PREFIX + text(20, 500)).plan.prefiller is None  # none is eligible
    eligible = dict.fromkeys(fleet.targets[:2], (PromptKeys(PREFIX + text(4, 500)),))
    plan = fleet.balancer.place(eligible, RequestInfo(), fleet.now).plan
    assert plan == TransferPlan((), "w0", ("w1",), 2048, plan.prefill_seconds)
    assert 30 < plan.prefill_seconds < 120
    assert fleet.place(text(5, 500), reads_cache=False).plan.prefiller is None
    assert {fleet.place(text(number, 500)).target.rank for number in range(6, 16)} == {1, 2}


@pytest.mark.parametrize(
    ("roles", "prefiller"),
    [
        (("decode", "both"), "w1"),
        (("both", "both"), None),
        (("decode", "decode"), None),
        (("prefill", "prefill"), None),
    ],
)
def test_a_fleet_that_lacks_a_role(roles, prefiller):
    lease = moving(*roles).place(PROMPT)
    assert (lease.target.rank, lease.plan.prefiller) == (0, prefiller)


def test_a_prefill_worker_with_a_long_queue_is_passed_over():
    fleet = moving("prefill", "decode")
    plans = [fleet.place(text(number, 2000)).plan for number in range(1, 5)]
    assert [each.prefiller for each in plans] == ["w0", "w0", None, "w0"]


def test_a_peer_that_a_worker_cannot_reach_is_not_counted_on():
    fleet = moving("prefill", "decode")
    fleet.announce(0, PREFIX)
    fleet.targets[1].transfer = TransferStatus("weights", "decode", avoided=("w0",))
    lease = fleet.place(PROMPT)
    assert (lease.plan, lease.matched) == (TransferPlan(), 0)


@pytest.mark.parametrize("is_answered", [True, False])
def test_both_leases_of_a_split_request_are_released(is_answered):
    fleet = moving("prefill", "decode")
    lease = fleet.place(PROMPT)
    loads = [target.load for target in fleet.targets]
    assert [(each.num_requests, each.prefill_tokens) for each in loads] == [(1, 2068), (1, 0)]
    if is_answered:
        lease.end_prefill(1)
        assert [each.num_requests for each in loads] == [0, 1]
    lease.close(2)
    for load in loads:
        assert load.num_requests == load.num_sequences == load.prefill_tokens == 0
        assert load.decode_work == 0
    assert not fleet.balancer._sharers
