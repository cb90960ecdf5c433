"""The interface between the engine, which owns block ids, and a back end, which owns bytes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from stoker.backends.logits import Logits
from stoker.backends.memory import free_host_memory
from stoker.checkpoint.weights import LowRanks
from stoker.models.ops import MAX_NGRAM, Model, StepInput
from stoker.models.rope import Rope
from stoker.protocol.arrays import Bytes, Floats, Ints
from stoker.protocol.errors import StokerError, last_line
from stoker.protocol.kv_events.events import CacheGroup

# Of the memory free after loading. The rest is for activations, requests and other programs.
HOST_CACHE_SHARE = 0.5
ENCODER_STEP_TOKENS = 512  # on a CPU, larger steps are no faster, and keep other models waiting


class PerGroup(NamedTuple):
    """A `CacheGroup` indexes it."""

    full: int
    window: int = 0
    state: int = 0


class Chunk(NamedTuple):
    """One sequence's share of a step."""

    token_ids: Sequence[int]
    past_len: int  # tokens already in the cache
    block_ids: Sequence[int]  # exactly those that hold the past and the new tokens
    num_wanted: int  # output is wanted for this many tokens: the last, unless `first_wanted`
    window_block_ids: Sequence[int] | None = None  # None: the same numbers as `block_ids`
    state_id: int = 0
    first_wanted: int | None = None  # the index in `token_ids` at which the wanted tokens begin
    segment_ids: Sequence[int] | None = None  # for each token; either all chunks have them or none
    num_drafted: int = 0  # its last tokens, which may turn out wrong
    adapter_slot: int = 0  # as `AdapterSlots` numbers them; 0 is the base model
    earlier_ids: Sequence[int] = ()  # the past tokens, or at least the last `MAX_NGRAM - 1`
    # The rest are for images. Each has a row for every token, as in `StepBatch`.
    inputs: Mapping[str, Floats] | None = None  # by the name of a `StepInput`
    axis_positions: Ints | None = None
    lookaheads: Ints | None = None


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
    segment_ids: Ints | None = None  # [tokens]: 1 in the second text of a pair. None: all 0
    # [sequences]. A `StateRollback` leaves a state as it is before so many last tokens. None: all 0
    num_drafted: Ints | None = None
    adapter_slots: Ints | None = None  # [sequences]. None: all 0
    earlier_ids: Sequence[Sequence[int]] = ()  # each `Chunk`'s
    inputs: Sequence[tuple[int, Mapping[str, Floats]]] = ()  # chunks' first rows, and their inputs
    axis_positions: Ints | None = None  # [tokens, axes]. None: each is as in `positions`
    # [tokens]: the later tokens of its chunk that each sees, where a cache `looks_ahead`. They are
    # the rest of its image. None: all 0
    lookaheads: Ints | None = None

    def input_rows(self, spec: StepInput) -> Floats:
        rows = np.full((len(self.token_ids), spec.width), spec.default, np.float32)
        for first, inputs in self.inputs:
            if (own := inputs.get(spec.name)) is not None:
                rows[first : first + len(own)] = own
        return rows

    def rope_positions(self, rope: Rope) -> Floats:
        """`[tokens, frequencies]`, or `[tokens, 1]` where all are the same."""
        if rope.axes is None or self.axis_positions is None:
            return self.positions.astype(np.float32)[:, None]
        return self.axis_positions.astype(np.float32)[:, rope.axes]

    def segments(self) -> Ints:
        return np.zeros_like(self.token_ids) if self.segment_ids is None else self.segment_ids

    def later_tokens(self) -> Ints:
        return np.zeros_like(self.token_ids) if self.lookaheads is None else self.lookaheads

    def token_slots(self) -> Ints:
        """Each token's adapter slot."""
        if self.adapter_slots is None:
            return np.zeros_like(self.token_ids)
        return self.adapter_slots.repeat(np.diff(self.token_starts))

    def within_window(self, window: int | None, block_size: int) -> Self:
        """The step as a layer sees it: each sequence begins at the first block that it can reach.

        That changes no result, since the keys are already rotated by their true positions.
        """
        if window is None:
            return self
        starts, gone = self.block_starts, np.maximum(self.past_lens - window + 1, 0) // block_size
        is_kept = np.arange(starts[-1]) >= np.repeat(starts[:-1] + gone, np.diff(starts))
        return replace(
            self,
            positions=self.positions - np.repeat(gone * block_size, np.diff(self.token_starts)),
            past_lens=self.past_lens - gone * block_size,
            block_ids=self.window_block_ids[is_kept],
            block_starts=starts - np.append(0, gone.cumsum()),
        )

    @classmethod
    def from_chunks(cls, chunks: Iterable[Chunk]) -> Self:
        tokens: list[int] = []
        positions: list[int] = []
        past_lens: list[int] = []
        blocks: list[int] = []
        wanted: list[int] = []
        window_blocks: list[int] = []
        states: list[int] = []
        segments: list[int] = []
        token_starts, block_starts = [0], [0]
        drafted: list[int] = []
        slots: list[int] = []
        earlier: list[Sequence[int]] = []
        chunks = list(chunks)
        for chunk in chunks:
            token_ids, past_len, block_ids, num_wanted, windows, state, first, own, *_ = chunk
            first = len(tokens) + (len(token_ids) - num_wanted if first is None else first)
            wanted += range(first, first + num_wanted)
            tokens += token_ids
            positions += range(past_len, past_len + len(token_ids))
            past_lens.append(past_len)
            token_starts.append(len(tokens))
            blocks += block_ids
            window_blocks += windows or block_ids
            states.append(state)
            block_starts.append(len(blocks))
            segments += own or ()
            drafted.append(chunk.num_drafted)
            slots.append(chunk.adapter_slot)
            earlier.append(chunk.earlier_ids)
        placed = list(zip(token_starts, chunks, strict=False))
        return cls(
            token_ids=_ints(tokens),
            positions=_ints(positions),
            past_lens=_ints(past_lens),
            token_starts=_ints(token_starts),
            block_ids=_ints(blocks),
            block_starts=_ints(block_starts),
            wanted_rows=_ints(wanted),
            window_block_ids=_ints(window_blocks),
            state_ids=_ints(states),
            segment_ids=_ints(segments) if segments else None,
            num_drafted=_ints(drafted) if any(drafted) else None,
            adapter_slots=_ints(slots) if any(slots) else None,
            earlier_ids=earlier,
            inputs=[(first, chunk.inputs) for first, chunk in placed if chunk.inputs],
            axis_positions=_overlaid(positions, [(at, c.axis_positions) for at, c in placed]),
            lookaheads=_overlaid([0] * len(tokens), [(at, c.lookaheads) for at, c in placed]),
        )


