"""KV events as vLLM and SGLang send them, made without Stoker's own encoder."""

import threading

import msgspec
import zmq

from support.server import PATIENCE

END = b"\xff" * 8


def stored(hashes, tokens, parent=None, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": list(tokens),
        "block_size": len(tokens) // len(hashes),
        "lora_id": None,
        **fields,
    }


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, **fields}


def batch(*events, rank=0):
    return msgspec.msgpack.encode([1.5, events, rank])


class Publisher:
    """Binds a free loopback port or `bind`, or else connects to `connect`."""

    def __init__(self, *, connect=None, bind=None, replay=None, old_replies=False):
        self.history = []  # (sequence, payload), for replay
        self.next_sequence = 0
        self._old_replies = old_replies
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        # XPUB reports subscriptions, before which ZMQ drops what is sent.
        self._socket = self._context.socket(zmq.XPUB)
        self._socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        if connect:
            self._socket.connect(connect)
        else:
            self._socket.bind(bind or "tcp://127.0.0.1:*")
        self.endpoint = self._socket.last_endpoint.decode()
        replayer = self._context.socket(zmq.ROUTER)
        replayer.bind(replay or "tcp://127.0.0.1:*")
        self.replay_endpoint = replayer.last_endpoint.decode()
        threading.Thread(target=self._replay, args=[replayer], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()
        self._context.term()

    def wait_for_subscriber(self):
        while True:
            assert self._socket.poll(PATIENCE * 1000)
            if self._socket.recv().startswith(b"\x01"):
                return self

    def publish(self, *events, topic="", rank=0, is_lost=False, sequence=None):
        sequence = self.next_sequence if sequence is None else sequence
        self.next_sequence = sequence + 1
        self.history.append((sequence, batch(*events, rank=rank)))
        if not is_lost:
            self.send(topic.encode(), sequence.to_bytes(8), self.history[-1][1])

    def send(self, *frames):
        self._socket.send_multipart(frames)

    def _replay(self, socket):
        head = [b""] if self._old_replies else [b"", b"topic"]
        with socket:
            try:
                while True:
                    peer, _, start = socket.recv_multipart()
                    for sequence, payload in list(self.history):
                        if sequence >= int.from_bytes(start):
                            socket.send_multipart([peer, *head, sequence.to_bytes(8), payload])
                    socket.send_multipart([peer, *(b"" for _ in head), END, b""])
            except zmq.ContextTerminated:
                pass
