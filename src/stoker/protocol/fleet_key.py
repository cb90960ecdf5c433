"""How routers and workers prove to each other that they have the fleet key, without sending it.

The caller sends a nonce to HELLO_PATH. The server answers with its session, which is new at each
start, and an HMAC over both. The caller's later requests carry a bearer token: another HMAC over
that session, so no other server accepts it.
"""

import hmac
import secrets
from typing import Literal

import msgspec

from stoker.protocol.errors import StokerError

HELLO_PATH = "/stoker/v1/hello"  # takes ?nonce=TEXT and gives a Hello

# Part of the proof, so that a stranger cannot pass a router's own answer off as a worker's.
Role = Literal["router", "worker"]


class FleetKeyError(StokerError):
    """The other side has shown no proof of this fleet key."""


class Hello(msgspec.Struct, frozen=True):
    session: str
    proof: str


class FleetDoor:
    """The server's side of the handshake, with the bearer tokens that it accepts afterwards."""

    def __init__(self, key: str, role: Role) -> None:
        self.role = role
        self._key = key
        self._session = secrets.token_hex(16)
        # The key itself is for callers that cannot say hello: release 0.1's routers, and curl.
        self.bearer_tokens = sign(key, "pass", self._session), key

    def hello(self, nonce: str) -> Hello:
        return Hello(self._session, sign(self._key, self.role, self._session, nonce))


class Challenge:
    """The caller's side of one handshake: GET `path`, and pass the answer to `bearer_token`."""

    def __init__(self, key: str, expected: Role) -> None:
        self._key = key
        self._expected = expected
        self._nonce = secrets.token_hex(16)
        self.path = f"{HELLO_PATH}?nonce={self._nonce}"

    def bearer_token(self, answer: bytes) -> str | None:
        """None if `answer` is not a Hello. Raises FleetKeyError if its proof is wrong."""
        try:
            hello = msgspec.json.decode(answer, type=Hello)
        except (msgspec.DecodeError, UnicodeError):
            return None
        proof = sign(self._key, self._expected, hello.session, self._nonce)
        if not hmac.compare_digest(hello.proof.encode(), proof.encode()):
            raise FleetKeyError(f"it has another --fleet-key, or is not a {self._expected}")
        return sign(self._key, "pass", hello.session)


def sign(key: str, *parts: str) -> str:
    """The first part says what is signed, so that no signature can pass for another."""
    message = msgspec.json.encode(["stoker fleet 1", *parts])
    return hmac.new(key.encode(), message, "sha256").hexdigest()
