"""The prefix cache's block hashes. Each covers its block's tokens and every token before them.

The hash is cryptographic because a hit is trusted without comparing tokens, and because one
client must not be able to craft a prompt that collides with another's. Routers compute it too, so
changing it needs a new `HASH_SCHEME`.
"""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256

from stoker.protocol.kv_events.events import TOKEN_BYTES, pack_tokens

HASH_SCHEME = "stoker-sha256-1"


def root_hash(cache_salt: str | None, adapter_digest: str = "") -> bytes:
    """The parent of a sequence's first block. Other salts or LoRA adapters share nothing."""
    label = b"unsalted" if cache_salt is None else b"salt:" + cache_salt.encode()
    if adapter_digest:  # in front, where no salt reaches
        label = b"adapter:" + adapter_digest.encode() + b":" + label
    return sha256(b"root:" + label).digest()


def block_extras(image_keys: Iterable[tuple[int, bytes]], block_size: int) -> dict[int, bytes]:
    """By a block's index, the keys of the images that begin in it.

    Each image is given as the position of its first token, and its key. Their tokens are all alike,
    so the key is hashed after that block's tokens, and the chain carries it to all later blocks.
    """
    extras: dict[int, bytes] = {}
    for position, key in image_keys:
        extras[position // block_size] = extras.get(position // block_size, b"") + key
    return extras


def chain_hash(parent: bytes, token_ids: Sequence[int], extra: bytes = b"") -> bytes:
    return _link(parent, pack_tokens(token_ids) + extra)


def _link(parent: bytes, tokens: bytes) -> bytes:
    return sha256(b"link:" + parent + tokens).digest()


def short_hash(block_hash: bytes) -> int:
    """The 64 bits that KV events carry. No later block's hash can be computed from them."""
    return int.from_bytes(block_hash[-8:])


def short_hashes(
    root: bytes, tokens: bytes, block_size: int, extras: Mapping[int, bytes] = {}
) -> list[int]:
    """The short hash of each full block in `tokens`, which are as `pack_tokens` gives them."""
    parent, step = root, block_size * TOKEN_BYTES
    return [
        short_hash(parent := _link(parent, tokens[at : at + step] + extras.get(at // step, b"")))
        for at in range(0, len(tokens) - step + 1, step)
    ]
