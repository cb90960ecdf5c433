"""A step's logits, wherever they are, and what the engine asks of them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from stoker.core.arrays import Floats, Ints
from stoker.core.draw import Draw

_SCORED_VALUES = 2**23


def most_scored_rows(vocab_size: int) -> int:
    """Of prompts in one step, which bounds the memory that their logprobs take."""
    return max(_SCORED_VALUES // vocab_size, 1)


class Edit(NamedTuple):
    """Changes to one row before a token is drawn from it, in this order.

    No token is listed twice within a field.
    """

    row: int
    bias: tuple[Ints, Floats] | None = None  # added to these tokens; -inf rules one out
    repetition: tuple[Ints, float] | None = None  # divides a positive logit, multiplies the others
    penalty: tuple[Ints, Floats] | None = None  # added
    allowed: Ints | None = None  # bit `t % 32` of word `t // 32` is set if token `t` may be drawn


class ScoreQuery(NamedTuple):
    row: int
    token_id: int
    num_top: int


class Score(NamedTuple):
    """Log-probabilities at one position."""

    token_id: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first


class Logits(Protocol):
    """`[wanted rows, vocabulary]`, valid until the back end's next step."""

    def draw(self, draws: Sequence[Draw], edits: Sequence[Edit] = ()) -> list[int]:
        """At most once. `core.draw.draw_tokens` defines which tokens."""

    def score(self, queries: Sequence[ScoreQuery]) -> list[Score]:
        """Under the model itself, without any edit."""

    def to_array(self) -> Floats:
        """All of them, in host memory, for a caller that samples by itself."""
