"""The C extension. Every function raises ValueError or TypeError for arguments that do not fit."""

from typing import final

from stoker.core.arrays import Bytes, Floats
from stoker.core.backend import StepBatch
from stoker.core.draw import Draw

GROUP: int  # inputs that share a scale; buffers and norms are padded to a multiple
PANEL: int  # outputs that are packed together; biases are padded to a multiple
BLOCK: int  # tokens in a KV block

_Matrix = tuple[Bytes, Floats | None, int, int]  # tiles, bias, outputs, bits
_Norm = tuple[Floats, float] | None  # weight, eps

def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""

def packed_size(outputs: int, inputs: int, bits: int, /) -> int: ...
def pack(
    instruction_set: str, values: Floats, shape: tuple[int, int], bits: int, tiles: Bytes, /
) -> None:
    """Rotates and quantises rows into tiles, with the GIL released."""

@final
class Plan:
    """Operations on numbered buffers, as csrc/runtime/plan.h defines them."""

    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def add_buffer(self, width: int, wanted_only: bool, /) -> int: ...
    def add_embed(self, table: _Matrix, scale: float, output: int, /) -> None: ...
    def add_angles(self, frequencies: Floats, gain: float, output: int, /) -> None: ...
    def add_product(
        self,
        input: int,
        norm: _Norm,
        matrix: _Matrix,
        down: _Matrix | None,  # given for a gated MLP
        scale: float,
        accumulate: bool,
        output: int,
        /,
    ) -> None: ...
    def add_attention(
        self,
        input: int,
        geometry: tuple[int, int, int, int],  # heads, KV heads, head size, window or 0
        query_norm: _Norm,
        key_norm: _Norm,
        angles: int,  # or -1
        scale: float,
        output: int,
        /,
    ) -> None: ...
    def add_gather(self, input: int, output: int, /) -> None: ...
    def block_bytes(self) -> int: ...
    def run(self, batch: StepBatch, cache: Bytes, logits: Floats, /) -> None:
        """One whole step, with the GIL released. Rows of `logits` are padded to GROUP."""

    def draw(
        self, logits: Floats, stride: int, vocab_size: int, draws: tuple[Draw, ...], /
    ) -> list[int]: ...
