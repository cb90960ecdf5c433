"""Receives events over ZMQ: from one publisher that we dial, or from any that dial us."""

import asyncio
from collections import OrderedDict
from typing import NamedTuple

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from stoker.core.kv_events import CacheId
from stoker.kvevents.feed import Feed
from stoker.kvevents.sockets import END_OF_REPLAY, attach, sequence_frame
from stoker.kvevents.wire import MAX_BATCH_BYTES, MAX_NAME_LENGTH, decode_batch
from stoker.kvindex.index import MAX_CACHES, KVIndex

_REPLAY_PATIENCE_MS = 2000  # for each reply


class EventSource(NamedTuple):
    endpoint: str
    replay_endpoint: str | None = None


class Listener:
    """Binds at once. Publishers name themselves in the topic, `kv@POD@MODEL`."""

    def __init__(self, index: KVIndex, endpoint: str) -> None:
        self._index = index
        self._feeds: OrderedDict[CacheId, Feed] = OrderedDict()  # the longest silent first
        self._socket, self.endpoint = _open(zmq.SUB, endpoint, bind=True)

    async def run(self) -> None:
        """Until cancelled."""
        with self._socket:
            while True:
                self._receive(await self._socket.recv_multipart())
                await asyncio.sleep(0)  # a backlog must not hold up the loop

    def feed(self, cache: CacheId) -> Feed | None:
        return self._feeds.get(cache)

    def _receive(self, frames: list[bytes]) -> None:
        if not _is_message(frames):
            return self._index.count_skipped("unreadable")
        topic = frames[0].decode(errors="replace").split("@", 2)
        if len(topic) != 3 or topic[0] != "kv" or not all(topic) or _is_too_long(topic):
            return self._index.count_skipped("bad_topic")
        batch = decode_batch(frames[2])
        cache = CacheId(topic[1], topic[2], batch.rank or 0)
        if batch.rank is None:  # its number cannot be trusted to belong to this rank
            return self._index.count_skipped("unreadable")
        feed = self._feeds.get(cache) or self._feeds.setdefault(cache, Feed(self._index, cache))
        self._feeds.move_to_end(cache)
        if len(self._feeds) > MAX_CACHES:
            self._index.clear(self._feeds.popitem(last=False)[0])
        feed.is_connected = True
        sequence = int.from_bytes(frames[1])
        feed.note_live(sequence)
        return feed.add(sequence, batch)


class Subscription:
    """Dials one rank's publisher, and asks its replay socket for whatever it missed."""

    def __init__(self, feed: Feed, source: EventSource) -> None:
        self._feed = feed
        self._source = source
        if source.replay_endpoint is not None:
            _open(zmq.DEALER, source.replay_endpoint)[0].close()  # a bad one is reported now
        self._socket = _socket(zmq.SUB)
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        try:
            attach(self._socket, source.endpoint, bind=False)
        except BaseException:
            self._close()
            raise

    async def run(self) -> None:
        """Until cancelled."""
        poller = zmq.asyncio.Poller()
        poller.register(self._monitor, zmq.POLLIN)
        poller.register(self._socket, zmq.POLLIN)
        try:
            while True:
                if self._monitor in dict(await poller.poll()):
                    await self._follow_connection(await self._monitor.recv_multipart())
                else:
                    await self._receive(await self._socket.recv_multipart())
                await asyncio.sleep(0)
        finally:
            self._feed.is_connected = False
            self._close()

    async def _follow_connection(self, message: list[bytes]) -> None:
        # A publisher that restarted says nothing until its first request, so whatever breaks the
        # connection counts as a restart, and replay brings back what still holds.
        self._feed.restart()
        self._feed.is_connected = False
        if parse_monitor_message(message)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            await self._replay()
            self._feed.is_connected = True
        else:
            while await self._socket.poll(0):
                await self._socket.recv_multipart()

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
        with _open(zmq.DEALER, self._source.replay_endpoint)[0] as socket:
            await socket.send_multipart([b"", sequence_frame(self._feed.next_sequence)])
            while await socket.poll(_REPLAY_PATIENCE_MS):
                frames = await socket.recv_multipart()  # older releases leave out the topic
                if len(frames) < 2 or len(frames[-2]) != 8 or frames[-2] == END_OF_REPLAY:
                    return
                sequence = int.from_bytes(frames[-2])
                self._feed.add(sequence, decode_batch(frames[-1]), is_replayed=True)
                await asyncio.sleep(0)

    def _close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(0)


def _socket(kind: int) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_BATCH_BYTES)
    socket.setsockopt(zmq.TCP_KEEPALIVE, 1)  # a host that vanishes closes no connection
    socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 10)
    if kind == zmq.SUB:
        socket.setsockopt(zmq.SUBSCRIBE, b"")
    else:
        socket.setsockopt(zmq.RCVHWM, 0)  # a replay's sender drops what does not fit
    return socket


def _open(kind: int, endpoint: str, *, bind: bool = False) -> tuple[zmq.asyncio.Socket, str]:
    socket = _socket(kind)
    try:
        return socket, attach(socket, endpoint, bind=bind)
    except BaseException:
        socket.close()
        raise


def _is_message(frames: list[bytes]) -> bool:
    return len(frames) == 3 and len(frames[1]) == 8


def _is_too_long(names: list[str]) -> bool:
    return max(map(len, names)) > MAX_NAME_LENGTH
