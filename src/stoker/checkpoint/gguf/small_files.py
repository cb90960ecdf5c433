"""Hugging Face's small files, made from a GGUF model's metadata: all of it but the weights."""

import json
import logging
from typing import Any

from gguf import PoolingType

from stoker.checkpoint.gguf.cache import VERSION
from stoker.checkpoint.gguf.checkpoint import NOTES_FILE
from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.ollama.modelfile import apply_modelfile
from stoker.checkpoint.gguf.tokenizer import tokenizer_json
from stoker.checkpoint.gguf.towers.tower import Tower
from stoker.checkpoint.gguf.translation import Translation
from stoker.checkpoint.ollama.manifests import Modelfile
from stoker.protocol.errors import StokerError
from stoker.protocol.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_POOLING_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def small_files(
    model: Translation, tower: Tower | None = None, modelfile: Modelfile | None = None
) -> dict[str, str]:
    """Their texts, by their paths within a checkpoint's folder."""
    vocabulary = model.vocabulary
    tokenizer = tokenizer_json(vocabulary)
    token_ids = {
        "bos_token_id": vocabulary.roles["bos_token"],
        "eos_token_id": vocabulary.stop_ids(),
        "pad_token_id": vocabulary.roles["pad_token"],
    }
    # Without a class, transformers would choose one by the family, with splitting rules of its own.
    tokenizer_config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if templates := _chat_templates(model.metadata):
        tokenizer_config["chat_template"] = templates
    generation = token_ids | _sampling(model)
    if vocabulary.settings.get("suppress_tokens") is not None:
        generation["suppress_tokens"] = vocabulary.settings.array("suppress_tokens", int)
    objects = {
        "config.json": token_ids | model.config,
        "generation_config.json": generation,
        "tokenizer_config.json": tokenizer_config | vocabulary.named_tokens(),
        **_sentence_files(model),
    }
    if modelfile is not None and "modules.json" not in objects:
        warnings = apply_modelfile(
            modelfile, vocabulary, generation, objects["tokenizer_config.json"]
        )
        objects[NOTES_FILE] = {"version": VERSION, "warnings": warnings}
    if tower is not None:
        text = objects["config.json"]
        del text["architectures"]
        objects["config.json"] = tower.config | {"text_config": text}
        objects["preprocessor_config.json"] = tower.image_processor
        objects["tokenizer_config.json"] |= tower.named_tokens
    texts = {name: json.dumps(value, indent=2) for name, value in objects.items()}
    return texts | {"tokenizer.json": tokenizer}


def _chat_templates(metadata: Metadata) -> str | list[dict[str, str]]:
    default = metadata.text("tokenizer.chat_template", "")
    named = metadata.under("tokenizer.chat_template")
    if not named.values:
        return default
    templates = {"default": default} | {name: named.text(name) for name in named.values}
    return [{"name": name, "template": text} for name, text in templates.items() if text]


def _sampling(model: Translation) -> dict[str, Any]:
    stored = model.metadata.under("general.sampling").values
    if others := stored.keys() - _SAMPLING_KEYS.keys():
        logger.warning(
            "%s has sampling defaults that are not used: %.200r", model.origin, sorted(others)
        )
    sampling = {own: stored[key] for key, own in _SAMPLING_KEYS.items() if key in stored}
    if not all(type(value) in (int, float) for value in sampling.values()):
        raise model.error("the sampling defaults must be numbers")
    try:
        SamplingParams(**sampling)
    except StokerError as error:
        raise model.error(f"a sampling default is invalid: {error}") from None
    return sampling | {"do_sample": True} if sampling else {}


def _sentence_files(model: Translation) -> dict[str, Any]:
    """The file does not say whether to normalise. llama.cpp's server does, as most models do."""
    kind = model.settings.natural("pooling_type", PoolingType.NONE.value)
    is_reranker = model.config["architectures"][0].endswith("ForSequenceClassification")
    if kind == PoolingType.NONE or is_reranker:
        return {}
    if (mode := {each.value: name for each, name in _POOLING_MODES.items()}.get(kind)) is None:
        raise model.error(f"the pooling type {kind} is not supported")
    modules = [
        {"type": f"sentence_transformers.models.{name}", "path": path}
        for name, path in _MODULES.items()
    ]
    return {"modules.json": modules, "1_Pooling/config.json": {"pooling_mode": mode}}
