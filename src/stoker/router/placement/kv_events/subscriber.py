"""Receives events over ZMQ: from one publisher that we dial, or from any that dial us."""

import asyncio
import math
import time
from collections import OrderedDict, deque
from contextlib import closing
from typing import NamedTuple

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from stoker.protocol.kv_events.events import CacheId
from stoker.protocol.kv_events.sockets import END_OF_REPLAY, attach, sequence_frame
from stoker.protocol.kv_events.wire import MAX_BATCH_BYTES, MAX_NAME_LENGTH, decode_batch
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_index.index import MAX_CACHES, KVIndex

_REPLAY_TIMEOUT_MS = 2000  # for each reply
# Nothing can be replayed to a listener, so a pod that has only lost its connection is given time.
_FORGET_SECONDS = 30.0


class EventSource(NamedTuple):
    endpoint: str
    replay_endpoint: str | None = None


class _ConnectionEvent(NamedTuple):
    event: int
    descriptor: int


class _Message(NamedTuple):
    frames: list[bytes]
    descriptor: int  # of the connection that it came on; -1 if that has none


class _MonitoredSocket:
    """A SUB socket for every topic, which also reports the given `events` of its connections."""

    def __init__(self, endpoint: str, events: int, *, bind: bool) -> None:
        self._socket = _socket(zmq.SUB)
        self._socket.setsockopt(zmq.SUBSCRIBE, b"")
        self._monitor = self._socket.get_monitor_socket(events)
        try:
            self.endpoint = attach(self._socket, endpoint, bind=bind)
        except BaseException:
            self.close()
            raise
        self._poller = zmq.asyncio.Poller()
        self._poller.register(self._monitor, zmq.POLLIN)
        self._poller.register(self._socket, zmq.POLLIN)

    async def receive(self, seconds: float | None = None) -> _ConnectionEvent | _Message | None:
        """None after `seconds` of silence. Connection events come before waiting messages."""
        await asyncio.sleep(0)  # a backlog must not hold up the loop
        ready = dict(await self._poller.poll(-1 if seconds is None else math.ceil(seconds * 1000)))
        if self._monitor in ready:
            change = parse_monitor_message(await self._monitor.recv_multipart())
            return _ConnectionEvent(change["event"], change["value"])
        if not ready:
            return None
        frames = await self._socket.recv_multipart(copy=False)
        return _Message([frame.bytes for frame in frames], _descriptor(frames[0]))

    async def discard_backlog(self) -> None:
        while await self._socket.poll(0):
            await self._socket.recv_multipart()

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(0)


def _dial_replay(endpoint: str) -> zmq.asyncio.Socket:
    socket = _socket(zmq.DEALER)
    socket.setsockopt(zmq.RCVHWM, 0)  # a replay's sender drops what does not fit
    try:
        attach(socket, endpoint, bind=False)
    except BaseException:
        socket.close()
        raise
    return socket


def _socket(kind: int) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_BATCH_BYTES)
    # A host that vanishes closes no connection. These find that out in 25 seconds.
    socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
    socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 10)
    socket.setsockopt(zmq.TCP_KEEPALIVE_INTVL, 5)
    socket.setsockopt(zmq.TCP_KEEPALIVE_CNT, 3)
    return socket


def _descriptor(frame: zmq.Frame) -> int:
    try:
        return int(frame.get(zmq.SRCFD))
    except zmq.ZMQError:
        return -1


