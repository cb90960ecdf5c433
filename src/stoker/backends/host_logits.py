"""Logits that are in host memory."""

from collections.abc import Callable, Sequence

import numpy as np

from stoker.core.arrays import Floats
from stoker.core.draw import Draw, draw_tokens
from stoker.core.logits import Edit, Score, ScoreQuery

DrawTokens = Callable[[Floats, Sequence[Draw]], list[int]]


def fastest_draw() -> DrawTokens:
    """For contiguous logits: the native sampler if it was built, or else NumPy's."""
    try:
        from stoker.backends.native import _kernels
    except ImportError:
        return draw_tokens
    plan = _kernels.Plan(_kernels.instruction_sets()[0], threads=1)
    return lambda logits, draws: plan.draw(logits, logits.shape[1], logits.shape[1], tuple(draws))


class HostLogits:
    def __init__(self, values: Floats, draw: DrawTokens = draw_tokens) -> None:
        self._values = values
        self._draw = draw
        self._unedited: dict[int, Floats] = {}  # by row

    def draw(self, draws: Sequence[Draw], edits: Sequence[Edit] = ()) -> list[int]:
        for edit in edits:
            self._unedited[edit.row] = self._values[edit.row].copy()
            apply_edit(self._values[edit.row], edit)
        return self._draw(self._values, draws) if draws else []

    def score(self, queries: Sequence[ScoreQuery]) -> list[Score]:
        return [
            _score(self._unedited.get(row, self._values[row]), token_id, num_top)
            for row, token_id, num_top in queries
        ]

    def to_array(self) -> Floats:
        return self._values


def apply_edit(row: Floats, edit: Edit) -> None:
    if edit.bias is not None:
        row[edit.bias[0]] += edit.bias[1]
    if edit.repetition is not None:
        seen, penalty = edit.repetition[0], np.float32(edit.repetition[1])
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if edit.penalty is not None:
        row[edit.penalty[0]] += edit.penalty[1]
    if edit.allowed is not None:
        bits = np.unpackbits(edit.allowed.view(np.uint8), count=len(row), bitorder="little")
        np.putmask(row, bits == 0, -np.inf)


def _score(logits: Floats, token_id: int, num_top: int) -> Score:
    highest = logits.max()
    log_total = float(highest) + float(np.log(np.exp(logits - highest).sum()))
    top = []
    if num_top := min(num_top, len(logits)):
        tokens = np.flatnonzero(logits >= np.partition(logits, -num_top)[-num_top])
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:num_top]]
        top = [(int(token), float(logits[token]) - log_total) for token in tokens]
    rank = int(np.count_nonzero(logits > logits[token_id])) + 1
    return Score(token_id, float(logits[token_id]) - log_total, rank, top)
