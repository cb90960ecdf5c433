"""adapter_model.safetensors: from PEFT's tensors to changes of a model's matrices."""

import logging
import re
from collections.abc import Iterable, Mapping
from hashlib import sha256

import numpy as np

from stoker.checkpoint.adapter.config import MERGE_ADVICE, AdapterConfig
from stoker.checkpoint.base import MapNames
from stoker.checkpoint.views import FLOATS, View, Views
from stoker.checkpoint.weights import LowRank, LowRanks, Weight
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)

_FACTOR = re.compile(r"(?:base_model\.model\.)?([\w.]{1,256})\.lora_([AB])\.weight", re.ASCII)
# The parts of a multimodal checkpoint that text does not pass through.
_NOT_FOR_TEXT = re.compile(
    r"(^|\.)(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|connector|"
    r"embed_vision|embed_audio|vision_embedder)\."
)

_MAX_VALUE = 65504  # float16's, in which a back end may hold them

_Factors = dict[str, View]  # a module's, under "A" and "B"


def read_changes(
    config: AdapterConfig,
    views: Views,
    weights: Iterable[Weight],
    map_names: MapNames,
    max_rank: int,
) -> LowRanks:
    """`weights` and `map_names` are the base model's. Every shape is checked before any is read."""
    modules = _by_module(views)
    matrices = {weight.name: weight for weight in weights if len(weight.shape) == 2}
    targets: dict[str, Weight] = {}
    for module, factors in modules.items():
        targets[module] = _matrix(module, factors["A"], matrices, map_names)
        del matrices[targets[module].name]  # a second change to it would displace the first
    settings = config.ranks_and_scales(modules)
    for module, (rank, _) in settings.items():
        _check(module, modules[module], targets[module], rank)
    if (rank := max(rank for rank, _ in settings.values())) > max_rank:
        raise StokerError(f"its rank is {rank}, but --max-lora-rank is {max_rank}")
    return {
        targets[module].name: _read(module, modules[module], scale)
        for module, (_, scale) in settings.items()
    }


def changes_digest(changes: LowRanks) -> str:
    """Equal only for adapters that compute the same, whatever their names and files."""
    digest = sha256()
    for name in sorted(changes):
        for factor in changes[name]:
            digest.update(f"{name}{factor.shape}".encode())
            digest.update(factor.data)
    return digest.hexdigest()


def changes_a_tower(views: Views) -> bool:
    return any(_NOT_FOR_TEXT.search(name) and "audio" not in name for name in views)


def _by_module(views: Views) -> dict[str, _Factors]:
    modules: dict[str, _Factors] = {}
    skipped = []
    for name, view in views.items():
        if _NOT_FOR_TEXT.search(name):
            skipped.append(name)
        elif match := _FACTOR.fullmatch(name):
            if modules.setdefault(match[1], {}).setdefault(match[2], view) is not view:
                raise StokerError(f"it has lora_{match[2]} of {match[1]} twice")
        else:
            raise StokerError(
                f"the tensor {name!r:.200} is not supported, as it is no lora_A or lora_B of a "
                f"linear layer: {MERGE_ADVICE}"
            )
    if not modules:
        raise StokerError("it has no tensor that changes a language model")
    for module, factors in modules.items():
        if missing := {"A", "B"} - factors.keys():
            raise StokerError(f"it lacks the tensor {module}.lora_{missing.pop()}.weight")
    if skipped:
        logger.info(
            "Skipping %d tensors of the adapter that are for images or audio, such as %.200r",
            len(skipped),
            skipped[0],
        )
    return modules


def _matrix(module: str, view: View, matrices: Mapping[str, Weight], map_names: MapNames) -> Weight:
    """`map_names` needs a view, but only its name counts."""
    stored = f"{module}.weight"
    # A mapper may hand a tied LM head to the embedding, which such an adapter leaves alone.
    if module.endswith("lm_head"):
        raise StokerError(f"LoRA on {module} is not supported: {MERGE_ADVICE}")
    for name in map_names({stored: view}):
        if name in matrices:
            return matrices[name]
    raise StokerError(
        f"it changes {module}, but the model has no such matrix; is it for another model?"
    )


def _check(module: str, factors: _Factors, matrix: Weight, rank: int) -> None:
    num_outputs, num_inputs = matrix.shape
    for part, shape in (("A", (rank, num_inputs)), ("B", (num_outputs, rank))):
        view, name = factors[part], f"{module}.lora_{part}.weight"
        if view.dtype not in FLOATS:
            raise StokerError(f"{name} is stored as {view.dtype!r:.20}, not as bf16, f16 or f32")
        if view.shape != shape:
            raise StokerError(
                f"{name} has shape {list(view.shape[:8])}, but rank {rank} on this model implies "
                f"{list(shape)}; is it for another model?"
            )


def _read(module: str, factors: _Factors, scale: float) -> LowRank:
    with np.errstate(all="ignore"):
        a, b = (factors[part].read_all().astype(np.float32, copy=False) for part in "AB")
        b *= np.float32(scale)
    if not (np.abs(a).max() <= _MAX_VALUE and np.abs(b).max() <= _MAX_VALUE):
        raise StokerError(f"its change to {module} holds a NaN, or a value beyond {_MAX_VALUE}")
    return LowRank(a, b)
