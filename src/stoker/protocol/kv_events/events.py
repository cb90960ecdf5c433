"""Changes to a KV cache. The engine emits them, and the index consumes them.

Block hashes are the publisher's own, and an index names blocks by the tokens that come with them.
A Stoker worker's feed has no tokens: there the index computes the worker's hashes from a prompt.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

TOKEN_BYTES = 4
MAIN_TIER = "gpu"  # where a model computes, whatever the device
DISK_TIER = "disk"
MAX_RANKS = 256  # data-parallel, in one pod


class CacheGroup(IntEnum):
    """Layers that cache alike, and so share a pool of blocks. A block spans all of them."""

    FULL = 0  # `block_size` tokens' keys and values, in the layers that see all tokens
    WINDOW = 1  # the same, in the layers that see only the latest
    STATE = 2  # one sequence's recurrent state, at one position


def pack_tokens(token_ids: Sequence[int]) -> bytes:
    """Raises TypeError or ValueError unless each id is an unsigned 32-bit integer."""
    packed = array("I")
    try:  # three times as fast as the constructor or struct.pack
        packed.fromlist(token_ids if isinstance(token_ids, list) else list(token_ids))
    except OverflowError:
        raise ValueError("a token id is out of range") from None
    return packed.tobytes()


def unpack_tokens(packed: bytes) -> list[int]:
    return array("I", packed).tolist()


@dataclass(slots=True)
class BlocksStored:
    """Consecutive blocks of one sequence."""

    block_hashes: list[int]
    parent_hash: int | None  # None: the sequence starts here
    tokens: bytes  # packed; empty when blocks are copied from another tier
    block_size: int
    tier: str = MAIN_TIER
    group: int = 0  # a hybrid model has a cache for each group of layers
    is_full_attention: bool = True  # else the group drops early blocks as a matter of course
    lora_name: str | None = None
    cache_salt: str | None = None
    extras: list[bytes] | None = None  # for each block, what it holds beside tokens, like an image
    # If not 0, a cached prefix is of use only if this group holds its last `resume_span` blocks.
    # They come without tokens, under the hashes that group 0 has for them.
    resume_span: int = 0
    is_hash_only: bool = False  # no tokens and no salt; the hashes are those of block_hash.py


@dataclass(slots=True)
class BlocksRemoved:
    block_hashes: list[int]
    tier: str = MAIN_TIER
    group: int = 0


@dataclass(slots=True)
class CacheCleared:
    """The publisher has dropped all of its blocks, on every tier."""


KVEvent = BlocksStored | BlocksRemoved | CacheCleared


class CacheId(NamedTuple):
    """One publisher of events."""

    pod: str
    model: str
    rank: int = 0  # each data-parallel rank has a cache of its own
