"""A draining worker hands its hot prefixes to its heirs, so that a restart does not lose them."""

import asyncio
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from itertools import chain

from stoker.engine.kv_cache.changes import BlockKey
from stoker.engine.kv_cache.connectors.block_load import STEP_BYTES
from stoker.engine.kv_cache.exchange import Prefix
from stoker.protocol.errors import RequestError, StokerError, UnavailableError
from stoker.protocol.kv_events.events import CacheGroup
from stoker.runtime.generation.shared_cache import SharedCache
from stoker.runtime.generation.worker import LLMWorker
from stoker.transfer import wire
from stoker.transfer.peer import Peer
from stoker.transfer.peers import FleetPeers
from stoker.transfer.pull import FETCH_SECONDS

logger = logging.getLogger(__name__)

# A pass starts again from the hottest prefix, so that what running requests add does not wait.
_MIN_PASS_SECONDS, _MAX_PASS_SECONDS = 0.5, 2
_POLL_SECONDS = 0.02


async def hand_over(peers: FleetPeers, models: Callable[[], Iterable[LLMWorker]]) -> None:
    """The donor's side."""
    peers.end_rests()  # an heir that was silent may be well again, and there is no later chance
    shared = ((each, each.shared_cache) for each in models())
    await asyncio.gather(*(_Handover(peers, cache).run(each) for each, cache in shared if cache))


class _Handover:
    """Of one model. In each round, every heir is offered about one piece, all at once."""

    def __init__(self, peers: FleetPeers, cache: SharedCache) -> None:
        self._peers = peers
        self._cache = cache
        self._given: dict[BlockKey, Peer] = {}
        self._num_bytes: Counter[Peer] = Counter()  # offered to each
        # The time of last use up to which each has no room for a prefix; inf once it has failed.
        self._refuses_up_to: defaultdict[Peer, float] = defaultdict(lambda: -math.inf)
        self._listed_at = 0.0

    async def run(self, model: LLMWorker) -> None:
        """Ends after a whole pass that began with no request running, or when it is cancelled."""
        try:
            with suppress(UnavailableError):  # the model has died, or been unloaded
                while True:
                    is_idle, began_at = not model.has_requests, time.monotonic()
                    is_whole = await self._pass(began_at + _MAX_PASS_SECONDS)
                    if is_whole and is_idle:
                        break
                    rest_until = began_at + _MIN_PASS_SECONDS if is_whole else 0
                    while model.has_requests and time.monotonic() < rest_until:
                        await asyncio.sleep(_POLL_SECONDS)
            await self._round({}, is_last=True)
        finally:
            counts = Counter(h for key, h in self._given.items() if key[0] is CacheGroup.FULL)
            if num_tokens := counts.total() * self._cache.block_size:
                urls = ", ".join(heir.url for heir in counts)
                logger.info("Handed %d cached tokens over to %s", num_tokens, urls)

    async def _pass(self, ends_at: float) -> bool:
        """Returns whether nothing is left that an heir would take."""
        if not self._heirs():
            return True
        self._listed_at = time.monotonic()
        prefixes = await self._cache.hot_prefixes()
        while time.monotonic() < ends_at:
            batches, prefixes = self._deal(prefixes)
            if not await self._round(batches):
                return False
            if not batches:
                return True
        return False

    def _deal(
        self, prefixes: Iterator[Prefix]
    ) -> tuple[dict[Peer, list[Prefix]], Iterator[Prefix]]:
        """The next round's batches, and the prefixes that are left."""
        batches: dict[Peer, list[Prefix]] = {}
        dealt: dict[BlockKey, Peer] = {}
        num_blocks: Counter[Peer] = Counter()
        before, all_heirs = self._num_bytes.copy(), self._heirs()
        for contents, used_at in prefixes:
            prefix = Prefix(contents[: wire.MAX_BLOCKS], used_at)
            if not (heirs := [each for each in all_heirs if self._refuses_up_to[each] < used_at]):
                break
            keys = [each.key for each in prefix.contents]
            if all(key in self._given for key in keys):
                continue
            # A chat's turns share most of their blocks, and so go to the same heir.
            middle = keys[sum(group is CacheGroup.FULL for group, _ in keys) // 2]
            heir = dealt.get(middle) or self._given.get(middle)
            if heir is None or heir not in heirs:
                heir = min(heirs, key=self._num_bytes.__getitem__)
            is_full = self._num_bytes[heir] - before[heir] >= STEP_BYTES
            if is_full or num_blocks[heir] + len(keys) > wire.MAX_BLOCKS:
                return batches, chain([prefix], prefixes)
            new = [key for key in keys if (dealt.get(key) or self._given.get(key)) is not heir]
            self._num_bytes[heir] += sum(self._cache.block_bytes[group] for group, _ in new)
            num_blocks[heir] += len(keys)
            dealt |= dict.fromkeys(new, heir)
            batches.setdefault(heir, []).append(prefix)
        return batches, iter(())

    async def _round(self, batches: dict[Peer, list[Prefix]], is_last: bool = False) -> bool:
        """Returns whether all were taken. An heir with no batch still hears of this donor."""

        async def offer(heir: Peer, batch: list[Prefix]) -> bool:
            assert self._peers.heirs is not None
            try:
                count = await heir.hand_over(self._cache, self._peers.heirs.own_url, batch, is_last)
            except StokerError:
                self._refuses_up_to[heir] = math.inf
                return not batch
            self._given |= {each.key: heir for prefix in batch[:count] for each in prefix.contents}
            if count < len(batch):
                # A running request's prefix is as hot as any can be, and would be offered forever.
                is_running = batch[count].used_at >= self._listed_at
                self._refuses_up_to[heir] = math.inf if is_running else batch[count].used_at
            return count >= len(batch)

        offers = (offer(heir, batches.get(heir, [])) for heir in self._heirs())
        return all(await asyncio.gather(*offers))

    def _heirs(self) -> list[Peer]:
        named = self._peers.heirs
        urls = named.urls.get(self._cache.identity.hex(), ()) if named else ()
        return [
            heir for heir in map(self._peers.peer, urls) if self._refuses_up_to[heir] < math.inf
        ]


async def inherit(peers: FleetPeers, cache: SharedCache, query: wire.HandoverQuery) -> int:
    """The heir's side: pulls what it lacks. Returns for how many of the prefixes it had room."""
    now, loop = time.monotonic(), asyncio.get_running_loop()
    prefixes = [Prefix(each.contents, now - each.idle_seconds) for each in query.prefixes]
    contents = {each.key: each for prefix in prefixes for each in prefix.contents}
    if not all(each.is_sound and each.group in cache.groups for each in contents.values()):
        raise RequestError("a block's content does not match its hash", "prefixes")
    donor = peers.peer(query.donor)
    peers.note_donor(donor, cache, has_left=query.is_last)
    lacking = (key for key in contents if not cache.is_in_memory(key))
    for keys in wire.in_pieces(lacking, cache.block_bytes, STEP_BYTES):
        try:
            async with aclosing(donor.blocks(cache, keys, loop.time() + FETCH_SECONDS)) as stream:
                blocks = dict(zip(keys, [data async for data in stream], strict=False))
            peers.note_donor(donor, cache)
            async with asyncio.timeout(FETCH_SECONDS):
                count = await cache.adopt(prefixes, blocks)
        except (StokerError, TimeoutError) as error:
            cause = str(error) or "its step did not end in time"
            raise UnavailableError(f"it could not take the blocks: {cause}") from None
        # If some are missing, the donor's own requests have evicted them.
        if count < len(prefixes) or len(blocks) < len(keys):
            return count
    return len(prefixes)
