"""What the files of sentence-transformers say to do before and after the model."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.safetensors import SINGLE_FILE, SafetensorsCheckpoint
from stoker.checkpoint.weights import Tensors
from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json, read_text

_MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"

# By the flag that older files have for each, in the order in which they are concatenated.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU")
# Settings that would change the answer, with the values at which they change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "processing_kwargs": ({},),
    "model_args": ({},),
    "tokenizer_args": ({},),
    "config_args": ({},),
    "query_length": (),
    "document_length": (),
    "query_expansion": (),
    "use_residual": (False,),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("sentence_embedding", "token_embeddings", "scores"),
    "model_type": ("SentenceTransformer", "CrossEncoder"),
}


class DenseModule(NamedTuple):
    checkpoint: Checkpoint
    path: str  # of its folder, within the checkpoint's
    outputs: int
    has_bias: bool
    activation: str

    def fetch_weights(self) -> None:
        self.checkpoint.fetch(f"{self.path}/{SINGLE_FILE}")

    def tensors(self) -> Tensors:
        return SafetensorsCheckpoint(self.path, self.checkpoint.folder / self.path).tensors()


@dataclass(frozen=True)
class Recipe:
    pooling: tuple[str, ...] = ()  # modes; none if the files have no Pooling module
    pools_prompt: bool = True
    dense: tuple[DenseModule, ...] = ()
    normalizes: bool = False
    score_activation: str = "Sigmoid"
    max_len: int | None = None
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    dimensions: int | None = None


def has_sentence_modules(checkpoint: Checkpoint) -> bool:
    return (checkpoint.folder / _MODULES_FILE).exists()


def read_recipe(checkpoint: Checkpoint) -> Recipe:
    config = checkpoint.config
    model = _settings(checkpoint.folder / _MODEL_FILE, optional=True)
    transformer = _settings(checkpoint.folder / _TRANSFORMER_FILE, optional=True)
    if other := set(transformer.section("modality_config").values) - {"text"}:
        raise StokerError(f"{_TRANSFORMER_FILE}: the modality {min(other)} is not supported")
    prompts = {name: text or "" for name, text in model.section("prompts").values.items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise StokerError(f"{_MODEL_FILE}: prompts must be strings")
    if (default := model.get("default_prompt_name")) is not None and str(default) not in prompts:
        raise StokerError(f"{_MODEL_FILE}: the default prompt {default!r} is not among its prompts")
    activation = (
        model.get("activation_fn")
        or config.section("sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function", "torch.nn.Sigmoid")
    )
    recipe = Recipe(
        score_activation=_activation(activation),
        max_len=transformer.nullable("max_seq_length"),
        lowercases=transformer.flag("do_lower_case"),
        prompts=prompts,
        default_prompt=prompts.get(str(default), ""),
        dimensions=model.nullable("truncate_dim"),
    )
    for kind, path in _modules(checkpoint.folder / _MODULES_FILE):
        recipe = _with_module(recipe, kind, path, checkpoint)
    return recipe


def _modules(path: Path) -> list[tuple[str, str]]:
    """The kind and the folder of each module after the Transformer."""
    if not path.exists():
        return []
    try:
        listed = [(str(each["type"]), str(each["path"])) for each in json.loads(read_text(path))]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise StokerError(f"{path} must be a list of objects with a type and a path") from None
    # Releases have moved the classes from one Python module to another.
    modules = [(re.sub(r"^sentence_transformers\.(\w+\.)*", "", kind), at) for kind, at in listed]
    kinds = ", ".join(kind for kind, _ in modules)
    if not re.fullmatch(r"Transformer(, Pooling(, Dense)*(, Normalize)?)?", kinds):
        raise StokerError(
            f"{_MODULES_FILE} lists {kinds or 'nothing'}; only a Transformer, followed by Pooling, "
            "any Dense modules and Normalize, is supported"
        )
    if modules[0][1]:
        raise StokerError(f"{_MODULES_FILE}: a Transformer in a folder of its own is not supported")
    for _, folder in modules[1:]:
        if not re.fullmatch(r"\w[\w.-]*", folder):
            raise StokerError(f"{_MODULES_FILE} lists {folder!r}, which is not a folder's name")
    return modules[1:]


def _with_module(recipe: Recipe, kind: str, path: str, checkpoint: Checkpoint) -> Recipe:
    if kind == "Normalize":
        return replace(recipe, normalizes=True)
    settings = _settings(checkpoint.fetch(f"{path}/config.json"))
    if kind == "Pooling":
        pools_prompt = settings.flag("include_prompt", True)
        return replace(recipe, pooling=_pooling_modes(settings), pools_prompt=pools_prompt)
    dense = DenseModule(
        checkpoint,
        path,
        settings.count("out_features"),
        settings.flag("bias", True),
        _activation(settings.get("activation_function", "torch.nn.Tanh")),
    )
    return replace(recipe, dense=(*recipe.dense, dense))


def _pooling_modes(settings: Config) -> tuple[str, ...]:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.flag(flag)]
    given = settings.get("pooling_mode") or flagged or "mean"
    modes = tuple(given) if isinstance(given, list) else (given,)
    for mode in modes:
        if mode not in _POOLING_FLAGS.values():
            raise StokerError(f"the pooling mode {mode!r} is not supported")
    return modes


def _activation(path: object) -> str:
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in _ACTIVATIONS:
        raise StokerError(f"the activation {path} is not supported, only {', '.join(_ACTIVATIONS)}")
    return name


def _settings(path: Path, optional: bool = False) -> Config:
    settings = Config(read_json(path, optional=optional), str(path))
    for key, harmless in _UNSUPPORTED.items():
        if (value := settings.get(key)) is not None and value not in harmless:
            raise StokerError(f"{path}: {key} {value!r} is not supported")
    return settings
