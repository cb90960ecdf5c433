"""From a LoRA adapter's changes to stored tensors, to changes to the matrices that a model uses."""

from collections.abc import Iterable, Sequence

import numpy as np

from stoker.checkpoint.weights import Computed, LowRank, LowRanks, Role, Weight
from stoker.config.engine import AdapterLimits
from stoker.models.ops import Model
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import StokerError


def is_adaptable(weight: Weight) -> bool:
    """Whether a back end must leave room for adapters where it multiplies by this."""
    return (
        _source(weight) is not None and weight.role is not Role.EMBEDDING and not weight.is_expert
    )


def check_changes(
    changes: LowRanks, model: Model, adapted: Iterable[Weight], limits: AdapterLimits
) -> None:
    """`adapted` are the matrices for which the back end has left room."""
    names = {source.name for weight in adapted if (source := _source(weight))}
    stored = {weight.name: weight for weight in model.weights}
    for name, (a, b) in changes.items():
        if name not in names:
            raise StokerError(
                f"the adapter changes {name}, which is not supported: an embedding, a router, a "
                "routed expert or a kv_b_proj cannot be changed, nor a tensor that the model "
                "lacks; merge it with PEFT's merge_and_unload() and serve the result"
            )
        if (len(b), a.shape[1]) != stored[name].shape or len(a) != b.shape[1]:
            raise StokerError(
                f"the adapter's change to {name} has shape {[len(b), a.shape[1]]}, but the "
                f"model's has {list(stored[name].shape)}; it was made for another model"
            )
        if len(a) > limits.rank:
            raise StokerError(
                f"the adapter has rank {len(a)} in {name}, but --max-lora-rank is {limits.rank}"
            )


def change_to(weight: Weight, changes: LowRanks) -> LowRank | None:
    source = _source(weight)
    if source is None or source.name not in changes:
        return None
    a, b = changes[source.name]

    def rows_of_b(part: Weight) -> Floats:
        if isinstance(part, Computed):
            return part.compute(rows_of_b, part.first_row, part.shape[0])
        return b[part.first_row : part.first_row + part.shape[0]]

    return LowRank(a, rows_of_b(weight))


def joined_change(parts: Sequence[Weight], changes: LowRanks) -> tuple[Floats, list[Floats]] | None:
    """For projections of one input: one `a`, and each part's `b` over all of its rows."""
    found = [change_to(part, changes) for part in parts]
    distinct = {id(change.a): change.a for change in found if change}  # parts may share a tensor
    if not distinct:
        return None
    starts = dict(zip(distinct, np.cumsum([0, *map(len, distinct.values())]), strict=False))
    a = np.concatenate(list(distinct.values()))
    bs = [np.zeros((part.shape[0], len(a)), np.float32) for part in parts]
    for b, change in zip(bs, found, strict=True):
        if change:
            b[:, starts[id(change.a)] :][:, : len(change.a)] = change.b
    return a, bs


def slot_contents(weight: Weight, changes: LowRanks, rank: int) -> LowRank:
    """Padded with zeros to `rank`, for a back end whose slots have a fixed size."""
    outputs, inputs = weight.shape
    padded = LowRank(np.zeros((rank, inputs), np.float32), np.zeros((outputs, rank), np.float32))
    if change := change_to(weight, changes):
        padded.a[: len(change.a)], padded.b[:, : len(change.a)] = change
    return padded


def slot_values(weights: Iterable[Weight], limits: AdapterLimits) -> int:
    """How many numbers all slots of a fixed size hold."""
    widths = (sum(each.shape) for each in weights if len(each.shape) == 2 and is_adaptable(each))
    return limits.slots * limits.rank * sum(widths)


def _source(weight: Weight) -> Weight | None:
    """The stored tensor that its rows are taken from, if they are."""
    while isinstance(weight, Computed):
        if not weight.takes_rows or weight.copied_from is None:
            return None
        weight = weight.copied_from
    return weight
