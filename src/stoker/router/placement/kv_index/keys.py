"""The index's own names for blocks. A key covers a block's tokens and all that precede them.

A collision only misroutes a request, so the hash need not be cryptographic.
"""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from stoker.protocol.block_hash import block_extras, root_hash, short_hashes
from stoker.protocol.errors import RequestError
from stoker.protocol.kv_events.events import TOKEN_BYTES, pack_tokens

_SEED = secrets.randbits(64)  # keys never leave the process, so clients need not know it


def root_key(lora_name: str | None, cache_salt: str | None) -> int:
    return xxh3_64_intdigest(ascii((lora_name, cache_salt)).encode(), _SEED)


def chain_keys(
    parent: int, tokens: bytes, block_size: int, extras: Sequence[bytes] | None = None
) -> list[int]:
    """One key for each full block of packed tokens."""
    step = block_size * TOKEN_BYTES
    starts = range(0, len(tokens) - step + 1, step)
    if extras is None:
        return [parent := xxh3_64_intdigest(tokens[at : at + step], parent) for at in starts]
    return [
        parent := xxh3_64_intdigest(tokens[at : at + step] + extra, parent)
        for at, extra in zip(starts, extras, strict=True)
    ]


def _as_read(extra: bytes | None) -> bytes:
    """A block's images, as they are read from a Stoker worker's events that have tokens."""
    return msgspec.msgpack.encode([[extra.hex()]]) if extra else b""


class KeyScheme(NamedTuple):
    """How a cache's blocks are named in the index."""

    block_size: int
    is_hash_only: bool  # by the worker's own hashes, since its events have no tokens


class PromptKeys:
    """A prompt's keys, computed once for each block size that is asked for."""

    def __init__(
        self,
        token_ids: Sequence[int],
        lora_name: str | None = None,
        cache_salt: str | None = None,
        adapter_digest: str = "",
        image_keys: Sequence[tuple[int, bytes]] = (),
        is_estimate: bool = False,
    ) -> None:
        """Other servers' events tell adapters by name, and a Stoker worker's hashes by digest.

        `image_keys` are as `block_extras` takes them. `is_estimate`: the tokens are not all the
        worker's, so no event will ever announce the prompt's end.
        """
        try:
            self._tokens = pack_tokens(token_ids)
        except (ValueError, TypeError):
            raise RequestError("token ids must be integers from 0 to 2**32 - 1", "prompt") from None
        self.num_tokens = len(token_ids)
        self.is_estimate = is_estimate
        self._image_keys = image_keys
        self._root = root_key(lora_name, cache_salt)
        self._cache_salt = cache_salt
        self._adapter_digest = adapter_digest
        self._is_other_servers_adapter = lora_name is not None and not adapter_digest
        self._keys: dict[tuple[int, bool], list[int]] = {}

    def keys(self, block_size: int, is_hash_only: bool = False) -> list[int]:
        if (keys := self._keys.get((block_size, is_hash_only))) is None:
            extras = block_extras(self._image_keys, block_size)
            if not is_hash_only:
                blocks = range(self.num_tokens // block_size)
                listed = [_as_read(extras.get(at)) for at in blocks] if extras else None
                keys = chain_keys(self._root, self._tokens, block_size, listed)
            elif self._is_other_servers_adapter:
                keys = []
            else:
                root = root_hash(self._cache_salt, self._adapter_digest)
                keys = short_hashes(root, self._tokens, block_size, extras)
            self._keys[block_size, is_hash_only] = keys
        return keys

    def prefix_key(self, num_tokens: int) -> int:
        images = b"".join(key for position, key in self._image_keys if position < num_tokens)
        return xxh3_64_intdigest(self._tokens[: num_tokens * TOKEN_BYTES] + images, self._root)
