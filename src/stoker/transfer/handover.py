"""A draining worker hands its hot prefixes to its heirs, so that a restart does not lose them."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import aclosing

from stoker.engine.kv_cache.connectors.block_load import STEP_BYTES
from stoker.engine.kv_cache.exchange import Prefix
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.kv_events.events import CacheGroup
from stoker.runtime.generation.shared_cache import SharedCache
from stoker.runtime.generation.worker import LLMWorker
from stoker.transfer import wire
from stoker.transfer.peer import Peer
from stoker.transfer.peers import FleetPeers
from stoker.transfer.pull import FETCH_SECONDS

logger = logging.getLogger(__name__)

_PASS_SECONDS = 0.5  # between passes over what running requests have added
_POLL_SECONDS = 0.02


async def hand_over(peers: FleetPeers, models: Iterable[LLMWorker]) -> None:
    """The donor's side."""
    peers.end_rests()  # an heir that was silent may be well again, and there is no later chance
    shared = ((each, each.shared_cache) for each in models if not each.has_failed)
    await asyncio.gather(*(_Handover(peers, cache).run(each) for each, cache in shared if cache))


class _Handover:
    """Of one model."""

    def __init__(self, peers: FleetPeers, cache: SharedCache) -> None:
        self._peers = peers
        self._cache = cache
        self._given: dict[bytes, Peer] = {}  # by the hash of a full-attention block
        self._num_blocks: Counter[Peer] = Counter()
        self._failed: set[Peer] = set()
        self._full: set[Peer] = set()  # of what they have used since; a later pass is hotter
        self._announced_at = 0.0

    async def run(self, model: LLMWorker) -> None:
        """Ends after a pass that began with no request running, unless it is cancelled first."""
        used_since = -math.inf
        try:
            while True:
                is_last, began_at = not model.has_requests, time.monotonic()
                await self._pass(used_since)
                if is_last:
                    return
                used_since = began_at
                while model.has_requests and time.monotonic() < began_at + _PASS_SECONDS:
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            if num_tokens := self._num_blocks.total() * self._cache.block_size:
                urls = ", ".join(heir.url for heir in self._num_blocks)
                logger.info("Handed %d cached tokens over to %s", num_tokens, urls)

    async def _pass(self, used_since: float) -> None:
        self._full.clear()
        await self._announce()
        for prefix in await self._cache.hot_prefixes() if self._heirs() else ():
            if prefix.used_at < used_since or not self._heirs():
                return
            await self._announce()
            chain = [each.block_hash for each in prefix.contents if each.group is CacheGroup.FULL]
            while chain[-1] not in self._given and (heirs := self._heirs()):
                # A chat's turns share most of their blocks, and so go to the same heir.
                heir = self._given.get(chain[len(chain) // 2])
                if heir is None or heir not in heirs:
                    heir = min(heirs, key=self._num_blocks.__getitem__)
                if await self._offer(heir, prefix):
                    self._num_blocks[heir] += sum(each not in self._given for each in chain)
                    self._given |= dict.fromkeys(chain, heir)

    async def _announce(self) -> None:
        """An empty prefix tells an heir that its requests may find blocks here."""
        if time.monotonic() >= self._announced_at + _PASS_SECONDS:
            self._announced_at = time.monotonic()
            await asyncio.gather(*(self._offer(heir, Prefix([], 0)) for heir in self._heirs()))

    async def _offer(self, heir: Peer, prefix: Prefix) -> bool:
        assert self._peers.heirs is not None
        try:
            if await heir.hand_over(self._cache, self._peers.heirs.own_url, prefix):
                return True
            self._full.add(heir)
        except StokerError:
            self._failed.add(heir)
        return False

    def _heirs(self) -> list[Peer]:
        named = self._peers.heirs
        urls = named.urls.get(self._cache.identity.hex(), ()) if named else ()
        return [
            heir for heir in map(self._peers.peer, urls) if heir not in self._failed | self._full
        ]


async def inherit(peers: FleetPeers, cache: SharedCache, query: wire.HandoverQuery) -> bool:
    """The heir's side: pulls what it lacks of a prefix. Returns whether it can take more."""
    if not all(each.is_sound and each.group in cache.groups for each in query.contents):
        raise RequestError("a block's content does not match its hash", "contents")
    donor, loop = peers.peer(query.donor), asyncio.get_running_loop()
    peers.note_donor(donor, cache)
    prefix = Prefix(query.contents, time.monotonic() - query.idle_seconds)
    lacking = (each.key for each in prefix.contents if not cache.is_in_memory(each.key))
    for keys in wire.in_pieces(lacking, cache.block_bytes, STEP_BYTES):
        try:
            async with aclosing(donor.blocks(cache, keys, loop.time() + FETCH_SECONDS)) as stream:
                blocks = dict(zip(keys, [data async for data in stream], strict=False))
        except StokerError:
            return False
        peers.note_donor(donor, cache)
        if not await cache.adopt(prefix, blocks):
            return False
        if len(blocks) < len(keys):  # the donor's own requests have evicted the rest
            break
    return True
