"""KV transfer in simulated time: the real connector and exchange, over links that are finite."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from stoker.backends.base import PerGroup
from stoker.engine.kv_cache.changes import BlockKey
from stoker.engine.kv_cache.connectors.peers import PeerConnector, PullSpeed
from stoker.engine.kv_cache.exchange import BlockExchange
from stoker.engine.sequence import Sequence
from stoker.protocol.arrays import Bytes
from stoker.protocol.kv_events.events import CacheGroup
from stoker.protocol.kv_transfer import TransferStatus
from stoker.tools.simulate.clock import Clock
from stoker.tools.simulate.worker import Hardware, TimedWorker
from stoker.transfer.pull import FETCH_SECONDS

_NO_BYTES = np.empty(0, np.uint8)


@dataclass(frozen=True)
class Network:
    """Each worker has one link, to a switch that is never the limit."""

    bytes_per_second: float  # of a link, in each direction
    latency_seconds: float  # from one worker to another
    bytes_per_token: int


class _NoStorage:
    """A `BlockStorage` whose blocks have a size, but no content."""

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = PerGroup(block_bytes)

    def read_block(self, kind: CacheGroup, block: int) -> Bytes:
        return _NO_BYTES

    def write_block(self, kind: CacheGroup, block: int, data: Bytes) -> None:
        pass

    def copy_state(self, source: int, target: int) -> None:
        pass


class Node:
    """A worker and its link. Blocks cross a link one at a time, so transfers take turns on it."""

    def __init__(
        self, hardware: Hardware, network: Network, clock: Clock, on_block: Callable[[], None]
    ) -> None:
        """`on_block` is called when a block that the worker asked for has come, or is lost."""
        self._network = network
        self._clock = clock
        self._on_block = on_block
        self._block_size = hardware.block_size
        self._block_bytes = hardware.block_size * network.bytes_per_token
        self._connector = PeerConnector()
        storage = _NoStorage(self._block_bytes)
        self.worker = TimedWorker(hardware, storage, self._connector)
        self._exchange = BlockExchange(self.worker.scheduler.cache.pools, storage, None)
        self._speed = PullSpeed()
        self._sends_until = self._receives_until = self._timed_until = 0.0
        self.received_bytes = 0

    def status(self) -> TransferStatus:
        return TransferStatus("model", "both", self._speed.seconds_per_token(self._clock.now))

    def look_up(self, sequence: Sequence, source: "Node", offers: ExitStack) -> None:
        """Offers the worker what it lacks and `source` has, until `offers` is closed."""
        size = self._block_size
        hashes = (sequence.block_hash(at, size) for at in range(sequence.first_wanted // size))
        lacking = [each for each in hashes if not self._exchange.holds((CacheGroup.FULL, each))]
        source._exchange.touch(runs := source._exchange.runs_of(lacking))
        source._exchange.expect_move(runs)
        keys = list(filter(source._exchange.holds, ((CacheGroup.FULL, each) for each in lacking)))
        offers.enter_context(self._connector.offering(_Pull(self, source), keys))

    def fetch(self, pull: "_Pull", key: BlockKey, result: Future[Bytes | None]) -> None:
        now, source, latency = self._clock.now, pull.source, self._network.latency_seconds
        leaves_at = max(now + latency, source._sends_until, self._receives_until)
        sent_at = leaves_at + self._block_bytes / self._network.bytes_per_second
        is_late = sent_at + latency > now + FETCH_SECONDS
        if not is_late:
            source._sends_until = self._receives_until = sent_at
            self.received_bytes += self._block_bytes
        ends_at = min(sent_at + latency, now + FETCH_SECONDS)
        self._clock.call_at(ends_at, partial(self._receive, pull, key, result, now, is_late))

    def _receive(
        self,
        pull: "_Pull",
        key: BlockKey,
        result: Future[Bytes | None],
        asked_at: float,
        is_late: bool,
    ) -> None:
        """The source must still have the block now, and not only when it began to send it."""
        if not result.set_running_or_notify_cancel():
            return
        now, exchange = self._clock.now, pull.source._exchange
        data = None if is_late or pull.has_failed else exchange.read(key)
        if data is None:
            pull.has_failed = True
        else:
            exchange.demote(exchange.take_moved([key]))
        seconds, self._timed_until = now - max(asked_at, self._timed_until), now
        self._speed.record(0 if data is None else self._block_size, seconds, now)
        result.set_result(data)
        self._on_block()


@dataclass(eq=False)
class _Pull:
    """A `Pull`."""

    node: Node
    source: Node
    has_failed: bool = False

    def fetch(self, key: BlockKey) -> Future[Bytes | None]:
        self.node.fetch(self, key, result := Future[Bytes | None]())
        return result
