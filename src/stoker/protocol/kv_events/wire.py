"""A batch of events as msgpack: `[time, events, data-parallel rank]`.

Every layout of vLLM and SGLang is read. The one written is that of vLLM 0.24 and later, with the
tokens or, for a worker's own feed, with a `hash_scheme` in their place.
"""

import struct
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from stoker.protocol.block_hash import HASH_SCHEME
from stoker.protocol.kv_events.events import (
    MAIN_TIER,
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    CacheGroup,
    KVEvent,
    pack_tokens,
    unpack_tokens,
)

MAX_BATCH_BYTES = 64 * 2**20
MAX_NAME_LENGTH = 1024  # of an adapter, a pod or a model

_HASH_MASK = 2**64 - 1
# Older vLLM releases send each event as an array, of these fields or the first of them.
_ARRAY_FIELDS = {
    "BlockStored": (
        "type",
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
        "lora_name",
        "extra_keys",
        "group_idx",
        "kv_cache_spec_kind",
    ),
    "BlockRemoved": ("type", "block_hashes", "medium", "group_idx"),
    "AllBlocksCleared": ("type",),
}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError, struct.error)

_decode = msgspec.msgpack.Decoder().decode
_encode = msgspec.msgpack.Encoder().encode


class Batch(NamedTuple):
    events: list[KVEvent]
    rank: int | None  # None if the batch itself is unreadable
    num_unreadable: int  # events; an unreadable batch counts as one
    num_elsewhere: int = 0  # events about storage that is not the publisher's own


def decode_batch(payload: bytes) -> Batch:
    """Never raises: what cannot be read is counted, and the rest is kept."""
    try:
        _, listed, *rest = _typed(_decode(payload), list)
        rank = _typed(rest[0] or 0, int) if rest else 0
        _typed(listed, list)
    except (msgspec.DecodeError, *_MALFORMED):
        return Batch([], None, 1)
    events = []
    num_unreadable = num_elsewhere = 0
    for given in listed:
        try:
            fields = given if type(given) is dict else _name_fields(given)
            if fields.get("ownership") is not None or fields.get("locality") == "REMOTE":
                num_elsewhere += 1
            else:
                events.append(_event(fields))
        except _MALFORMED:
            num_unreadable += 1
    return Batch(events, rank, num_unreadable, num_elsewhere)


def encode_batch(events: Iterable[KVEvent], *, reveals_prompts: bool = False) -> bytes:
    """Without `reveals_prompts`, hashes go without tokens, salt and adapter."""
    return _encode([time.time(), [_fields(event, reveals_prompts) for event in events], 0])


def _name_fields(array: list[Any]) -> dict[str, Any]:
    fields = dict(zip(_ARRAY_FIELDS[array[0]], array, strict=False))
    if isinstance(fields.get("lora_name"), dict):  # SGLang keeps the salt in that place
        fields |= fields.pop("lora_name")
    return fields


def _event(fields: dict[str, Any]) -> KVEvent:
    kind = fields["type"]
    if kind == "AllBlocksCleared":
        return CacheCleared()
    hashes = _hashes(fields["block_hashes"])
    tier = (fields.get("medium") or MAIN_TIER).lower()
    group = _typed(fields.get("group_idx") or 0, int)
    if kind == "BlockRemoved":
        return BlocksRemoved(hashes, tier, group)
    if kind != "BlockStored" or not hashes:
        raise ValueError(kind)

    token_ids = _typed(fields.get("token_ids") or [], list)
    if token_ids and type(token_ids[0]) is list:  # with EAGLE, each token comes with the next
        token_ids = [pair[0] for pair in token_ids]
    block_size = _typed(fields.get("block_size") or 0, int)
    if token_ids and block_size < 1:
        raise ValueError(block_size)
    parent = fields.get("parent_block_hash")
    spec = fields.get("kv_cache_spec_kind")
    event = BlocksStored(
        hashes,
        None if parent is None else _hashes([parent])[0],
        pack_tokens(token_ids),
        block_size,
        tier,
        group,
        spec is None or "full_attention" in spec or spec == "mla_attention",
        _lora_name(fields),
    )
    if (scheme := fields.get("hash_scheme")) is not None:
        if scheme != HASH_SCHEME or block_size < 1:
            raise ValueError(scheme)
        event.is_hash_only = True
    if (span := _typed(fields.get("resume_span") or 0, int)) > 0:
        event.resume_span = span
    if (salt := fields.get("request_cache_salt", fields.get("cache_salt"))) is not None:
        event.cache_salt = _typed(salt, str)
    if any(extra_keys := fields.get("extra_keys") or []):
        _read_extra_keys(event, extra_keys)
    return event


def _lora_name(fields: dict[str, Any]) -> str | None:
    if (name := fields.get("lora_name")) is not None:
        if len(_typed(name, str)) > MAX_NAME_LENGTH:
            raise ValueError(name)
        return str(name)
    # An adapter known only by its number must still not pass for the base model.
    return f"lora_id:{_typed(number, int)}" if (number := fields.get("lora_id")) else None


def _read_extra_keys(event: BlocksStored, extra_keys: list[Any]) -> None:
    """vLLM lists for each block, untagged: the adapter, images, the salt, prompt embeddings."""
    if len(extra_keys) != len(event.block_hashes):
        raise ValueError(extra_keys)
    event.extras = []
    for index, listed in enumerate(extra_keys):
        values = list(listed or ())
        if event.lora_name is not None and values[:1] == [event.lora_name]:
            del values[0]
        if index == 0 and event.parent_hash is None:
            event.cache_salt = next((value for value in values if type(value) is str), None)
            values = [value for value in values if type(value) is not str]
        event.extras.append(_encode(values) if values else b"")


def _hashes(given: list[Any]) -> list[int]:
    """As unsigned 64-bit numbers. Publishers send them signed, unsigned, or as whole digests."""
    if _typed(given, list) and type(given[0]) is bytes:
        return [int.from_bytes(digest[-8:]) for digest in given]
    return [number & _HASH_MASK for number in given]


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(kind)
    return value


def _fields(event: KVEvent, reveals_prompts: bool) -> dict[str, Any]:
    if isinstance(event, CacheCleared):
        return {"type": "AllBlocksCleared"}
    shared: dict[str, Any] = {"block_hashes": event.block_hashes, "medium": event.tier.upper()}
    if event.group:
        shared["group_idx"] = event.group
    if isinstance(event, BlocksRemoved):
        return {"type": "BlockRemoved", **shared}
    fields = {"type": "BlockStored", **shared, "block_size": event.block_size}
    if event.resume_span:
        kind = "sliding_window" if event.group == CacheGroup.WINDOW else "mamba"  # vLLM's names
        fields |= {"kv_cache_spec_kind": kind, "resume_span": event.resume_span}
    if not reveals_prompts:
        return fields | {"hash_scheme": HASH_SCHEME}
    fields |= {
        "parent_block_hash": event.parent_hash,
        "token_ids": unpack_tokens(event.tokens),
        "lora_id": None,
        "lora_name": event.lora_name,
    }
    adapter = [] if event.lora_name is None else [event.lora_name]
    # An image's key is a list, since a first block's bare text would be taken for its salt.
    extras = event.extras or [b""] * len(event.block_hashes)
    extra_keys: list[list[Any]] = [[*adapter, *[[each.hex()]] * bool(each)] for each in extras]
    if event.cache_salt is not None and event.parent_hash is None and extra_keys:
        extra_keys[0].append(event.cache_salt)
    if any(extra_keys):
        fields["extra_keys"] = [each or None for each in extra_keys]
    return fields
