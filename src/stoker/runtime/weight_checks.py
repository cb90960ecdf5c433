"""Comparing a checkpoint's weights with its model and the flags, as early as its files allow."""

import logging
from collections.abc import Iterable
from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.checkpoint.prequantized.scheme import read_scheme
from stoker.checkpoint.source import Checkpoint
from stoker.checkpoint.tensors import Tensors, Weight
from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)


def follow_quantization(config: EngineConfig, model_config: Config) -> EngineConfig:
    """vLLM's flag names a checkpoint's method, a kernel for it (awq_marlin), or one to apply."""
    if (asked := config.quantization) is None:
        return config
    if scheme := read_scheme(model_config):
        kernels = ("marlin", "moe_wna16") if scheme.method in ("gptq", "awq") else ()
        if scheme.method in asked.lower().replace("_", "-") or asked in kernels:
            return config
        raise StokerError(f"--quantization is {asked}, but the checkpoint's is {scheme.method}")
    if asked != "fp8":
        raise StokerError(
            f"--quantization is {asked}, but the checkpoint is not quantised; --weights int8 or "
            "int4 quantises it as it loads"
        )
    config = replace(config, weights=config.weights or "int8")
    logger.info("Using %s weights for --quantization fp8", config.weights)
    return config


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
