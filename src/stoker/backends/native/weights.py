"""A model's packed matrices: mapped from the weight cache, or else calibrated, packed and kept."""

import logging
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from itertools import chain
from pathlib import Path

import numpy as np

from stoker.backends.memory import zeroed_pages
from stoker.backends.native.bits import share_bits
from stoker.backends.native.calibration import Calibration, calibrate, calibration_prompts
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
from stoker.backends.native.weight_cache import WeightCache
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.base import Checkpoint
from stoker.config.engine import EngineConfig
from stoker.models.ops import Model
from stoker.protocol.arrays import Bytes
from stoker.protocol.errors import StokerError
from stoker.text.tokenizer import Tokenizer, find_tokenizer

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
    kept = _open_cache(config, checkpoint, weight_format, default_bits)
    if kept and (found := kept.load()):
        logger.info("Mapping the packed weights in %s", kept.path)
        precisions, mapped = dict(zip(default_bits, found[0], strict=True)), found[1]
        if not nodes:
            return lay_out(precisions, mapped, packer.tensors)
        memory, matrices = allocate(precisions, packer, nodes)
        memory[:] = mapped
        return matrices

    balances, errors = _calibration(config, checkpoint, model, weight_format, packer)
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


def _calibration(
    config: EngineConfig,
    checkpoint: Checkpoint,
    model: Model,
    weight_format: HeldFormat,
    packer: Packer,
) -> Calibration:
    if not config.calibration:
        return Calibration({}, {})
    if find_tokenizer(checkpoint.tokenizer_folder) is None:
        logger.warning("The weights are not calibrated, since the model has no tokenizer")
        return Calibration({}, {})
    prompts = calibration_prompts(Tokenizer.read(checkpoint.tokenizer_folder), model)
    logger.info("Calibrating the weights on %d built-in tokens", sum(map(len, prompts)))
    return calibrate(model, weight_format, packer, prompts)


def _open_cache(
    config: EngineConfig,
    checkpoint: Checkpoint,
    weight_format: HeldFormat,
    default_bits: Mapping[Stack, float],
) -> WeightCache | None:
    if not config.weight_cache_size:
        return None
    settings = weight_format, config.calibration, list(default_bits.items())
    key = sha256(f"{_code_digest()} {checkpoint.quick_digest()} {settings}".encode()).hexdigest()
    key = checkpoint.cache_prefix + key[:32]
    try:
        return WeightCache(config.cache_folder, int(config.weight_cache_size * 2**30), key)
    except StokerError as error:
        logger.warning("The packed weights are not kept: %s", error)
        return None


@cache
def _code_digest() -> str:
    """Of all that turns a checkpoint into packed weights, so that another version packs its own."""
    package, digest = Path(__file__).parents[2], sha256()
    for folder in ("backends/native", "checkpoint", "models"):
        for path in sorted((package / folder).rglob("*")):
            if path.suffix in (".py", ".so", ".txt"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
