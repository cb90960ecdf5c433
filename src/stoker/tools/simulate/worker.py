"""The real scheduler over a back end that computes nothing, and only takes time."""

import math
from dataclasses import dataclass

from stoker.backends.base import BlockStorage, PerGroup
from stoker.engine.kv_cache.changes import as_events
from stoker.engine.kv_cache.connectors.base import KVSource
from stoker.engine.limits import SchedulerLimits
from stoker.engine.scheduler import Scheduled, Scheduler
from stoker.engine.sequence import Sequence
from stoker.protocol.kv_events.events import KVEvent
from stoker.tools.simulate.traffic import OUTPUT_TOKEN


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A step is bound by arithmetic or by reading the weights, whichever takes longer."""

    cache_tokens: int
    block_size: int
    prefill_speed: float  # tokens a second, at full batches
    decode_speed: float  # steps a second, at small ones
    max_num_seqs: int
    max_num_batched_tokens: int

    def step_seconds(self, num_tokens: int) -> float:
        return max(num_tokens / self.prefill_speed, 1 / self.decode_speed)


class TimedWorker:
    """Runs a series of equal decoding steps as one, which an arrival can cut short."""

    def __init__(
        self, hardware: Hardware, storage: BlockStorage | None = None, peers: KVSource | None = None
    ) -> None:
        self._hardware = hardware
        size, batch = hardware.block_size, hardware.max_num_batched_tokens
        self.scheduler = Scheduler(
            SchedulerLimits(
                size, PerGroup(hardware.cache_tokens // size), hardware.max_num_seqs, batch, batch
            ),
            storage,
            peers=peers,
        )
        self.scheduler.cache.take_changes()
        self._work: list[Scheduled] = []
        self._began_at = self._step_seconds = 0.0
        self._num_steps = 0

    @property
    def busy_until(self) -> float | None:
        return self._began_at + self._num_steps * self._step_seconds if self._work else None

    def wake(self, now: float) -> None:
        """A sequence or a block has come, which the next step is to see."""
        if self._work:
            num_begun = math.floor((now - self._began_at) / self._step_seconds) + 1
            self._num_steps = min(self._num_steps, num_begun)
        else:
            self.begin(now)

    def begin(self, now: float) -> None:
        scheduler, num_loaded = self.scheduler, -1
        # With nothing to compute, it goes on writing the blocks that have come.
        while not self._work and num_loaded < (num_loaded := scheduler.counters.loaded_tokens):
            self._work = scheduler.schedule()
        work = self._work
        self._began_at = now
        self._step_seconds = self._hardware.step_seconds(sum(item.num_tokens for item in work))
        self._num_steps = min((self._num_equal_steps(item.sequence) for item in work), default=0)

    def finish(self) -> list[Sequence]:
        """Returns the sequences that gained tokens. Those that are complete have left."""
        advanced = []
        for sequence, num_tokens in self._work:
            sequence.token_ids += [OUTPUT_TOKEN] * (self._num_steps - 1)
            self.scheduler.advance(sequence, num_tokens + self._num_steps - 1)
            if not sequence.num_pending:
                sequence.token_ids.append(OUTPUT_TOKEN)
                advanced.append(sequence)
                if sequence.num_generated == sequence.max_tokens:
                    self.scheduler.remove(sequence)
        self._work = []
        return advanced

    def take_events(self) -> list[KVEvent]:
        return as_events(self.scheduler.cache.take_changes(), self._hardware.block_size)

    def _num_equal_steps(self, sequence: Sequence) -> int:
        """How many steps it goes on decoding before it ends or needs a block."""
        if sequence.num_pending > 1 or not sequence.num_generated or self.scheduler.cache.loading:
            return 1
        room = len(sequence.block_ids) * self._hardware.block_size - sequence.num_computed
        return min(room, sequence.max_tokens - sequence.num_generated)
