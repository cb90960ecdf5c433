"""What the files of sentence-transformers say to do before and after the model."""

import json
import re
from collections.abc import Mapping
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
# A reranker that is built on a decoder may also have these.
_OF_DECODER_RERANKERS = {
    "transformer_task": ("text-generation", "any-to-any"),
    "module_input_name": ("causal_logits",),
    "module_output_name": ("causal_logits",),
}
# Arguments of transformers' `apply_chat_template` that are not variables, and change the tokens.
_NOT_VARIABLES = {"max_length", "continue_final_message", "add_special_tokens"}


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
    # The rest are for rerankers that are built on decoders.
    score_token_ids: tuple[int, ...] = ()  # LogitScore's true token, and any false one
    reads_messages: bool | None = None  # through a chat template; None if the files do not say
    template_name: str = "default"
    template_kwargs: dict[str, Any] = field(default_factory=dict)


def has_sentence_modules(checkpoint: Checkpoint) -> bool:
    return (checkpoint.folder / _MODULES_FILE).exists()


def has_logit_score(checkpoint: Checkpoint) -> bool:
    """Whether it is a language model that sentence-transformers uses as a reranker."""
    return any(kind == "LogitScore" for kind, _ in _modules(checkpoint.folder / _MODULES_FILE))


def read_recipe(checkpoint: Checkpoint, is_decoder_reranker: bool = False) -> Recipe:
    config = checkpoint.config
    model = _settings(checkpoint.folder / _MODEL_FILE, optional=True)
    path = checkpoint.folder / _TRANSFORMER_FILE
    if is_decoder_reranker:
        transformer, recipe = _decoder_reranker_settings(path)
    else:
        transformer, recipe = _settings(path, optional=True), Recipe()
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
    if (
        config.get("classifier_from_token") is not None
    ):  # vLLM's way, whose scores are probabilities
        activation = "torch.nn.Sigmoid"
    recipe = replace(
        recipe,
        score_activation=_activation(activation),
        max_len=transformer.nullable("max_seq_length"),
        lowercases=transformer.flag("do_lower_case"),
        prompts=prompts,
        default_prompt=prompts.get(str(default), ""),
        dimensions=model.nullable("truncate_dim"),
    )
    for kind, folder in _modules(checkpoint.folder / _MODULES_FILE):
        if kind == "LogitScore" and not is_decoder_reranker:
            raise StokerError(f"{_MODULES_FILE}: LogitScore is supported only after a decoder")
        recipe = _with_module(recipe, kind, folder, checkpoint)
    return recipe


def _decoder_reranker_settings(path: Path) -> tuple[Config, Recipe]:
    """The Transformer module's settings, and a recipe with what they say of the chat template."""
    given = Config(read_json(path, optional=True), str(path))
    processing = dict(given.section("processing_kwargs").values)
    variables = dict(Config(processing, str(path)).section("chat_template").values)
    if barred := sorted(variables.keys() & _NOT_VARIABLES):
        raise StokerError(f"{path}: {barred[0]} in processing_kwargs is not supported")
    processing.pop("chat_template", None)
    modalities = given.section("modality_config").values
    recipe = Recipe(
        reads_messages="message" in modalities if modalities else None,
        template_name=str(variables.pop("chat_template", None) or "default"),
        template_kwargs=variables,
    )
    rest = given.with_values(processing_kwargs=processing)
    return _checked(rest, path, _OF_DECODER_RERANKERS), recipe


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
    if not re.fullmatch(r"Transformer(, Pooling(, Dense)*(, Normalize)?|, LogitScore)?", kinds):
        raise StokerError(
            f"{_MODULES_FILE} lists {kinds or 'nothing'}; only a Transformer, followed by Pooling, "
            "any Dense modules and Normalize, or by LogitScore, is supported"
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
    file = checkpoint.fetch(f"{path}/config.json")
    if kind == "LogitScore":
        settings = _checked(Config(read_json(file), str(file)), file, _OF_DECODER_RERANKERS)
        true, false = settings.get("true_token_id"), settings.get("false_token_id")
        token_ids = (true,) if false is None else (true, false)
        if set(map(type, token_ids)) != {int}:
            raise StokerError(f"{file}: true_token_id, and any false_token_id, must be integers")
        return replace(recipe, score_token_ids=token_ids)
    settings = _settings(file)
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
    return _checked(Config(read_json(path, optional=optional), str(path)), path, {})


def _checked(settings: Config, path: Path, also: Mapping[str, tuple[str, ...]]) -> Config:
    for key, harmless in _UNSUPPORTED.items():
        if (value := settings.get(key)) is not None and value not in harmless + also.get(key, ()):
            raise StokerError(f"{path}: {key} {value!r} is not supported")
    return settings
