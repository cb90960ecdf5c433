"""The C extension. Every function raises ValueError or TypeError for arguments that do not fit."""

from typing import final

from stoker.backends.base import StepBatch
from stoker.backends.sampling import SamplingInput
from stoker.protocol.arrays import Bytes, Floats, Ints

GROUP: int  # inputs that share a scale; buffers and norms are padded to a multiple
PANEL: int  # outputs that are packed together; biases are padded to a multiple
BLOCK: int  # tokens in a KV block
THIN: int  # outputs of an adapter's matrix that are stored together
ROUTER_PANEL: int  # experts that are scored together; routers are padded to a multiple

# Tiles, bias, outputs, bits, balance, squares. The last two may be left out.
_Matrix = tuple[Bytes, Floats | None, int, int, Floats | None, Floats | None]
_Norm = tuple[Floats, float] | None  # weight, eps
_Operand = tuple[int, int, int, int, _Norm, int]  # buffer, start, width, head size, norm, angles
_Target = tuple[int, float, bool]  # buffer, scale, whether to add onto it
_Mlp = tuple[_Matrix, _Matrix, tuple[float, float, float, float]]  # gates and ups, down, Gating
# Weights, bias, scales, experts, top k, normalizes; and then perhaps SigmoidChoice's fields.
_Router = tuple[Floats, Floats | None, Floats | None, int, int, bool, *tuple[Floats | float, ...]]
# The changed matrix's tiles, a, b, firsts, rank, span. None of them may change while it is set.
_LowRank = tuple[Bytes, Bytes, Bytes, Ints, int, int]
# StateSpec, convolution as [taps, channels], decay rates, decay biases; and then perhaps the
# convolution's bias and the skips.
_Rule = tuple[tuple[int, int, int, int, int], Floats, *tuple[Floats | None, ...]]

def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""

def packed_size(outputs: int, inputs: int, bits: int, /) -> int: ...
def pack(
    instruction_set: str,
    values: Floats,
    shape: tuple[int, int],
    bits: int,
    tiles: Bytes,
    is_rough: bool = False,
    /,
) -> None:
    """Rotates and quantises rows into tiles, with the GIL released."""

@final
class Plan:
    """Operations on numbered buffers, as csrc/runtime/plan.h defines them."""

    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def add_buffer(self, width: int, wanted_only: bool, /) -> int: ...
    def add_cache(
        self, kv_heads: int, head_size: int, window: int, element_bytes: int = 2, /
    ) -> int:
        """A `window` of 0 is none."""

    def add_embed(self, table: _Matrix, scale: float, output: int, /) -> None: ...
    def add_angles(self, frequencies: Floats, gain: float, output: int, /) -> None: ...
    def add_linear(self, x: _Operand, matrix: _Matrix, target: _Target, /) -> None: ...
    def add_float_linear(
        self, x: _Operand, weights: Floats, bias: Floats | None, output: int, /
    ) -> None:
        """They are laid out as a router's."""

    def add_mlp(self, x: _Operand, mlp: _Mlp, target: _Target, /) -> None: ...
    def add_experts(
        self, x: _Operand, routed: _Operand, router: _Router, mlps: _Mlp, target: _Target, /
    ) -> None: ...
    def add_attention(
        self,
        q: _Operand,
        k: _Operand | None,  # None, with `v`: an earlier operation fills the cache
        v: _Operand | None,
        cache: int,
        sinks: Floats | None,
        scale: float,
        output: int,
        is_sparse: bool = False,
        looks_ahead: bool = False,
        /,
    ) -> None: ...
    def add_index(
        self,
        q: _Operand,
        k: _Operand,
        norm: _Norm,
        frequencies: Floats,
        gain: float,
        group: int,
        top: int,
        /,
    ) -> None: ...
    def add_plain_mlp(
        self, x: _Operand, up: _Matrix, activation: str, down: _Matrix, target: _Target, /
    ) -> None: ...
    def add_layer_norm(self, x: _Operand, weights: Floats, eps: float, output: int, /) -> None: ...
    def add_full_attention(
        self,
        q: _Operand,
        k: _Operand,
        v: _Operand,
        scale: float,
        radius: int,
        max_length: int,
        biases: Floats | None,
        output: int,
        /,
    ) -> None: ...
    def add_match(self, x: _Operand, y: _Operand, output: int, /) -> None: ...
    def add_delta(
        self,
        qkv: _Operand,
        decay: _Operand | None,
        strength: _Operand | None,
        rule: _Rule,
        output: int,
        /,
    ) -> None: ...
    def add_copy(self, x: _Operand, target: _Target, /) -> None: ...
    def add_activation(self, x: _Operand, name: str, cap: float, output: int, /) -> None:
        """One of `stoker.models.ops.Activation`, or "soft_cap", which alone reads `cap`."""

    def add_clamp(self, x: _Operand, low: float, high: float, output: int, /) -> None: ...
    def add_multiply(self, x: _Operand, y: _Operand, output: int, /) -> None: ...
    def add_head_linear(self, x: _Operand, matrices: _Matrix, output: int, /) -> None: ...
    def add_join(self, x: _Operand, y: _Operand, z: _Operand | None, output: int, /) -> None: ...
    def add_position_gain(self, growth: float, period: int, output: int, /) -> None: ...
    def add_gather(self, x: _Operand, output: int, /) -> None: ...
    def add_import(self, array: Floats, output: int, /) -> None: ...
    def add_export(self, x: _Operand, array: Floats, /) -> None: ...
    def set_adapter(self, slot: int, changes: tuple[_LowRank, ...], /) -> None: ...
    def block_bytes(self) -> tuple[int, int, int]:
        """For each `CacheGroup`."""

    def run(self, batch: StepBatch, pools: tuple[Bytes, ...], logits: Floats, /) -> None:
        """One whole step, with the GIL released. Rows of `logits` are padded to GROUP."""

    def run_slice(
        self,
        batch: StepBatch,
        output: Floats,
        ops: tuple[int, int],
        rows: tuple[int, int],
        wanted: tuple[int, int],
        /,
    ) -> None:
        """Of a vision tower's step: a range of its operations, over ranges of both kinds of row."""

    def accept_drafts(
        self, tokens: Ints, token_starts: Ints, state_ids: Ints, states: Bytes, /
    ) -> None:
        """Advances recurrent states. `tokens` are indices among the last step's drafted ones."""

    def bind_thread(self, thread: int, cpus: Ints, /) -> bool:
        """Whether that thread, which is not the caller's 0, now runs only on those CPUs."""

    def job_sizes(self) -> list[int]:
        """The number of tasks in each job since the last step began, up to 4,096 jobs."""

    def sample(
        self, logits: Floats, stride: int, vocab_size: int, inputs: tuple[SamplingInput, ...], /
    ) -> list[int]: ...