def _overlaid(defaults: list[int], runs: list[tuple[int, Ints | None]]) -> Ints | None:
    """Rows that repeat each token's default, but for those of `runs`. None if there is no run."""
    result = None
    for first, rows in runs:
        if rows is not None:
            if result is None:
                result = np.multiply.outer(_ints(defaults), np.ones(rows.shape[1:], np.int32))
            result[first : first + len(rows)] = rows
    return result


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)


class BlockStorage(Protocol):
    """The cache's blocks as bytes, whose layout only the back end knows. Used between steps.

    With an attribute `can_read_during_step` that is true, any thread may call `read_block` at any
    time, so another worker need not wait for a step to end.
    """

    @property
    def block_bytes(self) -> PerGroup:
        """Memory that one block takes; 0 for a group that the model has no layer of."""

    def read_block(self, kind: CacheGroup, block: int) -> Bytes:
        """A copy."""

    def write_block(self, kind: CacheGroup, block: int, data: Bytes) -> None:
        """Between steps, several threads may each write a different block at once."""

    def copy_state(self, source: int, target: int) -> None: ...


class Backend(BlockStorage, Protocol):
    """A loaded model. One thread calls it at a time, except for `write_block`.

    An encoder is one with no cache: its `block_bytes` are all 0, it ignores block ids, and each
    chunk that it is given must be a whole sequence.
    """

    @property
    def description(self) -> str:
        """The device and precisions in use, for the log."""

    @property
    def block_size(self) -> int:
        """Tokens in a KV block."""

    @property
    def step_tokens(self) -> int:
        """The most tokens in a step.

        For an encoder, each sequence counts as the step's longest, since a back end may pad them.
        It also takes any one sequence alone.
        """

    @property
    def suits_speculation(self) -> bool:
        """Whether checking drafts is quick, and leaves the output alone."""

    @property
    def cache_share(self) -> float:
        """How much of the free memory the cache takes by default."""

    @property
    def accelerator(self) -> str | None:
        """The device whose own memory holds the cache; None if the host's does."""

    def free_memory(self) -> int:
        """Bytes still free where the cache will live."""

    def allocate_cache(self, num_blocks: PerGroup, commit: bool = False) -> None:
        """Called once, before the first step. Unless `commit`, memory may be taken as it fills."""

    def warm_up(self) -> None:
        """Called next. Does whatever would make a first step slow, and may write to any block."""

    def forward(self, batch: StepBatch) -> Logits:
        """Caches the new tokens, and returns the model's output for the wanted rows.

        A pooling model's output is hidden states, which are read with `to_array`.
        """

    def counters(self) -> "BackendCounters":
        """Any thread may ask."""


