"""Finds a request's blocks on the workers that the router has named, or has one compute them."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from typing import Any

import msgspec

from stoker.config.server import ServerConfig
from stoker.engine.kv_cache.changes import BlockKey
from stoker.engine.sequence import Sequence
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_transfer import PLAN_HEADER, Heirs, TransferPlan, signed_header
from stoker.protocol.request import GenerationRequest, TokenPrompt
from stoker.protocol.sampling_params import SamplingParams
from stoker.router.remotes.auth import worker_tls_context
from stoker.runtime.generation.shared_cache import SharedCache
from stoker.transfer.peer import Peer
from stoker.transfer.pull import PeerPull
from stoker.transfer.wire import MAX_BLOCKS
from stoker.utils.lanes import off_loop_if_large

# The router's plan for the request at hand.
current_plan: ContextVar[TransferPlan] = ContextVar("kv_plan", default=TransferPlan())  # noqa: B039

_DONOR_SECONDS = 3  # for which a worker that hands its cache over is asked, after its last word

_FORGET_SECONDS = 600  # after which an unused peer's connections are closed


class FleetPeers:
    """`Peers` over HTTP. It belongs to one event loop."""

    def __init__(self, config: ServerConfig) -> None:
        assert config.fleet_key is not None
        self.role = config.role
        self.fleet_key = config.fleet_key
        self.heirs: Heirs | None = None  # as a router last named them
        self._timeout = config.kv_transfer_timeout
        self._tls: ssl.SSLContext | None = None
        if config.worker_ca_certs is not None:
            self._tls = worker_tls_context(config.worker_ca_certs)
        self._peers: dict[str, Peer] = {}
        self._donors: dict[tuple[Peer, bytes], float] = {}  # until when, for each identity

    def peer(self, url: str) -> Peer:
        if url not in self._peers:
            self._peers[url] = Peer(url, self.fleet_key, self._timeout, self._tls)
        return self._peers[url]

    def end_rests(self) -> None:
        for peer in self._peers.values():
            peer.end_rest()

    @property
    def avoided(self) -> tuple[str, ...]:
        return tuple(url for url, peer in self._peers.items() if peer.is_avoided)

    def note_donor(self, peer: Peer, cache: SharedCache, has_left: bool = False) -> None:
        """Routers have dropped a draining worker, though it has blocks that no other has yet."""
        self._donors[peer, cache.identity] = 0 if has_left else time.monotonic() + _DONOR_SECONDS

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._forget_unused())
        try:
            yield
        finally:
            task.cancel()
            for peer in list(self._peers.values()):
                await peer.close()

    def search(
        self,
        cache: SharedCache,
        request: GenerationRequest,
        sequences: list[Sequence],
        offers: ExitStack,
    ) -> Coroutine[Any, Any, None] | None:
        plan, now = current_plan.get(), time.monotonic()
        for sequence in sequences:
            sequence.num_reused_tokens = plan.num_reused_tokens
        self._donors = {donor: until for donor, until in self._donors.items() if until > now}
        sources = [self.peer(url) for url in plan.sources]
        sources += (peer for peer, own in self._donors if own == cache.identity)
        if not (sources or plan.prefiller):
            return None
        return self._search(cache, request, sequences, offers, plan, sources)

    async def _search(
        self,
        cache: SharedCache,
        request: GenerationRequest,
        sequences: list[Sequence],
        offers: ExitStack,
        plan: TransferPlan,
        sources: list[Peer],
    ) -> None:
        # The choices of a prompt have the same blocks, until they generate.
        distinct = {each if each.num_generated else each.prompt: each for each in sequences}
        size = sum(len(each.token_ids) for each in distinct.values())
        if not (
            hashes := await off_loop_if_large(size, partial(_lacking, cache, distinct.values()))
        ):
            return
        if plan.prefiller is not None:
            prefiller = self.peer(plan.prefiller)
            with suppress(StokerError):  # this worker then computes the prompt itself
                await self._prefill(prefiller, cache, request, sequences, plan)
                sources = [prefiller]

        async def lookup(peer: Peer) -> tuple[Peer, list[BlockKey]]:
            with suppress(StokerError):
                return peer, await peer.lookup(cache, hashes, self.role == "prefill")
            return peer, []

        for peer, keys in await asyncio.gather(*map(lookup, dict.fromkeys(sources))):
            offers.enter_context(cache.connector.offering(PeerPull(peer, cache), keys))

    async def _prefill(
        self,
        peer: Peer,
        cache: SharedCache,
        request: GenerationRequest,
        sequences: list[Sequence],
        plan: TransferPlan,
    ) -> None:
        """The peer's one token is dropped, so that all of the answer is sampled here."""
        firsts = [next(choices) for _, choices in groupby(sequences, lambda each: each.prompt)]
        if request.has_images:  # which tokens do not carry
            prefill = msgspec.structs.replace(request, progress={}, echo=False)
        else:
            prompts = [TokenPrompt(list(each.token_ids)) for each in firsts]
            prefill = GenerationRequest(prompts, request.params, request.model, request.cache_salt)
        # A keep_alive of 0 would unload its model before the pull.
        keep_alive = request.keep_alive or None
        prefill = msgspec.structs.replace(
            prefill,
            params=SamplingParams(max_tokens=1),
            priority=request.priority,
            keep_alive=keep_alive,
        )
        its_plan = TransferPlan(plan.prefiller_sources, num_reused_tokens=plan.num_reused_tokens)
        own_plan = signed_header(self.fleet_key, its_plan)
        num_cached = await peer.prefill(
            cache, prefill, {PLAN_HEADER: own_plan}, plan.prefill_seconds
        )
        cache.remote_prefills.inc()
        for index, sequence in enumerate(firsts):
            sequence.max_cached_tokens = num_cached.get(index)

    async def _forget_unused(self) -> None:
        while True:
            await asyncio.sleep(_FORGET_SECONDS)
            for url, peer in list(self._peers.items()):
                if time.monotonic() > peer.used_at + _FORGET_SECONDS and not peer.is_in_use:
                    await self._peers.pop(url).close()


def _lacking(cache: SharedCache, sequences: Iterable[Sequence]) -> list[bytes]:
    """The hashes that the sequences could start after, of which some block is not here."""
    size, hashes = cache.block_size, dict[bytes, None]()
    for sequence in sequences:
        for index in range(sequence.first_wanted // size):
            block_hash = sequence.block_hash(index, size)
            if not all(cache.holds((group, block_hash)) for group in cache.groups):
                hashes[block_hash] = None
    return list(hashes)[:MAX_BLOCKS]
