"""Joins a model's description to its checkpoint's tensors."""

import logging
from dataclasses import replace

import numpy as np

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.quantize import slabs
from stoker.checkpoint.weights import Tensors, Weight
from stoker.models.decoder import Decoder
from stoker.models.ops import Model
from stoker.models.weights_mapper import HEAD

logger = logging.getLogger(__name__)


def open_tensors(model: Model, checkpoint: Checkpoint) -> Tensors:
    """Raises StokerError unless the checkpoint has each of the model's weights, in its shape."""
    tensors = checkpoint.tensors(model.weights_mapper)
    tensors.check(model.weights)
    return tensors


def check_weights(model: Model, checkpoint: Checkpoint) -> None:
    """An exported graph has no named tensors, and is checked as it loads."""
    if not checkpoint.is_exported:
        open_tensors(model, checkpoint)


def with_stored_head(model: Model, checkpoint: Checkpoint) -> Model:
    """Unties the LM head if the files hold one that differs from the embedding.

    Fine-tuning can leave such a checkpoint, and transformers then uses the head. One that equals
    the embedding stays tied, so that the matrix is held once.
    """
    if not isinstance(model, Decoder) or model.head != model.embedding or checkpoint.is_exported:
        return model
    tensors = checkpoint.tensors(model.weights_mapper)
    if HEAD not in tensors:
        return model
    head = replace(model.embedding, name=HEAD)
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
    pairs = zip(slabs(first), slabs(second), strict=True)
    return all(np.array_equal(tensors.read(one), tensors.read(other)) for one, other in pairs)
