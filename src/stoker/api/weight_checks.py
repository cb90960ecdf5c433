"""Comparing a model's weights with its files' headers, as early as the files allow."""

from collections.abc import Iterable

from stoker.checkpoint.source import Checkpoint
from stoker.checkpoint.tensors import Tensors, Weight


def check_local_weights(checkpoint: Checkpoint, weights: Iterable[Weight]) -> None:
    if checkpoint.commit is None:
        _check(checkpoint, weights)


def fetch_checked_weights(checkpoint: Checkpoint, weights: Iterable[Weight]) -> None:
    if checkpoint.commit is not None:
        checkpoint.fetch_weights()
        _check(checkpoint, weights)


def _check(checkpoint: Checkpoint, weights: Iterable[Weight]) -> None:
    if not checkpoint.is_exported:
        Tensors(checkpoint.folder, is_quiet=True).check(weights)
