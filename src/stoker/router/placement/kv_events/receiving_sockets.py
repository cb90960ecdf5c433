"""The ZMQ sockets on which events and replays arrive."""

import asyncio
import math
from typing import NamedTuple

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from stoker.protocol.kv_events.sockets import attach
from stoker.protocol.kv_events.wire import MAX_BATCH_BYTES


class Change(NamedTuple):
    """Of one of a socket's connections."""

    event: int
    descriptor: int


class Message(NamedTuple):
    frames: list[bytes]
    descriptor: int  # of the connection that it came on; -1 if that has none


class WatchedSocket:
    """Subscribes to every topic, and also reports the given `events` of its connections."""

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

    async def receive(self, seconds: float | None = None) -> Change | Message | None:
        """None if nothing comes in that time. Changes overtake messages."""
        await asyncio.sleep(0)  # a backlog must not hold up the loop
        ready = dict(await self._poller.poll(-1 if seconds is None else math.ceil(seconds * 1000)))
        if self._monitor in ready:
            change = parse_monitor_message(await self._monitor.recv_multipart())
            return Change(change["event"], change["value"])
        if not ready:
            return None
        frames = await self._socket.recv_multipart(copy=False)
        return Message([frame.bytes for frame in frames], _descriptor(frames[0]))

    async def discard_backlog(self) -> None:
        while await self._socket.poll(0):
            await self._socket.recv_multipart()

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(0)


def dial_replay(endpoint: str) -> zmq.asyncio.Socket:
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
