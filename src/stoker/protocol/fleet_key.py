"""How routers and workers prove to each other that they have the fleet key, without sending it.

The caller sends a nonce to HELLO_PATH. The server answers with its session, which is new at each
start, and an HMAC over both. The caller's later requests carry a pass, which is another HMAC over
that session, and so opens no other server.
"""

import hmac
import secrets
from typing import Literal

import msgspec

from stoker.protocol.errors import StokerError

HELLO_PATH = "/stoker/v1/hello"  # takes ?nonce=TEXT and gives a Hello
MIN_KEY_LENGTH = 32

# It is in the proof, so that a stranger cannot pass a router's own answer off as a worker's.
Role = Literal["router", "worker"]

_MIN_DISTINCT_CHARACTERS = 8


class FleetKeyError(StokerError):
    """The other side has shown no proof of this fleet key."""


class Hello(msgspec.Struct, frozen=True):
    session: str
    proof: str


def checked_fleet_key(given: str) -> str:
    """Anyone may ask for a proof and test guesses against it at home, so the key must be strong."""
    key = given.strip()
    is_strong = len(key) >= MIN_KEY_LENGTH and len(set(key)) >= _MIN_DISTINCT_CHARACTERS
    if not (is_strong and key.isascii() and key.isprintable()):
        raise StokerError(
            f"the fleet key must be at least {MIN_KEY_LENGTH} random characters of printable "
            "ASCII; make one with `openssl rand -hex 24`"
        )
    return key


class FleetDoor:
    """A server's side."""

    def __init__(self, key: str, role: Role) -> None:
        self.role = role
        self._key = key
        self._session = secrets.token_hex(16)
        # The key itself is for callers that cannot say hello: release 0.1's routers, and curl.
        self.bearer_tokens = _sign(key, "pass", self._session), key

    def hello(self, nonce: str) -> Hello:
        return Hello(self._session, _sign(self._key, self.role, self._session, nonce))


class Challenge:
    """A caller's side, for one hello."""

    def __init__(self, key: str, expected: Role) -> None:
        self._key = key
        self._expected = expected
        self._nonce = secrets.token_hex(16)
        self.path = f"{HELLO_PATH}?nonce={self._nonce}"

    def bearer_token(self, answer: bytes) -> str | None:
        """The pass to the server that answered so. None if that is no hello at all."""
        try:
            hello = msgspec.json.decode(answer, type=Hello)
        except (msgspec.DecodeError, UnicodeError):
            return None
        proof = _sign(self._key, self._expected, hello.session, self._nonce)
        if not hmac.compare_digest(hello.proof.encode(), proof.encode()):
            raise FleetKeyError(f"it has another --fleet-key, or is not a {self._expected}")
        return _sign(self._key, "pass", hello.session)


def _sign(key: str, *parts: str) -> str:
    message = msgspec.json.encode(["stoker fleet 1", *parts])
    return hmac.new(key.encode(), message, "sha256").hexdigest()
