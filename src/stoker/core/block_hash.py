"""Names for KV blocks. A block's hash covers its own tokens and every token before them.

The hash is cryptographic because a hit is trusted without comparing tokens, and because one
client must not be able to craft a prompt that collides with another's.
"""

from collections.abc import Sequence
from hashlib import sha256

from stoker.core.kv_events import pack_tokens


def root_hash(cache_salt: str | None) -> bytes:
    """The parent of a sequence's first block. Sequences with different salts share nothing."""
    label = b"unsalted" if cache_salt is None else b"salt:" + cache_salt.encode()
    return sha256(b"root:" + label).digest()


def chain_hash(parent: bytes, token_ids: Sequence[int]) -> bytes:
    return sha256(b"link:" + parent + pack_tokens(token_ids)).digest()
