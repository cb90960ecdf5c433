"""Looks up `Ops.embed_ngrams` on the host. A table can be 100 GB, so it stays in its files."""

import numpy as np
from numpy.typing import NDArray

from stoker.backends.base import StepBatch
from stoker.checkpoint.weights import Tensors, Weight
from stoker.models.ops import NgramTable
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import StokerError


class NgramLookup:
    def __init__(self, tensors: Tensors, table: NgramTable) -> None:
        self._tensors = tensors
        self._table = table
        self._multipliers = tensors.read_integers(f"{table.name}.layer_multipliers", table.order)
        self._sizes, self._offsets = (
            tensors.read_integers(f"{table.name}.ngram_heads_{part}", table.num_heads)
            for part in ("vocab_sizes", "offsets")
        )
        name = f"{table.name}.ngram_embedding.weight"
        self._rows = Weight(name, (tensors.num_rows(name), table.head_size))
        tensors.check([self._rows])
        room = self._rows.shape[0] - self._offsets
        if not ((self._offsets >= 0) & (self._sizes > 0) & (self._sizes <= room)).all():
            raise StokerError(f"the heads of {table.name} do not lie within its table")

    def __call__(self, batch: StepBatch) -> Floats:
        """A row for each token."""
        table = self._table
        if not len(batch.token_ids):  # a step of warm-up is all padding
            return np.zeros((0, table.width), np.float32)
        hashes = np.bitwise_xor.accumulate(self._contexts(batch) * self._multipliers, axis=1)[:, 1:]
        by_head = hashes.repeat(table.num_heads // (table.order - 1), axis=1)
        rows, places = np.unique(by_head % self._sizes + self._offsets, return_inverse=True)
        values = self._tensors.read_rows(self._rows.name, rows.tolist())
        return values[places].reshape(len(by_head), table.width)

    def _contexts(self, batch: StepBatch) -> NDArray[np.int64]:
        """Each token, and then those before it, latest first."""
        order, end = self._table.order, self._table.end_token
        contexts = np.empty((len(batch.token_ids), order), np.int64)
        for at, past_len in enumerate(batch.past_lens.tolist()):
            earlier = batch.earlier_ids[at] if past_len else ()
            if len(earlier) < min(past_len, order - 1):
                raise ValueError("a step of this model needs each sequence's earlier tokens")
            own = slice(*batch.token_starts[at : at + 2])
            tokens = np.append([*[end] * order, *earlier][1 - order :], batch.token_ids[own])
            contexts[own] = np.lib.stride_tricks.sliding_window_view(tokens, order)[:, ::-1]
        # No n-gram reaches back past an earlier text's end.
        contexts[:, 1:][np.logical_or.accumulate(contexts[:, 1:] == end, axis=1)] = end
        return contexts
