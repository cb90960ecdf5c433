"""The interface between the engine, which owns block ids, and a back end, which owns bytes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol, Self

import numpy as np

from stoker.core.arrays import Bytes, Floats, Ints
from stoker.core.logits import Logits


class Kind(IntEnum):
    """The cache has a pool of blocks for each. A block spans all layers of its kind."""

    FULL = 0  # `block_size` tokens' keys and values, in the layers that see all tokens
    WINDOW = 1  # the same, in the layers that see only the latest
    STATE = 2  # one sequence's recurrent state, at one position


class PerKind(NamedTuple):
    """A `Kind` indexes it."""

    full: int
    window: int = 0
    state: int = 0


@dataclass(frozen=True, eq=False)
class CacheSpec:
    """What one attention layer keeps for each token."""

    num_kv_heads: int
    head_size: int
    window: int | None = None  # a token sees this many tokens, itself included; None: all

    @property
    def kind(self) -> Kind:
        return Kind.FULL if self.window is None else Kind.WINDOW


@dataclass(frozen=True)
class StateSpec:
    """What one recurrent layer keeps for each sequence, in float32.

    That is a `[key size, value size]` matrix for each value head, and the convolution's last
    `taps - 1` inputs.
    """

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values, side by side."""
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size


class Chunk(NamedTuple):
    """One sequence's share of a step."""

    token_ids: Sequence[int]
    past_len: int  # tokens already in the cache
    block_ids: Sequence[int]  # exactly those that hold the past and the new tokens
    num_wanted: int  # logits are wanted for this many of the last tokens
    window_block_ids: Sequence[int] | None = None  # None: the same numbers as `block_ids`
    state_id: int = 0


@dataclass(frozen=True)
class StepBatch:
    """The new tokens of all sequences in a step, laid end to end."""

    token_ids: Ints  # [tokens]
    positions: Ints  # [tokens]
    past_lens: Ints  # [sequences]
    token_starts: Ints  # [sequences + 1], into token_ids
    block_ids: Ints  # all block tables, end to end
    block_starts: Ints  # [sequences + 1], into block_ids
    wanted_rows: Ints  # ascending indices into token_ids
    # Laid out as block_ids. A block that no new token's window reaches is gone: its entry repeats
    # another of the sequence's blocks, and must not affect the result.
    window_block_ids: Ints
    # [sequences], distinct if there is state. A step updates that block in place. With no past,
    # the sequence starts from zeros, whatever the block holds.
    state_ids: Ints

    @classmethod
    def from_chunks(cls, chunks: Iterable[Chunk]) -> Self:
        tokens: list[int] = []
        positions: list[int] = []
        past_lens: list[int] = []
        blocks: list[int] = []
        wanted: list[int] = []
        window_blocks: list[int] = []
        states: list[int] = []
        token_starts, block_starts = [0], [0]
        for token_ids, past_len, block_ids, num_wanted, window_block_ids, state_id in chunks:
            tokens += token_ids
            positions += range(past_len, past_len + len(token_ids))
            past_lens.append(past_len)
            token_starts.append(len(tokens))
            blocks += block_ids
            window_blocks += window_block_ids or block_ids
            states.append(state_id)
            block_starts.append(len(blocks))
            wanted += range(len(tokens) - num_wanted, len(tokens))
        fields = (tokens, positions, past_lens, token_starts, blocks, block_starts, wanted)
        return cls(*(np.array(values, np.int32) for values in (*fields, window_blocks, states)))


class BlockStorage(Protocol):
    """The cache's blocks as bytes, whose layout only the back end knows. Used between steps."""

    @property
    def block_bytes(self) -> PerKind:
        """Memory that one block takes; 0 for a kind that the model has no layer of."""

    def read_block(self, kind: Kind, block: int) -> Bytes:
        """A copy."""

    def write_block(self, kind: Kind, block: int, data: Bytes) -> None:
        """Between steps, several threads may each write a different block at once."""

    def copy_state(self, source: int, target: int) -> None: ...


class Backend(BlockStorage, Protocol):
    """A loaded model. One thread calls it at a time, except for `write_block`."""

    @property
    def description(self) -> str:
        """The device and precisions in use, for the log."""

    @property
    def block_size(self) -> int:
        """Tokens in a KV block."""

    @property
    def suits_speculation(self) -> bool:
        """Whether checking drafts is quick, and leaves the output alone."""

    @property
    def cache_share(self) -> float:
        """How much of the free memory the cache takes by default."""

    def free_memory(self) -> int:
        """Bytes still free where the cache will live."""

    def allocate_cache(self, num_blocks: PerKind, commit: bool = False) -> None:
        """Called once, before the first step. Unless `commit`, memory may be taken as it fills."""

    def warm_up(self) -> None:
        """Called next. Does whatever would make a first step slow, and may write to any block."""

    def forward(self, batch: StepBatch) -> Logits:
        """Caches the new tokens, and returns the logits of the wanted rows."""

    def counters(self) -> "BackendCounters":
        """Any thread may ask."""


class EncoderBatch(NamedTuple):
    """Whole sequences, laid end to end."""

    token_ids: Ints  # [tokens]
    positions: Ints  # [tokens]
    segment_ids: Ints  # [tokens]: 1 in the second text of a pair, where the model tells them apart
    token_starts: Ints  # [sequences + 1], into token_ids
    wanted_rows: Ints  # ascending indices into token_ids; never empty


class EncoderBackend(Protocol):
    """A loaded encoder. One thread calls it at a time."""

    @property
    def description(self) -> str: ...

    @property
    def step_tokens(self) -> int:
        """The most tokens in a batch, unless it is one sequence."""

    def warm_up(self) -> None: ...

    def encode(self, batch: EncoderBatch) -> Floats:
        """The wanted rows' hidden states, which the next call may overwrite."""

    def counters(self) -> "BackendCounters": ...


class BackendCounters(NamedTuple):
    """Totals since the back end was loaded."""

    compilations: int = 0
    padding_tokens: int = 0
    padding_attention_blocks: int = 0
