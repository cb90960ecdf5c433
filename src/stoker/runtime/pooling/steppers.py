"""Running waiting sequences through an encoder, or through a decoder a chunk at a time."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from stoker.backends.base import (
    Backend,
    BackendCounters,
    Chunk,
    StepBatch,
)
from stoker.protocol.arrays import Floats
from stoker.runtime.pooling.backlog import Backlog, Item
from stoker.runtime.pooling.head import Head


class Stepper(Protocol):
    @property
    def is_busy(self) -> bool:
        """Whether it has begun sequences that it has not finished."""

    def step(self, backlog: Backlog) -> list[tuple[Item, Floats]]:
        """Does a bounded amount of work, and returns the sequences that it ends, pooled."""

    def counters(self) -> BackendCounters: ...


class EncoderStepper:
    is_busy = False

    def __init__(self, backend: Backend, head: Head) -> None:
        self._backend = backend
        self._head = head

    def step(self, backlog: Backlog) -> list[tuple[Item, Floats]]:
        if not (items := backlog.take(self._backend.step_tokens)):
            return []
        wanted = [self._head.wanted(item.input) for item in items]
        chunks = (
            Chunk(
                item.input.token_ids.tolist(),
                past_len=0,
                block_ids=(),
                num_wanted=len(rows),
                first_wanted=rows.start,
                segment_ids=item.input.segment_ids.tolist(),
            )
            for item, rows in zip(items, wanted, strict=True)
        )
        hidden = self._backend.forward(StepBatch.from_chunks(chunks)).to_array()
        spans = pairwise(accumulate(map(len, wanted), initial=0))
        return [
            (item, self._head.pool(item.input, hidden[start:end]))
            for item, (start, end) in zip(items, spans, strict=True)
        ]

    def counters(self) -> BackendCounters:
        return self._backend.counters()


@dataclass(eq=False)
class _Reading:
    item: Item
    block_ids: list[int] = field(default_factory=list)
    num_read: int = 0
    rows: list[Floats] = field(default_factory=list)

    @property
    def num_left(self) -> int:
        return len(self.item.input.token_ids) - self.num_read


class DecoderStepper:
    """The cache holds a sequence only until its last chunk. It must hold the longest."""

    def __init__(
        self, backend: Backend, head: Head, num_blocks: int, step_tokens: int, max_num_seqs: int
    ) -> None:
        self._backend = backend
        self._head = head
        self._step_tokens = step_tokens
        self._max_num_seqs = max_num_seqs
        self._free = list(reversed(range(num_blocks)))  # a stack, so that few pages are touched
        self._queue: list[_Reading] = []  # those with blocks come first

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def step(self, backlog: Backlog) -> list[tuple[Item, Floats]]:
        for reading in [each for each in self._queue if each.item.job.result.done()]:
            self._release(reading)
        while backlog and sum(each.num_left for each in self._queue) < self._step_tokens:
            self._queue += map(_Reading, backlog.take(self._step_tokens))
        if not (chunks := self._chunks()):
            return []
        hidden = self._backend.forward(StepBatch.from_chunks(chunks.values())).to_array()
        finished, end = [], 0
        for reading, chunk in chunks.items():
            start, end = end, end + chunk.num_wanted
            reading.rows.append(hidden[start:end].copy())
            reading.num_read += len(chunk.token_ids)
            if not reading.num_left:
                self._release(reading)
                rows = np.concatenate(reading.rows)[: len(self._head.wanted(reading.item.input))]
                finished.append((reading.item, self._head.pool(reading.item.input, rows)))
        return finished

    def counters(self) -> BackendCounters:
        return self._backend.counters()

    def _chunks(self) -> dict[_Reading, Chunk]:
        chunks, room, size = {}, self._step_tokens, self._backend.block_size
        for reading in self._queue[: self._max_num_seqs]:
            sequence = reading.item.input
            num_lacking = -(-len(sequence.token_ids) // size) - len(reading.block_ids)
            if not room or num_lacking > len(self._free):
                break
            reading.block_ids += [self._free.pop() for _ in range(num_lacking)]
            start = reading.num_read
            end = start + min(reading.num_left, room)
            room -= end - start
            chunks[reading] = Chunk(
                sequence.token_ids[start:end].tolist(),
                start,
                reading.block_ids[: -(-end // size)],
                max(end - max(start, self._head.wanted(sequence).start), 0),
            )
        return chunks

    def _release(self, reading: _Reading) -> None:
        self._queue.remove(reading)
        self._free += reversed(reading.block_ids)
