"""Events over ZMQ, from publishers that dial the indexer and from those that it dials."""

from contextlib import ExitStack

import pytest
from support.events import Publisher, batch, stored
from support.server import wait_until

from stoker import KVIndexer, StokerError
from stoker.protocol.kv_events.events import CacheId
from stoker.protocol.kv_events.wire import decode_batch
from stoker.router.placement.kv_events import subscriber
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_index.index import KVIndex

CHAIN = list(range(16))
OTHER = list(range(50, 54))


def link(number):
    """Block `number` of CHAIN."""
    return stored([number + 1], CHAIN[4 * number : 4 * number + 4], number or None)


@pytest.fixture
def indexer():
    with KVIndexer() as indexer:
        yield indexer


@pytest.fixture
def dialler(indexer):
    with Publisher(connect=indexer.listen("tcp://127.0.0.1:0")) as publisher:
        yield publisher.wait_for_subscriber()


def expect(indexer, scores, tokens=CHAIN, model="m"):
    wait_until(lambda: indexer.score_tokens(tokens, model) == scores)


def test_topics_name_the_pod_and_the_model(indexer, dialler):
    for topic in ("", "kv", "kv@pod", "kv@@m", "xx@pod@m", f"kv@{'p' * 2000}@m"):
        dialler.publish(link(0), topic=topic)
    dialler.send(b"kv@pod@m")
    dialler.send(b"kv@pod@m", b"short", batch(link(0)))
    dialler.send(b"kv@pod@m", bytes(8), b"\xc1")
    dialler.publish(link(0), link(1), topic="kv@10.0.0.1:8000@m")
    dialler.publish(link(0), topic="kv@b@org/m@v2")
    expect(indexer, {"b": 1}, model="org/m@v2")
    assert indexer.score_tokens(CHAIN, "m") == {"10.0.0.1:8000": 2}


def test_ranks_have_their_own_caches_and_numbers(indexer, dialler):
    dialler.publish(link(0), link(1), topic="kv@a@m", rank=0, sequence=0)
    dialler.publish(link(0), topic="kv@a@m", rank=1, sequence=0)
    dialler.publish(link(2), stored([9], OTHER), topic="kv@a@m", rank=1, sequence=1)
    expect(indexer, {"a": 1}, OTHER)
    assert indexer.score_tokens(CHAIN, "m") == {"a": 2}


@pytest.mark.parametrize(
    ("sequence", "kept"), [(0, {}), (5, {}), (9, {"a": 1}), (5000, {})], ids=str
)
def test_a_restart_or_a_long_gap_empties_the_cache(indexer, dialler, sequence, kept):
    dialler.publish(link(0), topic="kv@a@m", sequence=5)
    dialler.publish(stored([9], OTHER), topic="kv@a@m", sequence=sequence)
    expect(indexer, {"a": 1}, OTHER)
    assert indexer.score_tokens(CHAIN, "m") == kept


def test_a_pod_is_forgotten_after_its_connection_closes(indexer, monkeypatch):
    def dial(pod, *events, sequence=0):
        publisher = stack.enter_context(ExitStack())
        socket = publisher.enter_context(Publisher(connect=endpoint)).wait_for_subscriber()
        socket.publish(*events, topic=f"kv@{pod}@m", sequence=sequence)
        return publisher

    monkeypatch.setattr(subscriber, "_FORGET_SECONDS", 0.1)
    endpoint = indexer.listen("tcp://127.0.0.1:0")
    with ExitStack() as stack:
        dial("idle", link(0))
        old, doomed = dial("moved", link(0)), dial("doomed", link(0))
        expect(indexer, {"idle": 1, "moved": 1, "doomed": 1})
        dial("moved", link(1), sequence=1)
        expect(indexer, {"idle": 1, "moved": 2, "doomed": 1})
        old.close()
        doomed.close()
        dial("new", link(0))  # which is likely to get a descriptor of theirs
        expect(indexer, {"idle": 1, "moved": 2, "new": 1})


def test_a_cache_reset_makes_up_for_a_gap():
    feed = EventFeed(KVIndex(), CacheId("a", "m"))
    feed.add(3, decode_batch(batch(link(0))))
    assert not feed.is_complete
    feed.add(4, decode_batch(batch(["AllBlocksCleared"])))
    assert feed.is_complete


@pytest.mark.parametrize("old_replies", [False, True])
def test_replay_brings_the_past_and_fills_gaps(indexer, old_replies):
    with Publisher(old_replies=old_replies) as publisher:
        publisher.publish(link(0))
        indexer.subscribe("a", "m", publisher.endpoint, publisher.replay_endpoint)
        expect(indexer, {"a": 1})
        publisher.wait_for_subscriber()
        publisher.publish(link(1), is_lost=True)
        publisher.publish(link(2))
        expect(indexer, {"a": 3})
        # One removal is enough only if the batch that came both ways was applied once.
        publisher.publish(["BlockRemoved", [3]])
        expect(indexer, {"a": 2})


def test_lost_history_is_not_trusted(indexer):
    with Publisher() as publisher:
        publisher.publish(link(0))
        indexer.subscribe("a", "m", publisher.endpoint, publisher.replay_endpoint)
        expect(indexer, {"a": 1})
        publisher.wait_for_subscriber()
        publisher.publish(["BlockRemoved", [1]], is_lost=True)
        publisher.history.clear()
        publisher.publish(stored([9], OTHER))
        expect(indexer, {"a": 1}, OTHER)
        assert indexer.score_tokens(CHAIN, "m") == {}


def test_a_publisher_that_restarts_is_followed_again(indexer, tmp_path):
    endpoints = {"bind": f"ipc://{tmp_path}/e", "replay": f"ipc://{tmp_path}/r"}
    indexer.subscribe("a", "m", *endpoints.values())
    with Publisher(**endpoints) as publisher:
        publisher.wait_for_subscriber().publish(link(0), link(1))
        expect(indexer, {"a": 2})
    expect(indexer, {})
    with Publisher(**endpoints) as publisher:
        publisher.wait_for_subscriber().publish(link(0))
        expect(indexer, {"a": 1})
        indexer.remove_pod("a")
        assert indexer.score_tokens(CHAIN, "m") == {}


def test_bad_endpoints_are_reported_at_once(indexer):
    with pytest.raises(StokerError, match="expected an endpoint like"):
        indexer.listen("5557")
    with pytest.raises(StokerError, match="expected an endpoint like"):
        indexer.subscribe("a", "m", "nonsense")
    with pytest.raises(StokerError, match="in use"):
        indexer.listen(indexer.listen("tcp://127.0.0.1:0"))
