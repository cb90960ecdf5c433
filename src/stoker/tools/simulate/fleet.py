"""One policy's run over a fleet, in simulated time."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stoker.config.engine import PolicyName
from stoker.engine.sequence import Sequence
from stoker.protocol.kv_events.events import CacheId
from stoker.router.placement.balancer import Balancer, Lease, RequestInfo
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.target import Target
from stoker.tools.simulate.traffic import Arrival
from stoker.tools.simulate.worker import Hardware, TimedWorker


@dataclass
class Outcome:
    ttft_seconds: list[float] = field(default_factory=list)
    hit_tokens: int = 0
    computed_tokens: list[int] = field(default_factory=list)  # by worker, output included


@dataclass
class _InFlight:
    lease: Lease
    arrived_at: float | None  # None after its first token


class SimulatedFleet:
    def __init__(self, num_workers: int, hardware: Hardware, policy: PolicyName) -> None:
        self._block_size = hardware.block_size
        self._index = KVIndex()
        self._balancer = Balancer(self._index, policy)
        self._workers = [TimedWorker(hardware) for _ in range(num_workers)]
        self._caches = [CacheId(str(number), "model") for number in range(num_workers)]
        self._number_of: dict[Target, int] = {}
        for number, cache in enumerate(self._caches):
            target = Target(hardware.block_size, hardware.cache_tokens)
            target.feed = EventFeed(self._index, cache)
            target.feed.is_connected = True
            self._number_of[target] = number
        self._step_ends: list[tuple[float, int]] = []  # a heap of (time, worker), some outdated
        self._in_flight: dict[Sequence, _InFlight] = {}
        self._outcome = Outcome()

    def run(self, arrivals: Iterable[Arrival], on_arrival: Callable[[], object]) -> Outcome:
        for arrival in arrivals:
            self._run_until(arrival.seconds)
            self._place(arrival)
            on_arrival()
        self._run_until(float("inf"))
        counters = (worker.scheduler.counters for worker in self._workers)
        self._outcome.computed_tokens = [each.computed_tokens for each in counters]
        return self._outcome

    def _place(self, arrival: Arrival) -> None:
        token_ids, now = arrival.token_ids(self._block_size), arrival.seconds
        candidates = dict.fromkeys(self._number_of, (PromptKeys(token_ids),))
        # Like a real router, it is not told how long the answer will be.
        lease = self._balancer.place(candidates, RequestInfo(), now)
        number = self._number_of[lease.target]
        sequence = self._workers[number].add(arrival, token_ids, now)
        self._in_flight[sequence] = _InFlight(lease, now)
        self._expect_step_end(number)

    def _run_until(self, time: float) -> None:
        while self._step_ends and self._step_ends[0][0] <= time:
            now, number = heapq.heappop(self._step_ends)
            worker = self._workers[number]
            if worker.busy_until != now:
                continue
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
            self._in_flight.pop(sequence).lease.close(now)

    def _expect_step_end(self, number: int) -> None:
        if (time := self._workers[number].busy_until) is not None:
            heapq.heappush(self._step_ends, (time, number))
