"""What publishers and subscribers share: opening ZMQ sockets, and sequence numbers."""

import errno
from typing import Any

import zmq

from stoker.protocol.errors import StokerError

END_OF_REPLAY = b"\xff" * 8


def sequence_frame(number: int) -> bytes:
    return number.to_bytes(8)


def attach(socket: "zmq.Socket[Any]", endpoint: str, *, bind: bool) -> str:
    """Binds or connects, and returns the endpoint with any port that the system chose."""
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.IPV6, "[" in endpoint)
    try:
        if not bind:
            socket.connect(endpoint)
            return endpoint
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        verb = "listen on" if bind else "connect to"
        cause = zmq.strerror(error.errno or 0)
        if error.errno in (zmq.EINVAL, errno.ENODEV, zmq.EPROTONOSUPPORT):
            cause = "expected an endpoint like tcp://127.0.0.1:5557"
        raise StokerError(f"cannot {verb} {endpoint} for KV events: {cause}") from None
    head, _, port = endpoint.rpartition(":")
    if port in ("0", "*"):
        return f"{head}:{socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(':')[2]}"
    return endpoint
