"""Publishes a worker's events as vLLM does, for routers other than Stoker's."""

import threading
from collections import deque
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import msgspec
import zmq

from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.sockets import END_OF_REPLAY, attach, sequence_frame

_Count = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
_MAX_REQUEST_BYTES = 1024


class PublisherConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`--kv-events-config`, with vLLM's keys and SGLang's `bind`."""

    enable_kv_cache_events: bool = True
    publisher: Literal["zmq", "null"] | None = "zmq"
    endpoint: str | None = None  # None: bind port 5557 on loopback
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: _Count = 10_000  # batches kept for replay
    hwm: _Count = 100_000  # batches queued for a slow subscriber
    max_queue_size: _Count = 100_000  # has no effect: batches go straight to the socket
    bind: bool | None = None  # None: only a wildcard or a local endpoint is bound

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """From the flag's JSON. None if that turns events off."""
        try:
            config = msgspec.json.decode(text.removeprefix("\ufeff"), type=cls)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StokerError(f"--kv-events-config is not valid: {error}") from None
        return config if config.enable_kv_cache_events and config.publisher != "null" else None


class Publisher:
    """A PUB socket, and one that replays recent batches. One thread at a time may publish."""

    def __init__(self, config: PublisherConfig) -> None:
        self._topic = config.topic.encode()
        self._history: deque[tuple[bytes, bytes]] = deque(maxlen=config.buffer_steps)
        self._history_lock = threading.Lock()
        self._next_sequence = 0
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        try:
            self.config = self._open(config)
        except StokerError:
            self._context.destroy()
            raise

    def publish(self, payload: bytes) -> None:
        """Never blocks: ZMQ drops what a subscriber is too slow for, and replay covers that."""
        sequence = sequence_frame(self._next_sequence)
        self._next_sequence += 1
        if self.config.replay_endpoint is not None:
            with self._history_lock:
                self._history.append((sequence, payload))
        self._socket.send_multipart([self._topic, sequence, payload])

    def describe(self) -> dict[str, Any]:
        """As vLLM's `/kv_event_sources` does: by rank, with the ports that were chosen."""
        fields = msgspec.structs.asdict(self.config)
        del fields["bind"]
        return {"0": fields}

    def close(self) -> None:
        self._socket.close()
        self._context.term()  # which ends the replay thread

    def _open(self, config: PublisherConfig) -> PublisherConfig:
        endpoint = config.endpoint or "tcp://127.0.0.1:5557"
        bind = config.bind
        if bind is None:
            is_local = endpoint.startswith(("ipc://", "inproc://"))
            bind = config.endpoint is None or is_local or "*" in endpoint or "::" in endpoint
        self._socket = self._context.socket(zmq.PUB)
        self._socket.setsockopt(zmq.SNDHWM, config.hwm)
        endpoint = attach(self._socket, endpoint, bind=bind)
        replay_endpoint = config.replay_endpoint
        if replay_endpoint is not None:
            replay = self._context.socket(zmq.ROUTER)
            replay.setsockopt(zmq.SNDHWM, config.buffer_steps + 1)  # or it drops the reply's end
            replay.setsockopt(zmq.MAXMSGSIZE, _MAX_REQUEST_BYTES)
            replay_endpoint = attach(replay, replay_endpoint, bind=True)
            threading.Thread(
                target=self._replay, args=[replay], name="stoker-kv-replay", daemon=True
            ).start()
        return msgspec.structs.replace(
            config, publisher="zmq", endpoint=endpoint, replay_endpoint=replay_endpoint
        )

    def _replay(self, socket: "zmq.Socket[bytes]") -> None:
        with socket, suppress(zmq.ContextTerminated):
            while True:
                peer, *request = socket.recv_multipart()
                if len(request) != 2 or len(request[1]) != len(END_OF_REPLAY):
                    continue
                with self._history_lock:
                    history = list(self._history)
                for sequence, payload in history:
                    if sequence >= request[1]:  # big-endian, so bytes compare as numbers
                        socket.send_multipart([peer, b"", self._topic, sequence, payload])
                socket.send_multipart([peer, b"", b"", END_OF_REPLAY, b""])
