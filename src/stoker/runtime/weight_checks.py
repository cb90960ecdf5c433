"""Comparing a checkpoint's weights with its model and the flags, as early as its files allow."""

import logging
from dataclasses import replace

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.prequantized.scheme import read_scheme
from stoker.config.engine import EngineConfig
from stoker.models.loader import check_weights
from stoker.models.ops import Model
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


def check_local_weights(checkpoint: Checkpoint, model: Model) -> None:
    if checkpoint.commit is None:
        check_weights(model, checkpoint)


def fetch_checked_weights(checkpoint: Checkpoint, model: Model) -> None:
    if checkpoint.commit is not None:
        checkpoint.fetch_weights()
        check_weights(model, checkpoint)
