from collections import Counter

from support.placement import Fleet, text

from stoker.protocol.kv_events.events import BlocksRemoved
from stoker.router.placement.target import Target


def test_the_holder_of_a_prefix_is_chosen_and_the_last_token_is_not_counted_as_cached():
    fleet = Fleet(3)
    fleet.announce(1, text(1, 64))
    fleet.announce(2, text(1, 64), tier="cpu")
    leases = [fleet.serve(text(1, length)) for length in (63, 64, 65)]
    assert [(each.target.rank, each.matched) for each in leases] == [(1, 48), (1, 48), (1, 64)]
    assert fleet.place(text(1, 65), reads_cache=False).matched == 0


def test_a_hot_prefix_spills_over_but_a_conversation_stays_with_a_busy_worker():
    fleet = Fleet()
    fleet.announce(0, text(1, 1024))
    leases = [fleet.place(text(1, 1024) + text(number, 20)) for number in range(2, 18)]
    assert [lease.target.rank for lease in leases[:4]] == [0] * 4
    assert min(Counter(lease.target.rank for lease in leases).values()) >= 4
    assert {lease.target.rank for lease in leases} == {0, 1}

    fleet = Fleet()
    fleet.announce(0, text(1, 1024))
    for number in range(2, 14):
        fleet.place(text(number, 20), only=0)
    assert fleet.place(text(1, 1050)).target.rank == 0


def test_a_shared_system_prompt_does_not_fill_one_cache_of_a_quiet_fleet():
    fleet = Fleet(events=False, cache_tokens=4096)
    ranks = [fleet.serve(text(1, 512) + text(number, 256)).target.rank for number in range(2, 26)]
    assert 8 <= sum(ranks) <= 16


def test_a_long_prefill_and_other_clients_count_as_work():
    fleet = Fleet()
    busy = fleet.place(text(1, 5000)).target.rank
    assert {fleet.place(text(n, 50)).target.rank for n in range(2, 8)} == {1 - busy}
    fleet = Fleet()
    fleet.targets[0].load.num_other_sequences = 10
    assert {fleet.place(text(n, 50)).target.rank for n in range(2, 8)} == {1}


def test_a_faster_worker_gets_more():
    fleet = Fleet(cache_tokens=10**7)
    for number in range(1, 9):
        fleet.serve(text(number, 2000), only=number % 2, seconds=[10, 0.5][number % 2])
    ranks = [fleet.place(text(number, 500)).target.rank for number in range(10, 50)]
    assert 30 <= sum(ranks) < 40


def test_what_was_sent_is_assumed_until_events_take_over():
    fleet = Fleet()
    first = fleet.place(text(1, 640))
    second = fleet.serve(text(1, 650))
    assert (second.target, second.matched) == (first.target, 640)
    first.end_prefill(fleet.now)
    first.close(fleet.now)
    hashes = fleet.announce(first.target.rank, text(1, 640))
    assert fleet.serve(text(1, 650)).matched == 640
    fleet.index.apply(first.target.feed.cache, [BlocksRemoved(hashes)])
    assert fleet.serve(text(1, 650)).matched == 0
    fleet.now += 5  # its events never come
    assert fleet.place(text(1, 650)).matched == 0


def test_without_events_the_assumed_cache_evicts_and_expires():
    fleet = Fleet(1, events=False, cache_tokens=160)
    fleet.serve(text(1, 96))
    fleet.place(text(1, 96) + text(2, 32)).close(fleet.now)  # abandoned
    assert fleet.serve(text(1, 96) + text(2, 33)).matched == 96
    fleet.serve(text(3, 128))
    assert fleet.serve(text(1, 97)).matched == 32
    fleet.now += 3600
    assert fleet.serve(text(1, 97)).matched == 0


def test_load_returns_to_zero_however_tickets_end():
    fleet = Fleet(1)
    leases = [fleet.place(text(1, 100 * n), num_sequences=n, max_tokens=n) for n in range(1, 5)]
    load = fleet.targets[0].load
    assert (load.num_requests, load.num_sequences) == (4, 10)
    for lease in leases[::2] * 2:
        lease.end_prefill(fleet.now)
    for lease in leases * 2:
        lease.close(fleet.now)
        lease.end_prefill(fleet.now)
    assert (load.num_requests, load.num_sequences, load.prefill_tokens, load.decode_work) == (
        0,
    ) * 4


def test_the_simple_policies_ignore_the_cache():
    fleet = Fleet(3, policy="round-robin")
    assert [fleet.place(text(1, 64)).target.rank for _ in range(7)] == [0, 1, 2, 0, 1, 2, 0]
    fleet = Fleet(3, policy="least-loaded")
    leases = [fleet.place(text(1, 64)) for _ in range(3)]
    leases[1].close(fleet.now)
    assert fleet.place(text(1, 64)).target.rank == 1


def test_a_worker_that_caches_nothing_gets_its_share_and_no_more():
    fleet = Fleet(cache_tokens=2048)
    fleet.targets[0] = Target(16, 0)
    chosen = Counter(fleet.serve(text(number, 200)).target.rank for number in range(60))
    assert chosen == {0: 30, 1: 30}
