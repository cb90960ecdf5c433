"""One policy's run over a fleet, in simulated time."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from stoker.config.engine import PolicyName
from stoker.engine.sequence import Sequence
from stoker.engine.tokens import SharedPrompt
from stoker.protocol.kv_events.events import CacheId
from stoker.router.placement.balancer import Balancer
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.lease import Lease, RequestInfo
from stoker.router.placement.target import Target
from stoker.tools.simulate.clock import Clock
from stoker.tools.simulate.network import Network, Node
from stoker.tools.simulate.traffic import Arrival
from stoker.tools.simulate.worker import Hardware, TimedWorker

_HEALTH_CHECK_SECONDS = 2  # between the workers' reports of how fast they pull


@dataclass
class Outcome:
    ttft_seconds: list[float] = field(default_factory=list)
    hit_tokens: int = 0  # moved ones included
    computed_tokens: list[int] = field(default_factory=list)  # by worker, output included
    moved_tokens: int = 0
    network_bytes: int = 0


@dataclass
class _InFlight:
    lease: Lease
    arrived_at: float | None  # None after its first token
    offers: ExitStack = field(default_factory=ExitStack)  # of other workers' blocks


class SimulatedFleet:
    def __init__(
        self,
        num_workers: int,
        hardware: Hardware,
        policy: PolicyName,
        network: Network | None = None,
    ) -> None:
        """Blocks move only if there is a `network`."""
        self._block_size = hardware.block_size
        self._clock = Clock()
        self._index = KVIndex()
        self._balancer = Balancer(self._index, policy)
        numbers = range(num_workers)
        self._nodes = [
            Node(hardware, network, self._clock, partial(self._wake, number))
            for number in numbers
            if network
        ]
        self._lookup_seconds = 2 * network.latency_seconds if network else 0
        self._workers = [node.worker for node in self._nodes] or [
            TimedWorker(hardware) for _ in numbers
        ]
        self._caches = [CacheId(str(number), "model") for number in numbers]
        self._number_of: dict[Target, int] = {}
        for number, cache in enumerate(self._caches):
            target = Target(hardware.block_size, hardware.cache_tokens)
            target.feed = EventFeed(self._index, cache)
            target.feed.is_connected = True
            self._number_of[target] = number
        self._checked_at = -math.inf
        self._in_flight: dict[Sequence, _InFlight] = {}
        self._outcome = Outcome()

    def run(self, arrivals: Iterable[Arrival], on_arrival: Callable[[], object]) -> Outcome:
        for arrival in arrivals:
            self._clock.run_until(arrival.seconds)
            self._place(arrival)
            on_arrival()
        self._clock.run_until(math.inf)
        counters = [worker.scheduler.counters for worker in self._workers]
        self._outcome.computed_tokens = [each.computed_tokens for each in counters]
        self._outcome.moved_tokens = sum(each.loaded_tokens for each in counters)
        self._outcome.network_bytes = sum(node.received_bytes for node in self._nodes)
        return self._outcome

    def _place(self, arrival: Arrival) -> None:
        token_ids, now = arrival.token_ids(self._block_size), self._clock.now
        if now >= self._checked_at + _HEALTH_CHECK_SECONDS:
            self._checked_at = now
            for target, node in zip(self._number_of, self._nodes, strict=False):
                target.transfer = node.status()
        candidates = dict.fromkeys(self._number_of, (PromptKeys(token_ids),))
        # Like a real router, it is not told how long the answer will be.
        lease = self._balancer.place(candidates, RequestInfo(), now)
        sequence = Sequence(SharedPrompt(token_ids), max_tokens=arrival.num_output_tokens)
        sequence.num_reused_tokens = lease.plan.num_reused_tokens
        self._in_flight[sequence] = _InFlight(lease, now)
        if lease.move.sources:
            self._clock.call_at(now + self._lookup_seconds, partial(self._start, sequence))
        else:
            self._start(sequence)

    def _start(self, sequence: Sequence) -> None:
        request = self._in_flight[sequence]
        number = self._number_of[request.lease.target]
        for source in request.lease.move.sources:
            peer = self._nodes[self._number_of[source]]
            self._nodes[number].look_up(sequence, peer, request.offers)
        self._workers[number].scheduler.add(sequence)
        self._wake(number)

    def _wake(self, number: int) -> None:
        worker = self._workers[number]
        expected = worker.busy_until
        worker.wake(self._clock.now)
        if worker.busy_until != expected:
            self._expect_step_end(number)

    def _end_step(self, number: int) -> None:
        worker, now = self._workers[number], self._clock.now
        if worker.busy_until != now:  # its steps were cut short
            return
        advanced = worker.finish()
        if events := worker.take_events():
            self._index.apply(self._caches[number], events)
        for sequence in advanced:
            self._report(sequence, now)
        worker.begin(now)
        self._expect_step_end(number)

    def _report(self, sequence: Sequence, now: float) -> None:
        request = self._in_flight[sequence]
        if request.arrived_at is not None:
            self._outcome.ttft_seconds.append(now - request.arrived_at)
            self._outcome.hit_tokens += sequence.num_cached_tokens or 0
            request.arrived_at = None
            request.lease.end_prefill(now)
        if sequence.num_generated == sequence.max_tokens:
            del self._in_flight[sequence]
            request.offers.close()
            request.lease.close(now)

    def _expect_step_end(self, number: int) -> None:
        if (time := self._workers[number].busy_until) is not None:
            self._clock.call_at(time, partial(self._end_step, number))
