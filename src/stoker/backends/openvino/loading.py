"""A checkpoint's graph: on constants mapped from the weight cache, or made and then kept there."""

import logging
import re
from functools import partial

import numpy as np

from stoker.backends.adapters import slot_values
from stoker.backends.memory import check_weights_fit
from stoker.backends.native.weight_cache import WeightCache
from stoker.backends.openvino import weights
from stoker.backends.openvino.adapters import Slots
from stoker.backends.openvino.calibration import tune
from stoker.backends.openvino.compiled import Source
from stoker.backends.openvino.constants import Constants, Layout
from stoker.backends.openvino.entries import Entries
from stoker.backends.openvino.graph import Graph, build_graph
from stoker.backends.openvino.stored import has_few_bits
from stoker.backends.openvino.tower import stage_graphs
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.weights import Tensors, Weight
from stoker.config.engine import EngineConfig
from stoker.models.loader import open_tensors
from stoker.models.ops import Model
from stoker.models.vision.tower import Tower

logger = logging.getLogger(__name__)

# A smaller model is packed in about the time that its entry would take to find and check.
_LEAST_KEPT_BYTES = 2**23


def load_graph(
    entries: Entries,
    config: EngineConfig,
    checkpoint: Checkpoint,
    model: Model,
    weight_format: HeldFormat,
    max_model_len: int,
    threads: int,
    slots: Slots | None,
    tiles_experts: bool,
    is_repacked: bool,
) -> tuple[Graph, Source | None]:
    """`is_repacked`: the device makes a copy of the weights, in host memory.

    The originals cannot be freed, so they count too unless they are mapped from a file.
    """
    tensors = open_tensors(model, checkpoint)
    counted = "float" if model.is_encoder else weight_format
    size = sum(_served_bytes(each, counted, tensors) for each in model.weights)
    slot_bytes = slot_values(model.weights, config.adapter_limits) * np.float32().itemsize
    build = partial(
        build_graph,
        *(model, tensors, weight_format, max_model_len, threads),
        tiles_experts=tiles_experts,
    )
    is_tuned = config.calibration and weight_format in ("int8", "int4")
    settings = "openvino", weight_format, is_tuned, tiles_experts, type(model), model.weights
    is_kept = size >= _LEAST_KEPT_BYTES
    kept = entries.open(settings, Layout, "packed weights") if is_kept else None
    check_weights_fit(size * (2 if is_repacked and not kept else 1) + slot_bytes, weight_format)
    limits = max_model_len, config.adapter_limits
    if kept and (found := kept.load()):
        logger.info("Mapping the packed weights in %s", kept.path)
        constants = Constants(*found)
        return build(slots, constants=constants), _source(kept, constants, model, *limits)

    tuning = None
    if is_tuned:
        is_int4 = weight_format == "int4"
        tuning = tune(checkpoint, model, tensors, "int4" if is_int4 else "int8", threads)
    if not kept:
        return build(slots, tuning=tuning), None
    constants = build(None, tuning=tuning).constants
    if entries.write(kept, *constants.packed()):
        del constants  # first, or both copies would be resident while the checksum is read
        constants = Constants(*kept.load() or ())  # empty if another process has removed it
    elif is_repacked:
        check_weights_fit(size + slot_bytes, weight_format)  # one copy has been made
    graph = build(slots, constants=constants, tuning=tuning)
    return graph, _source(kept, constants, model, *limits)


def load_stages(
    entries: Entries, checkpoint: Checkpoint, tower: Tower, weight_format: HeldFormat, threads: int
) -> list[tuple[Graph, Source | None]]:
    tensors = open_tensors(tower, checkpoint)
    size = sum(weights.served_bytes(each, "float", tensors) for each in tower.weights)
    check_weights_fit(size, weight_format)
    build = partial(stage_graphs, tower, tensors, weight_format, threads)
    settings = "openvino", weight_format, type(tower), tower.weights
    kept = entries.open(settings, Layout, "packed weights") if size >= _LEAST_KEPT_BYTES else None
    constants = Constants(*(kept and kept.load()) or ())
    if kept and constants.mapped is None:
        build(constants)
        if entries.write(kept, *constants.packed()):
            del constants  # as above
            constants = Constants(*kept.load() or ())
    graphs = enumerate(build(constants))
    return [(graph, _source(kept, constants, tower, number)) for number, graph in graphs]


def _source(
    kept: WeightCache[Layout] | None, constants: Constants, model: Model, *others: object
) -> Source | None:
    """`others` is all else that the graph was built from."""
    if not kept or constants.mapped is None:
        return None
    description = re.sub(r" at 0x[0-9a-f]+", "", repr(model))  # a function's address varies
    return Source(constants.mapped, repr((kept.checksum, description, others)))


def _served_bytes(weight: Weight, held: HeldFormat, tensors: Tensors) -> int:
    if held == "stored":  # at the least
        held = "int4" if has_few_bits(weight, tensors) else "int8"
    return weights.served_bytes(weight, held, tensors)
