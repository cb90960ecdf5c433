"""How a decoder scores a query and a document: its prompt, and what is read off its last token."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.sentence_files import Recipe, has_sentence_modules
from stoker.config.engine import EngineConfig
from stoker.models import architecture
from stoker.models.pooling import resolve_task
from stoker.protocol.errors import StokerError
from stoker.text.chat_template import find_sources
from stoker.text.renderer import Renderer
from stoker.text.score_template import QWEN3_RERANKER, ScoreTemplate, names_pair_roles
from stoker.text.tokenizer import Tokenizer

# The keys of config.json with which vLLM turns a language model into a reranker.
_OVERRIDES = ("architectures", "classifier_from_token", "method", "is_original_qwen3_reranker")
_AS_QWEN3_RERANKER = {"classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": True}
_NUM_TOKENS = {"from_2_way_softmax": 2, "no_post_processing": 1}  # by vLLM's method


class Scorer(NamedTuple):
    template: ScoreTemplate | None  # None: the tokenizer joins the pair
    token_ids: tuple[int, ...]  # the first one's logit, less a second's; empty for a classifier
    pad_id: int | None  # a classifier reads the last token that is not this one


def override_config(checkpoint: Checkpoint, config: EngineConfig) -> None:
    """Changes the checkpoint's config as `--hf-overrides` or `--convert classify` says."""
    overrides: Mapping[str, Any] = config.hf_overrides or {}
    if unknown := sorted(overrides.keys() - {*_OVERRIDES}):
        raise StokerError(
            f"--hf-overrides takes only a reranker's {', '.join(_OVERRIDES)}; for "
            f"{', '.join(unknown)}, edit config.json in a copy of the checkpoint"
        )
    if config.convert == "classify" and not overrides and _is_plain_language_model(checkpoint):
        if checkpoint.config.get("model_type") != "qwen3":
            raise StokerError(
                "to score with a language model, name its tokens, as in --hf-overrides "
                """'{"classifier_from_token": ["no", "yes"]}', and give its --chat-template"""
            )
        overrides = _AS_QWEN3_RERANKER
    if overrides.get("is_original_qwen3_reranker"):
        overrides = {**_AS_QWEN3_RERANKER, **overrides}
    if overrides:
        checkpoint.config = checkpoint.config.with_values(**overrides)
    is_asked = overrides or config.convert == "classify"
    if is_asked and resolve_task(checkpoint) in ("generate", "embed"):
        raise StokerError(
            "--hf-overrides and --convert classify are for rerankers and classifiers, but this is "
            "neither a classifier nor a language model with a classifier_from_token"
        )


def _is_plain_language_model(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    is_marked = has_sentence_modules(checkpoint) or config.get("classifier_from_token") is not None
    return (
        architecture(config).endswith(("ForCausalLM", "ForConditionalGeneration")) and not is_marked
    )


def plan_scorer(
    config: EngineConfig, checkpoint: Checkpoint, recipe: Recipe, renderer: Renderer
) -> Scorer:
    tokenizer, size = renderer.tokenizer, renderer.vocab_size
    settings = checkpoint.config.language_model()
    token_ids = _named_tokens(settings, tokenizer) or recipe.score_token_ids
    if any(not 0 <= each < size for each in token_ids):
        raise StokerError(f"it scores with the tokens {list(token_ids)}, but has only {size}")
    template = None
    if source := _template_source(config, checkpoint, recipe, tokenizer):
        if recipe.lowercases:
            raise StokerError("do_lower_case is not supported with a chat template")
        template = ScoreTemplate(
            source,
            tokenizer,
            recipe.template_kwargs,
            # As in vLLM, for which such files are written, but not in sentence-transformers.
            adds_special_tokens=config.chat_template is not None,
            parse_special_tokens=config.parse_special_tokens,
        )
    elif settings.get("classifier_from_token") is not None:
        raise StokerError("a reranker made from a language model needs its --chat-template")
    return Scorer(template, token_ids, None if token_ids else padding_id(checkpoint))


def padding_id(checkpoint: Checkpoint) -> int | None:
    pad_id = checkpoint.config.language_model().get("pad_token_id")
    return pad_id if type(pad_id) is int else None


def _named_tokens(settings: Config, tokenizer: Tokenizer) -> tuple[int, ...]:
    """vLLM lists the token of a bad match first."""
    if (names := settings.get("classifier_from_token")) is None:
        return ()
    method = settings.get("method")
    counts = [each for name, each in _NUM_TOKENS.items() if method in (None, name)]
    if not isinstance(names, list) or len(names) not in counts:
        raise StokerError(
            'classifier_from_token must be like ["no", "yes"], with the method from_2_way_softmax, '
            'or like ["Yes"], with no_post_processing'
        )
    token_ids = []
    for name in reversed(names):
        if not isinstance(name, str) or (token_id := tokenizer.token_id(name)) is None:
            raise StokerError(f"classifier_from_token has {name!r}, which is not one token")
        token_ids.append(token_id)
    return tuple(token_ids)


def _template_source(
    config: EngineConfig, checkpoint: Checkpoint, recipe: Recipe, tokenizer: Tokenizer
) -> str | None:
    """A checkpoint often keeps its base model's template, which is for chats and is passed over."""
    folder = checkpoint.tokenizer_folder
    if config.chat_template is not None:
        source = find_sources(folder, {}, config.chat_template)["default"]
        if "add_generation_prompt" in source and not names_pair_roles(source):
            raise StokerError(
                "--chat-template is for chats, but it applies to this reranker too, whose template "
                "must read the roles query and document"
            )
        return source
    name = recipe.template_name
    if name != "default" and re.fullmatch(r"[\w-]+", name):
        with suppress(StokerError):  # it may be in tokenizer_config.json
            checkpoint.fetch(f"additional_chat_templates/{name}.jinja")
    own = find_sources(folder, tokenizer.config).get(name)
    if recipe.reads_messages and own is None:
        raise StokerError(f"its sentence-transformers files need the chat template {name!r}")
    if recipe.reads_messages or (recipe.reads_messages is None and names_pair_roles(own or "")):
        return own
    return QWEN3_RERANKER if checkpoint.config.flag("is_original_qwen3_reranker") else None
