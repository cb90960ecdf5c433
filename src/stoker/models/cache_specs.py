"""What a model's layers keep between steps."""

from dataclasses import dataclass

from stoker.protocol.kv_events.events import CacheGroup


@dataclass(frozen=True, eq=False)
class CacheSpec:
    """What one attention layer keeps for each token."""

    num_kv_heads: int
    head_size: int
    window: int | None = None  # a token sees this many tokens, itself included; None: all
    index_size: int = 0  # of the one key that an `Indexer` keeps for each token too
    looks_ahead: bool = False  # a token of an image sees the rest of it: see `StepBatch.lookaheads`

    @property
    def kind(self) -> CacheGroup:
        return CacheGroup.FULL if self.window is None else CacheGroup.WINDOW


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

    @classmethod
    def of_convolution(cls, channels: int, taps: int) -> "StateSpec":
        """For a layer that has no matrices."""
        return cls(0, 1, 0, channels, taps)

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values, side by side."""
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size
