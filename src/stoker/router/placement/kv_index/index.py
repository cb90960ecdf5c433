"""The KV index: events go in, and the length of each cache's match for a prompt comes out."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.config.engine import DEFAULT_MAX_INDEX_ENTRIES
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import (
    MAIN_TIER,
    BlocksRemoved,
    BlocksStored,
    CacheId,
    KVEvent,
)
from stoker.router.placement.kv_index.group import CacheGroupIndex, ResumeBlocks, is_aligned
from stoker.router.placement.kv_index.keys import KeyScheme, PromptKeys
from stoker.router.placement.kv_index.tiers import Holders, Tiers, longest_prefixes

MAX_CACHES = 4096
_MAX_GROUPS = 32  # in one cache
_MAX_LORA_NAMES = 1024  # in one cache
_SPARE_RESUME_BLOCKS = 1024  # in a group, beyond one for each of the cache's entries


class Match(NamedTuple):
    num_tokens: int  # in the longest unbroken prefix of whole blocks
    weighted_tokens: float  # each counted at the weight of its best tier


@dataclass
class _Cache:
    groups: dict[int, CacheGroupIndex] = field(default_factory=dict)
    resume_groups: dict[int, ResumeBlocks] = field(default_factory=dict)
    lora_names: set[str] = field(default_factory=set)


class KVIndex:
    """An entry is one block on one tier of one cache. Safe to call from several threads."""

    def __init__(
        self,
        tier_weights: Mapping[str, float] | None = None,
        max_entries: int = DEFAULT_MAX_INDEX_ENTRIES,
    ) -> None:
        if not isinstance(max_entries, int) or max_entries < 1:
            raise StokerError(f"max_entries must be a positive integer, not {max_entries!r}")
        self._tiers = Tiers(tier_weights)
        self._max_entries = max_entries
        self._lock = threading.RLock()
        self._holders: dict[str, Holders] = {tier: {} for tier in self._tiers.weights}
        self._caches: OrderedDict[CacheId, _Cache] = OrderedDict()  # the longest silent first
        self._group_of_bit: dict[int, CacheGroupIndex] = {}
        self._bits_in_use = 0
        self._group_masks: dict[str, dict[KeyScheme, int]] = {}  # by model: its groups' bits
        self.num_entries = 0
        self.num_events = 0
        self.num_trimmed = 0  # entries forgotten to stay within max_entries
        self.skipped: Counter[str] = Counter()  # events, by reason

    def apply(self, cache_id: CacheId, events: Iterable[KVEvent]) -> None:
        with self._lock:
            if cache_id in self._caches:
                self._caches.move_to_end(cache_id)
            for event in events:
                self.num_events += 1
                if isinstance(event, BlocksStored):
                    if reason := self._store(cache_id, event):
                        self.skipped[reason] += 1
                elif isinstance(event, BlocksRemoved):
                    self._remove(cache_id, event)
                else:
                    self.clear(cache_id)
            if self.num_entries > self._max_entries:
                self._trim()

    def count_skipped(self, reason: str, count: int = 1) -> None:
        """Counts what was lost or unreadable before it became an event."""
        with self._lock:
            self.skipped[reason] += count

    def clear(self, cache_id: CacheId) -> None:
        with self._lock:
            for group in self._caches.pop(cache_id, _Cache()).groups.values():
                self._drop(group)

    def clear_pod(self, pod: str) -> None:
        with self._lock:
            for cache_id in [cache_id for cache_id in self._caches if cache_id.pod == pod]:
                self.clear(cache_id)

    def match(self, model: str, prompt: PromptKeys) -> dict[CacheId, Match]:
        """Each cache's longest prefix of the prompt. A cache with no block of it is left out."""
        matches: dict[CacheId, Match] = {}
        groups_seen: Counter[CacheId] = Counter()  # for hybrid models
        with self._lock:
            weights = self._tiers.weights
            tiers = [(weights[tier], holders) for tier, holders in self._holders.items() if holders]
            for key_scheme, mask in self._group_masks.get(model, {}).items() if tiers else ():
                keys, size = prompt.keys(*key_scheme), key_scheme.block_size
                for bit, length, weight in longest_prefixes(keys, mask, tiers):
                    cache_id = self._group_of_bit[bit].cache
                    usable = length
                    for resume in self._caches[cache_id].resume_groups.values():
                        usable = resume.usable(keys, usable)
                    if not usable:
                        continue
                    match = Match(usable * size, weight * size * usable / length)
                    matches[cache_id] = min(match, matches.get(cache_id, match))
                    if len(self._caches[cache_id].groups) > 1:
                        groups_seen[cache_id] += 1
            for cache_id, count in groups_seen.items():
                if count < len(self._caches[cache_id].groups):
                    del matches[cache_id]
        return matches

    def holds_prompt(self, cache_id: CacheId, prompt: PromptKeys) -> bool:
        """Whether the cache has the prompt's last full block, which is quicker than a match."""
        with self._lock:
            for group in self._caches.get(cache_id, _Cache()).groups.values():
                for key in prompt.keys(*group.key_scheme)[-1:]:
                    return any(tier.get(key, 0) & group.bit for tier in self._holders.values())
            return False

    def block_sizes(self, model: str) -> list[int]:
        with self._lock:
            return list({key_scheme.block_size for key_scheme in self._group_masks.get(model, ())})

    def block_size(self, cache_id: CacheId) -> int | None:
        with self._lock:
            groups = self._caches.get(cache_id, _Cache()).groups.values()
            return max((group.block_size for group in groups), default=None)

    def base_model(self, lora_name: str) -> str | None:
        """The model of a cache that has announced blocks of this adapter."""
        with self._lock:
            if lora_name in self._group_masks:
                return None
            caches = self._caches.items()
            return next((key.model for key, cache in caches if lora_name in cache.lora_names), None)

    def entries_by_cache(self) -> dict[CacheId, int]:
        with self._lock:
            return {
                cache_id: sum(group.num_entries for group in cache.groups.values())
                for cache_id, cache in self._caches.items()
            }

    def _store(self, cache_id: CacheId, event: BlocksStored) -> str | None:
        """Returns why the event was skipped, if that is worth counting."""
        cache = self._caches.get(cache_id)
        if event.resume_span:
            return self._store_resume_blocks(cache, event)
        group = cache.groups.get(event.group) if cache else None
        # The first store seen may have been of a partial block. Only the main tier can tell,
        # since a lower one may store several blocks as one.
        if group is None or (event.block_size > group.block_size and event.tier == MAIN_TIER):
            if not (event.tokens or event.is_hash_only):
                return "unknown_block"
            if cache and not event.is_full_attention and _has_full_attention(cache):
                return None
            if not is_aligned(event):
                return "misaligned"
            if cache and len(cache.groups) >= _MAX_GROUPS:
                return "too_many_groups"
            group = self._add_group(cache_id, event)
        if event.lora_name is not None:
            names = self._caches[cache_id].lora_names
            if len(names) < _MAX_LORA_NAMES:
                names.add(event.lora_name)
        before = group.num_entries
        reason = group.store(event, self._tiers.name(event.tier))
        self.num_entries += group.num_entries - before
        return reason

    def _store_resume_blocks(self, cache: _Cache | None, event: BlocksStored) -> str | None:
        if cache is None or (first_group := cache.groups.get(0)) is None:
            return "unknown_block"
        if event.group not in cache.resume_groups and len(cache.resume_groups) >= _MAX_GROUPS:
            return "too_many_groups"
        resume = cache.resume_groups.setdefault(event.group, ResumeBlocks(event.resume_span))
        tier, max_blocks = (
            self._tiers.name(event.tier),
            first_group.num_entries + _SPARE_RESUME_BLOCKS,
        )
        for block_hash in event.block_hashes:
            if (key := first_group.key(block_hash)) is not None:
                resume.add(tier, block_hash, key, max_blocks)
        return None

    def _remove(self, cache_id: CacheId, event: BlocksRemoved) -> None:
        cache = self._caches.get(cache_id)
        if cache and (resume := cache.resume_groups.get(event.group)):
            resume.remove(self._tiers.name(event.tier), event.block_hashes)
        if cache and (group := cache.groups.get(event.group)):
            before = group.num_entries
            group.remove(event.block_hashes, self._tiers.name(event.tier))
            self.num_entries -= before - group.num_entries

    def _add_group(self, cache_id: CacheId, event: BlocksStored) -> CacheGroupIndex:
        if cache_id not in self._caches and len(self._caches) >= MAX_CACHES:
            self.clear(next(iter(self._caches)))
        groups = self._caches.setdefault(cache_id, _Cache()).groups
        # Windowed and recurrent groups are followed only in a model that has no full attention.
        for number, old in list(groups.items()):
            if number == event.group or (event.is_full_attention and not old.is_full_attention):
                self._drop(groups.pop(number))
        bit = ~self._bits_in_use & (self._bits_in_use + 1)  # the lowest that is free
        self._bits_in_use |= bit
        group = CacheGroupIndex(cache_id, bit, event, self._holders)
        groups[event.group] = self._group_of_bit[bit] = group
        masks = self._group_masks.setdefault(cache_id.model, {})
        masks[group.key_scheme] = masks.get(group.key_scheme, 0) | bit
        return group

    def _drop(self, group: CacheGroupIndex) -> None:
        self.num_entries -= group.num_entries
        group.trim(group.num_entries)
        del self._group_of_bit[group.bit]
        self._bits_in_use ^= group.bit
        masks = self._group_masks[group.cache.model]
        masks[group.key_scheme] ^= group.bit
        if not masks[group.key_scheme]:
            del masks[group.key_scheme]
        if not masks:
            del self._group_masks[group.cache.model]

    def _trim(self) -> None:
        """Drops entries, first from the longest silent cache, whose pod is likeliest to be gone."""
        for cache in self._caches.values():
            for group in cache.groups.values():
                count = min(self.num_entries - self._max_entries, group.num_entries)
                group.trim(count)
                self.num_entries -= count
                self.num_trimmed += count
            if self.num_entries <= self._max_entries:
                return


def _has_full_attention(cache: _Cache) -> bool:
    return any(group.is_full_attention for group in cache.groups.values())
