"""A worker's ZMQ events, read as a subscriber written for vLLM would."""

import json

import msgspec
import pytest
import zmq
from support.events import END
from support.routing import Router, Worker, fresh_tokens
from support.server import PATIENCE, wait_until

from stoker import StokerError
from stoker.protocol.kv_events.publisher import PublisherConfig

TOPIC = "kv@pod@tiny"


class BlockStored(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None
    extra_keys: list[list[str] | None] | None = None


class BlockRemoved(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    block_hashes: list[int]
    medium: str | None


class EventBatch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved]
    data_parallel_rank: int | None


@pytest.fixture(scope="module")
def worker(tiny_llama):
    anywhere = "tcp://127.0.0.1:0"
    config = {"endpoint": anywhere, "replay_endpoint": anywhere, "bind": True, "topic": TOPIC}
    flags = "--kv-cache-tokens", 512, "--no-share-kv-events", "--kv-events-config"
    with Worker(tiny_llama, *flags, json.dumps(config)) as running:
        yield running


@pytest.fixture
def connect(worker):
    def open_socket(kind, key):
        sockets.append(socket := context.socket(kind))
        socket.setsockopt(zmq.RCVTIMEO, PATIENCE * 1000)
        socket.connect(worker.get("/kv_event_sources").json["0"][key])
        return socket

    context, sockets = zmq.Context(), []
    yield open_socket
    context.destroy(linger=0)


def replay(socket, start):
    socket.send_multipart([b"", start.to_bytes(8)])
    replies = list(iter(socket.recv_multipart, [b"", b"", END, b""]))
    assert all(reply[0] == b"" for reply in replies)
    return [reply[1:] for reply in replies]


def test_replay_describes_what_is_cached(worker, connect):
    prompts = [fresh_tokens(200) for _ in range(3)]
    for prompt in prompts:
        worker.complete(prompt=prompt, max_tokens=1, cache_salt="pepper")
    socket = connect(zmq.DEALER, "replay_endpoint")
    socket.send_multipart([b"", b"garbage"])
    messages = replay(socket, 0)
    assert replay(socket, 2) == messages[2:]

    prefixes = {None: ()}
    for number, (topic, sequence, payload) in enumerate(messages):
        assert (topic.decode(), int.from_bytes(sequence)) == (TOPIC, number)
        for event in msgspec.msgpack.decode(payload, type=EventBatch).events:
            assert event.medium == "GPU"
            if isinstance(event, BlockRemoved):
                for block_hash in event.block_hashes:
                    del prefixes[block_hash]
                continue
            prefix, size = prefixes[event.parent_block_hash], event.block_size
            prefix += tuple((event.extra_keys or [None])[0] or ())
            for count, block_hash in enumerate(event.block_hashes, 1):
                prefixes[block_hash] = (*prefix, *event.token_ids[: count * size])

    held = size * sum(("pepper", *prompts[0][:end]) in prefixes.values() for end in range(1, 200))
    usage = worker.complete(prompt=prompts[0], max_tokens=1, cache_salt="pepper")["usage"]
    assert 0 < held == usage["prompt_tokens_details"]["cached_tokens"] < 192


def test_live_messages_are_those_of_the_replay(worker, connect):
    live = connect(zmq.SUB, "endpoint")
    live.subscribe("kv@")
    wait_until(lambda: worker.complete(prompt=fresh_tokens(70), max_tokens=1) and live.poll(50))
    message = live.recv_multipart()
    assert replay(connect(zmq.DEALER, "replay_endpoint"), int.from_bytes(message[1]))[0] == message


def test_a_worker_that_keeps_its_events_from_http_is_routed_by_assumption(worker):
    assert "--no-share-kv-events" in worker.get("/stoker/v1/kv_events").error["message"]
    with Router([worker]) as router:
        assert router.workers()[worker.url]["kv_events"] == "none"
        prompt = fresh_tokens(200)
        assert router.place(prompt=prompt)[1:] == (0, 0)
        assert router.place(prompt=prompt)[1:] == (192, 192)


@pytest.mark.parametrize("text", ["", "[]", '{"endpont": "x"}', '{"publisher": "kafka"}'])
def test_a_bad_config_names_the_flag(text):
    with pytest.raises(StokerError, match="--kv-events-config"):
        PublisherConfig.parse(text)


@pytest.mark.parametrize("text", ['{"publisher": "null"}', '{"enable_kv_cache_events": false}'])
def test_a_config_can_ask_for_no_events(text):
    assert PublisherConfig.parse(text) is None
