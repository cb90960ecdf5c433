"""A head that the files hold although the config ties it to the embedding.

Fine-tuning can leave such a checkpoint, and transformers then uses the head.
"""

import logging
from dataclasses import replace

import numpy as np

from stoker.checkpoint.source import Checkpoint
from stoker.checkpoint.tensors import HEAD, Tensors, Weight
from stoker.models.decoder import Decoder
from stoker.models.ops import Model

logger = logging.getLogger(__name__)

_VALUES_AT_ONCE = 2**20


def with_stored_head(model: Model, checkpoint: Checkpoint) -> Model:
    """A head that equals the embedding stays tied, so that the matrix is held once."""
    if not isinstance(model, Decoder) or model.head != model.embedding or checkpoint.is_exported:
        return model
    tensors = Tensors(checkpoint.folder, is_quiet=True)
    if HEAD not in tensors:
        return model
    head = Weight(HEAD, model.embedding.shape)
    tensors.check([model.embedding, head])
    if _are_equal(tensors, model.embedding, head):
        return model
    logger.warning(
        "%s has an %s that differs from its embedding, so it is used, although config.json says "
        "tie_word_embeddings",
        checkpoint.name,
        HEAD,
    )
    return replace(model, head=head, weights=[*model.weights, head])


def _are_equal(tensors: Tensors, first: Weight, second: Weight) -> bool:
    num_rows, width = first.shape
    step = max(_VALUES_AT_ONCE // width, 1)
    runs = ((start, min(step, num_rows - start)) for start in range(0, num_rows, step))
    return all(
        np.array_equal(tensors.read(first.rows(*run)), tensors.read(second.rows(*run)))
        for run in runs
    )