class Listener:
    """Binds at once. Publishers name themselves in the topic, `kv@POD@MODEL`.

    A pod is forgotten some time after the connection that it last spoke on has closed.
    """

    def __init__(self, index: KVIndex, endpoint: str) -> None:
        self._index = index
        self._feeds: OrderedDict[CacheId, EventFeed] = OrderedDict()  # the longest silent first
        # Descriptors are used again, so an object of its own stands for each connection.
        self._connections: dict[int, object] = {}  # the latest, by descriptor
        self._heard_on: dict[CacheId, object] = {}
        self._closed: deque[tuple[float, object]] = deque()  # each with the time to forget it
        events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
        self._socket = _MonitoredSocket(endpoint, events, bind=True)
        self.endpoint = self._socket.endpoint

    async def run(self) -> None:
        with closing(self._socket):
            while True:
                match await self._socket.receive(self._forget_disconnected()):
                    case _ConnectionEvent(zmq.EVENT_ACCEPTED, descriptor):
                        self._connections[descriptor] = object()
                    case _ConnectionEvent(_, descriptor) if connection := self._connections.get(
                        descriptor
                    ):
                        self._closed.append((time.monotonic() + _FORGET_SECONDS, connection))
                    case _Message(frames, descriptor):
                        self._receive(frames, self._connections.get(descriptor))

    def feed(self, cache: CacheId) -> EventFeed | None:
        return self._feeds.get(cache)

    def _forget_disconnected(self) -> float | None:
        """Forgets the pods whose time is up. Returns the seconds until the next one's is."""
        while self._closed:
            if (seconds := self._closed[0][0] - time.monotonic()) > 0:
                return seconds
            _, connection = self._closed.popleft()
            for cache in [each for each, its in self._heard_on.items() if its is connection]:
                self._forget(cache)
        return None

    def _forget(self, cache: CacheId) -> None:
        self._feeds.pop(cache).is_connected = False
        del self._heard_on[cache]
        self._index.clear(cache)

    def _receive(self, frames: list[bytes], connection: object) -> None:
        if not _is_message(frames):
            return self._index.count_skipped("unreadable")
        topic = frames[0].decode(errors="replace").split("@", 2)
        if len(topic) != 3 or topic[0] != "kv" or not all(topic) or _is_too_long(topic):
            return self._index.count_skipped("bad_topic")
        batch = decode_batch(frames[2])
        cache = CacheId(topic[1], topic[2], batch.rank or 0)
        if batch.rank is None:  # its number cannot be trusted to belong to this rank
            return self._index.count_skipped("unreadable")
        feed = self._feeds.get(cache) or self._feeds.setdefault(
            cache, EventFeed(self._index, cache)
        )
        self._feeds.move_to_end(cache)
        self._heard_on[cache] = connection
        if len(self._feeds) > MAX_CACHES:
            self._forget(next(iter(self._feeds)))
        feed.is_connected = True
        sequence = int.from_bytes(frames[1])
        feed.note_live(sequence)
        return feed.add(sequence, batch)


class Subscription:
    """Dials one rank's publisher, and asks its replay socket for whatever it missed."""

    def __init__(self, feed: EventFeed, source: EventSource) -> None:
        self._feed = feed
        self._source = source
        if source.replay_endpoint is not None:
            _dial_replay(source.replay_endpoint).close()  # a bad one is reported now
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._socket = _MonitoredSocket(source.endpoint, events, bind=False)

    async def run(self) -> None:
        try:
            while True:
                match await self._socket.receive():
                    case _ConnectionEvent(event, _):
                        await self._follow_connection(event)
                    case _Message(frames, _):
                        await self._receive(frames)
        finally:
            self._feed.is_connected = False
            self._socket.close()

    async def _follow_connection(self, event: int) -> None:
        # A publisher that restarted says nothing until its first request, so whatever breaks the
        # connection counts as a restart, and replay brings back what still holds.
        self._feed.restart()
        self._feed.is_connected = False
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            await self._replay()
            self._feed.is_connected = True
        else:
            await self._socket.discard_backlog()

    async def _receive(self, frames: list[bytes]) -> None:
        if not _is_message(frames):
            return self._feed.index.count_skipped("unreadable")
        sequence = int.from_bytes(frames[1])
        self._feed.note_live(sequence)
        if sequence > self._feed.next_sequence:
            await self._replay()
        return self._feed.add(sequence, decode_batch(frames[2]))

    async def _replay(self) -> None:
        if self._source.replay_endpoint is None:
            return
        # A socket of its own, so that a late reply cannot be taken for that to a later request.
        with _dial_replay(self._source.replay_endpoint) as socket:
            await socket.send_multipart([b"", sequence_frame(self._feed.next_sequence)])
            while await socket.poll(_REPLAY_TIMEOUT_MS):
                frames = await socket.recv_multipart()  # older releases leave out the topic
                if len(frames) < 2 or len(frames[-2]) != 8 or frames[-2] == END_OF_REPLAY:
                    return
                sequence = int.from_bytes(frames[-2])
                self._feed.add(sequence, decode_batch(frames[-1]), is_replayed=True)
                await asyncio.sleep(0)


def _is_message(frames: list[bytes]) -> bool:
    return len(frames) == 3 and len(frames[1]) == 8


def _is_too_long(names: list[str]) -> bool:
    return max(map(len, names)) > MAX_NAME_LENGTH
