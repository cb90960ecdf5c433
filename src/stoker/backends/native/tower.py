"""A vision tower as a plan, which runs some operations over some rows at a time.

Only attention looks beyond a row, so the plan is cut before and after each.
"""

from itertools import pairwise

from stoker.backends.base import StepBatch
from stoker.backends.memory import check_weights_fit, zeroed_floats
from stoker.backends.native import _kernels
from stoker.backends.native.numa import bind_threads, divide_threads
from stoker.backends.native.packing import Packer, Precision, packed_bytes, round_up
from stoker.backends.native.recorder import Recorder
from stoker.backends.native.weights import load_matrices
from stoker.backends.towers import TileRun
from stoker.checkpoint.base import Checkpoint
from stoker.config.engine import EngineConfig
from stoker.models.vision.tower import Tower
from stoker.protocol.errors import StokerError

# Each slice of attention lays out all keys and values again, so fewer rows would be slower.
_SLICE_ROWS = 1024


class NativeTower:
    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, tower: Tower, packer: Packer
    ) -> None:
        self._tower = tower
        try:
            self._plan = plan = _kernels.Plan(packer.instruction_set, packer.threads)
            bind_threads(plan, nodes := divide_threads(packer.threads))
            most = tower.max_len
            recorder = Recorder(plan, packer.tensors, "int8", tower.num_layers, most, most)
            recorder.finish(tower(recorder))
            size = packed_bytes(dict.fromkeys(recorder.stacks, Precision(8)))
            check_weights_fit(size + recorder.router_bytes, "int8")
            recorder.tape.play(
                load_matrices(config, checkpoint, tower, "int8", recorder.stacks, packer, nodes)
            )
        except ValueError as error:
            raise StokerError(f"the native back end cannot run this tower: {error}") from None
        self._lookups = recorder.lookups
        mixing = [at for at, call in enumerate(recorder.tape) if call == plan.add_full_attention]
        self._cuts = [0, *(at + n for at in mixing for n in (0, 1)), len(list(recorder.tape))]

    def run(self, batch: StepBatch) -> TileRun:
        tower, num_rows, num_tokens = self._tower, len(batch.token_ids), len(batch.wanted_rows)
        output = zeroed_floats(num_tokens, round_up(tower.width, _kernels.GROUP))
        self._lookups.fill(batch, tower)
        cost, count = tower.cost(num_rows), -(-num_rows // _SLICE_ROWS)
        costs = cost.products / (tower.num_layers + 1), cost.attention / max(tower.num_layers, 1)
        ends = [num_tokens * number // count for number in range(count + 1)]
        for number, ops in enumerate(pairwise(self._cuts)):
            for first, end in pairwise(ends):
                rows = first * tower.merge**2, end * tower.merge**2
                self._plan.run_slice(batch, output, ops, rows, (first, end))
                yield costs[number % 2] / count
        return output[:, : tower.width]