@runtime_checkable
class StateRollback(Protocol):
    """A back end on which a model with recurrent state can check drafts."""

    def accept_drafts(self, num_accepted: Sequence[int]) -> None:
        """Takes each state of the last step through so many of its sequence's drafted tokens."""


@runtime_checkable
class AdapterSlots(Protocol):
    """A back end that takes LoRA adapters. Its config's `adapter_limits` say how many."""

    def check_adapter(self, changes: LowRanks) -> None:
        """Raises StokerError, naming a tensor, unless it can apply them. Any thread may ask."""

    def set_adapter(self, slot: int, changes: LowRanks) -> None:
        """Between steps. Slots count from 1. Whatever the slot held is gone."""


@runtime_checkable
class HiddenStateBackend(Backend, Protocol):
    """A back end that has `HiddenStateOps`, as an MTP head and its model need."""

    @property
    def hidden_inputs(self) -> Floats:
        """A row for each token of the next step, which the caller fills."""

    @property
    def hidden_outputs(self) -> Floats:
        """Its first rows are what the last step gave `output_hidden`."""

    def load_head(self, head: Model) -> "HiddenStateBackend":
        """Another model of the same checkpoint. The matrices that both use are held once."""


class BackendCounters(NamedTuple):
    """Totals since the back end was loaded."""

    compilations: int = 0
    padding_tokens: int = 0
    padding_attention_blocks: int = 0


class DynamicBackend:
    """Defaults for a back end that runs any shape as it comes."""

    description: str
    block_size: int
    block_bytes: PerGroup
    cache_share = HOST_CACHE_SHARE
    accelerator: str | None = None
    suits_speculation = False

    def free_memory(self) -> int:
        return free_host_memory()

    def forward(self, batch: StepBatch) -> Logits:
        raise NotImplementedError

    def warm_up(self) -> None:
        """One prompt step and, if there is a cache, one decoding step."""
        length = self.block_size - 1
        chunks = [
            Chunk([0] * length, 0, [0], 1),
            Chunk([0], length, [0], 1, earlier_ids=[0] * (MAX_NGRAM - 1)),
        ]
        try:
            for chunk in chunks if any(self.block_bytes) else [Chunk([0, 0], 0, [0], 1)]:
                self.forward(StepBatch.from_chunks([chunk]))
        except RuntimeError as error:
            raise StokerError(f"cannot run {self.description}: {last_line(error)}") from None

    def counters(self) -> BackendCounters:
        return BackendCounters()
