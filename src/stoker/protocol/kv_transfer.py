"""What a router tells its workers so that they can move KV blocks, and what they tell it.

It travels in request headers, so a gateway can carry it too. They are signed with the fleet key,
since a client's headers reach a worker by the same way.
"""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Literal, TypeVar

import msgspec

from stoker.protocol.errors import ForbiddenError
from stoker.protocol.fleet_key import sign

PLAN_HEADER = "x-stoker-kv-plan"  # a TransferPlan, on a request to generate
HEIRS_HEADER = "x-stoker-kv-heirs"  # a Heirs, on a health check

# Between workers. The bodies are in transfer/wire.py.
LOOKUP_PATH = "/stoker/v1/kv/lookup"
BLOCKS_PATH = "/stoker/v1/kv/blocks"
HANDOVER_PATH = "/stoker/v1/kv/handover"

MAX_SOURCES = 4  # in a plan

WorkerRole = Literal["both", "prefill", "decode"]


class TransferStatus(msgspec.Struct, frozen=True):
    """Of one language model on a worker."""

    identity: str  # of the weights and the cache's format; blocks move only between equal ones
    role: WorkerRole = "both"
    # Of its recent pulls. None if there were none, so that a link that was slow is tried again.
    seconds_per_token: float | None = None
    avoided: tuple[str, ...] = ()  # the URLs of peers from which it has lately failed to pull


class TransferPlan(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a worker gets a prompt's blocks from. Workers are named by their URLs."""

    sources: tuple[str, ...] = ()  # they hold a longer prefix than it does
    prefiller: str | None = None  # it is to compute the prompt
    prefiller_sources: tuple[str, ...] = ()
    # How much of each prompt the fleet has been asked for before. Those blocks are kept longer.
    num_reused_tokens: int = 0
    prefill_seconds: float | None = None  # after which the worker stops waiting for it


class Heirs(msgspec.Struct, frozen=True):
    own_url: str  # the worker's, as the fleet knows it
    urls: dict[str, list[str]]  # by identity: those to hand its cache to, the best first


Signed = TypeVar("Signed", TransferPlan, Heirs)


def signed_header(fleet_key: str, value: TransferPlan | Heirs) -> str:
    text = urlsafe_b64encode(msgspec.json.encode(value)).decode()
    return f"{text}.{sign(fleet_key, type(value).__name__, text)}"


def read_signed_header(fleet_key: str, header: str, kind: type[Signed]) -> Signed:
    text, _, signature = header.partition(".")
    if not hmac.compare_digest(signature.encode(), sign(fleet_key, kind.__name__, text).encode()):
        raise ForbiddenError("only a router with this worker's --fleet-key may name its peers")
    return msgspec.json.decode(urlsafe_b64decode(text), type=kind)
