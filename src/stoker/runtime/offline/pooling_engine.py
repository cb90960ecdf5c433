"""An embedder's engine, in the form that a Stepper takes."""

from collections.abc import Collection, Iterable

from stoker.engine.sequence import Sequence
from stoker.protocol.arrays import Floats
from stoker.runtime.pooling.worker import PoolingModel


class PoolingEngine:
    def __init__(self, model: PoolingModel) -> None:
        self.model = model
        self.engine = model.engine
        self._unfinished: set[Sequence] = set()

    @property
    def is_busy(self) -> bool:
        return self.engine.is_busy

    def add_request(self, sequences: Collection[Sequence]) -> None:
        self._unfinished.update(sequences)
        self.engine.add_request(sequences)

    def abort(self, sequences: Iterable[Sequence]) -> None:
        unfinished = [each for each in sequences if each in self._unfinished]
        self._unfinished.difference_update(unfinished)
        self.engine.abort(unfinished)

    def step(self) -> list[tuple[Sequence, Floats | None]]:
        """The sequences that have ended, with their hidden states."""
        outputs = self.engine.step()
        self._unfinished.difference_update(output.sequence for output in outputs)
        return [(output.sequence, output.hidden_states) for output in outputs]

    def reset(self) -> None:
        self._unfinished.clear()
        self.engine.reset()

    def close(self) -> None:
        self.engine.close()
