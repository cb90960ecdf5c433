"""What the back ends share that run any shape as it comes."""

from stoker import host
from stoker.backends.sizing import HOST_CACHE_SHARE
from stoker.core.backend import BackendCounters, Chunk, StepBatch
from stoker.core.errors import StokerError, last_line
from stoker.core.logits import Logits


class DynamicBackend:
    description: str
    block_size: int
    cache_share = HOST_CACHE_SHARE

    def free_memory(self) -> int:
        return host.free_memory()

    def forward(self, batch: StepBatch) -> Logits:
        raise NotImplementedError

    def warm_up(self) -> None:
        """One prompt step and one decoding step."""
        length = self.block_size - 1
        try:
            self.forward(StepBatch.from_chunks([Chunk([0] * length, 0, [0], 1)]))
            self.forward(StepBatch.from_chunks([Chunk([0], length, [0], 1)]))
        except RuntimeError as error:
            raise StokerError(f"cannot run {self.description}: {last_line(error)}") from None

    def counters(self) -> BackendCounters:
        return BackendCounters()
