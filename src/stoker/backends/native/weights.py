"""A model's packed matrices: mapped from the weight cache, or else calibrated, packed and kept."""

import logging
from collections.abc import Mapping
from itertools import chain

import numpy as np

from stoker.backends.memory import zeroed_pages
from stoker.backends.native.bits import share_bits
from stoker.backends.native.calibration import Calibration, calibrate_checkpoint
from stoker.backends.native.numa import Node, place_pages
from stoker.backends.native.packing import (
    PackedMatrix,
    Packer,
    Precision,
    Precisions,
    Stack,
    lay_out,
    packed_bytes,
)
from stoker.backends.native.weight_cache import open_weight_cache
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.base import Checkpoint
from stoker.config.engine import EngineConfig
from stoker.models.ops import Model
from stoker.protocol.arrays import Bytes

logger = logging.getLogger(__name__)

Matrices = dict[Stack, PackedMatrix]


def load_matrices(
    config: EngineConfig,
    checkpoint: Checkpoint,
    model: Model,
    weight_format: HeldFormat,
    default_bits: Mapping[Stack, float],
    packer: Packer,
    nodes: list[Node],
) -> Matrices:
    settings = weight_format, config.calibration, list(default_bits.items())
    kept = open_weight_cache(config, checkpoint, settings, list[Precision])
    if kept and (found := kept.load()):
        logger.info("Mapping the packed weights in %s", kept.path)
        precisions, mapped = dict(zip(default_bits, found[0], strict=True)), found[1]
        if not nodes:
            return lay_out(precisions, mapped, packer.tensors)
        memory, matrices = allocate(precisions, packer, nodes)
        memory[:] = mapped
        return matrices

    balances, errors = (
        calibrate_checkpoint(checkpoint, model, weight_format, packer)
        if config.calibration
        else Calibration({}, {})
    )
    # With the bits shared out, MiniLM is faster without VNNI, but some of its embeddings fall
    # below a cosine of 0.999.
    bits = dict.fromkeys(default_bits, 8) if model.is_encoder else share_bits(default_bits, errors)
    precisions = {stack: Precision(bits[stack], stack in balances) for stack in default_bits}
    memory, matrices = allocate(precisions, packer, nodes)
    for stack, matrix in matrices.items():
        if matrix.balance is not None:
            matrix.balance[:] = balances[stack]
    packer.pack(matrices)
    if kept:
        kept.save(list(precisions.values()), memory)
    return matrices


def allocate(precisions: Precisions, packer: Packer, nodes: list[Node]) -> tuple[Bytes, Matrices]:
    memory = zeroed_pages(packed_bytes(precisions))
    matrices = lay_out(precisions, memory, packer.tensors)
    if nodes:
        each = (np.split(matrix.tiles, len(s.matrices)) for s, matrix in matrices.items())
        place_pages(nodes, list(chain.from_iterable(each)))
    return memory, matrices
