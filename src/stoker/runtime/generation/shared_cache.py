"""A language model's KV cache as the event loop shares it with the fleet, through transfer/."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, TypeVar

from stoker.engine import sequence
from stoker.engine.engine import Engine
from stoker.engine.kv_cache.changes import BlockKey
from stoker.engine.kv_cache.connectors.peers import PeerConnector, PullSpeed
from stoker.engine.kv_cache.exchange import Prefix
from stoker.protocol.arrays import Bytes
from stoker.protocol.errors import UnavailableError
from stoker.protocol.kv_transfer import TransferStatus, WorkerRole
from stoker.protocol.request import GenerationRequest
from stoker.runtime.metric_families import ModelSeries

T = TypeVar("T")

_POLL_SECONDS = 0.1  # between looks at whether the model thread has dropped the model


class Peers(Protocol):
    """The other workers of a fleet."""

    @property
    def role(self) -> WorkerRole: ...

    @property
    def avoided(self) -> tuple[str, ...]:
        """As in a `TransferStatus`."""

    def search(
        self,
        cache: "SharedCache",
        request: GenerationRequest,
        sequences: list[sequence.Sequence],
        offers: ExitStack,
    ) -> Coroutine[Any, Any, None] | None:
        """What offers the cache the peers' blocks for the request, until `offers` is closed.

        None if no peer is known to have any.
        """


class SharedCache:
    def __init__(
        self,
        engine: Engine,
        identity: bytes,
        series: ModelSeries,
        between_steps: Callable[[Callable[[], None]], None],
        announce: Callable[[], None],
    ) -> None:
        """The engine must not have run yet. `announce` sends the KV events that are due."""
        self.identity = identity
        self.block_size = engine.limits.block_size
        self.connector = PeerConnector()
        exchange = self._exchange = engine.share_cache(self.connector)
        self.groups, self.block_bytes = exchange.groups, exchange.block_bytes
        self.holds, self.is_in_memory = exchange.holds, exchange.is_in_memory
        self.sent_bytes = series.counter("kv_transfer_sent_bytes")
        self.received_bytes = series.counter("kv_transfer_received_bytes")
        self.failures = series.counter("kv_transfer_failures")
        self.remote_prefills = series.counter("remote_prefills")
        self._between_steps = between_steps
        self._announce = announce
        self._speed = PullSpeed()
        self._is_closed = False

    def close(self) -> None:
        """When its model takes no more steps. On any thread."""
        self._is_closed = True

    def status(self, peers: Peers) -> TransferStatus:
        speed = self._speed.seconds_per_token(time.monotonic())
        return TransferStatus(self.identity.hex(), peers.role, speed, peers.avoided)

    def record_pull(self, num_tokens: int, seconds: float) -> None:
        self._speed.record(num_tokens, seconds, time.monotonic())

    def note_lookup(self, hashes: Sequence[bytes], is_move: bool) -> None:
        """A peer is about to pull those blocks. On any thread. Unless `is_move`, both keep them."""
        if runs := self._exchange.runs_of(hashes):
            self._between_steps(partial(self._exchange.touch, runs))
            if is_move:
                self._exchange.expect_move(runs)

    def note_sent(self, keys: Sequence[BlockKey]) -> None:
        """A prefix that a peer has pulled whole is then a duplicate here, and is evicted first."""
        if runs := self._exchange.take_moved(keys):
            self._between_steps(partial(self._exchange.demote, runs))

    async def read(self, keys: Sequence[BlockKey]) -> list[Bytes]:
        """The blocks, from memory or the disk, up to the first that is not here."""
        run = asyncio.to_thread if self._exchange.can_read_during_step else self._on_model_thread
        in_memory = await run(lambda: [self._exchange.read(key) for key in keys])
        loads = [
            self._exchange.load(key) if data is None else None
            for key, data in zip(keys, in_memory, strict=True)
        ]
        blocks = []
        for data, load in zip(in_memory, loads, strict=True):
            if (data := await asyncio.wrap_future(load) if load else data) is None:
                break
            blocks.append(data)
        return blocks

    async def hot_prefixes(self) -> Iterator[Prefix]:
        return await self._on_model_thread(self._exchange.hot_prefixes)

    async def adopt(self, prefixes: Sequence[Prefix], blocks: Mapping[BlockKey, Bytes]) -> int:
        """As `BlockExchange.adopt`."""

        def adopt() -> int:
            count = self._exchange.adopt(prefixes, blocks)
            self._announce()
            return count

        return await self._on_model_thread(adopt)

    async def _on_model_thread(self, work: Callable[[], T]) -> T:
        """Raises UnavailableError if the model has died or been unloaded."""
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                result.set_result(work())

        self._between_steps(run)
        waiting = asyncio.wrap_future(result)
        try:
            while not (await asyncio.wait([waiting], timeout=_POLL_SECONDS))[0]:
                if self._is_closed:
                    raise UnavailableError("the model is no longer loaded")
            return waiting.result()
        finally:
            waiting.cancel()
