"""Everything about a model that is settled before its weights load, so that faults show early."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from stoker.backends.choice import settle_backend
from stoker.backends.precision import held_format
from stoker.backends.sizing import context_length
from stoker.checkpoint.adapter.files import AdapterFiles, as_adapter
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.generation import GenerationDefaults
from stoker.checkpoint.gguf.pairing import Mmproj
from stoker.checkpoint.loader import locate
from stoker.checkpoint.prequantized.scheme import read_scheme
from stoker.checkpoint.sentence_files import Recipe, read_recipe
from stoker.config.engine import EngineConfig
from stoker.config.speculative import SpeculativeConfig
from stoker.engine.adapters import Adapter
from stoker.models import describe_model
from stoker.models.decoder import Decoder
from stoker.models.encoder_heads import ClassifierHead
from stoker.models.loader import check_weights
from stoker.models.ops import Model
from stoker.models.pooling import (
    Classes,
    describe_classifier,
    describe_pooled_model,
    read_classes,
    resolve_task,
)
from stoker.models.vision.tower import Tower
from stoker.multimodal.placement import ImageSupport
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import Task
from stoker.runtime.generation.adapters import AdapterReader, fit_adapter_limits, own_templates
from stoker.runtime.generation.drafting import DraftPlan, plan_draft
from stoker.runtime.generation.vision import plan_tower, with_room_for_a_tile
from stoker.runtime.pooling.scorer import Scorer, override_config, padding_id, plan_scorer
from stoker.text.renderer import PromptOptions, Renderer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelPlan:
    """A model that has passed every check that needs no download of its weights."""

    config: EngineConfig  # its own, with the back end chosen
    checkpoint: Checkpoint
    task: Task
    model: Model
    renderer: Renderer
    max_model_len: int  # the KV cache may yet lower it

    def fetch_weights(self) -> None:
        """Downloads and checks a hub model's. A local one's were checked with the plan."""
        if self.checkpoint.commit is not None:
            self.checkpoint.fetch_weights()
            check_weights(self.model, self.checkpoint)

    def describe_weights(self, backend_description: str) -> str:
        """Differs between workers whose answers would."""
        config = self.config
        held_as: str = config.weights or "int8"
        if not self.checkpoint.is_exported:
            held_as = held_format(
                config, self.model, self.checkpoint.tensors(self.model.weights_mapper)
            )
            self.checkpoint.release_tensors()
        # Asking for calibration is not enough: it needs the native kernels and a tokenizer.
        held_as = "calibrated " * ("calibrated" in backend_description) + held_as
        if config.backend == "native":
            held_as += " with a u8 KV cache" * (config.kv_cache_dtype == "u8")
        return f"{self.checkpoint.sample_digest()} as {held_as} on {config.backend}"


@dataclass(frozen=True)
class LLMPlan(ModelPlan):
    defaults: GenerationDefaults
    speculation: SpeculativeConfig | None = None
    draft: DraftPlan | None = None
    own_adapter: Adapter | None = None  # it was given as the model; the rest is then its base's
    adapters: tuple[Adapter, ...] = ()  # served beside the model, under their own names
    tower: Tower | None = None

    def with_adapters(self, named: Mapping[str, AdapterFiles]) -> Self:
        """Reads them, and settles the back end's slots. Every plan passes here before it loads."""
        reader = AdapterReader(self.config, self.model, self.renderer)
        adapters = tuple(reader.read(name, files) for name, files in named.items())
        held = [*filter(None, [self.own_adapter]), *adapters]
        config = fit_adapter_limits(self.config, self.checkpoint, held)
        return replace(self, config=config, adapters=adapters)

    def fetch_weights(self) -> None:
        super().fetch_weights()
        if self.draft:
            self.draft.fetch_weights()


@dataclass(frozen=True)
class PoolingPlan(ModelPlan):
    recipe: Recipe
    scorer: Scorer | None = None  # of a reranker or a sequence classifier built on a decoder
    classifier: ClassifierHead | None = None
    classes: Classes | None = None  # of all but an embedder

    def fetch_weights(self) -> None:
        for dense in self.recipe.dense:
            dense.fetch_weights()
        super().fetch_weights()
        self.check_classifier()

    def check_classifier(self) -> None:
        """Its tensors are not among the model's weights, since no back end holds them."""
        for layer in self.classifier.layers if self.classifier else ():
            self.checkpoint.tensors(self.model.weights_mapper).check(layer.weights)


def locate_model(config: EngineConfig) -> Checkpoint:
    takes_images = config.max_images and config.runner != "pooling"
    mmproj: Mmproj = config.mmproj if takes_images else False
    return locate(config.model, config.revision, config.cache_dir, mmproj=mmproj)


def plan_model(config: EngineConfig) -> ModelPlan:
    """For the task that its checkpoint is made for, unless `config.runner` says otherwise."""
    checkpoint = locate_model(config)
    with errors_naming(config.model):
        if config.runner != "pooling" and as_adapter(checkpoint):
            return plan_llm(config, checkpoint)
        override_config(checkpoint, config)
        if (task := resolve_task(checkpoint, config.runner)) == "generate":
            return plan_llm(config, checkpoint)
        return _plan_pooling_model(replace(config, enable_lora=False), checkpoint, task)


def plan_llm(config: EngineConfig, checkpoint: Checkpoint) -> LLMPlan:
    if files := as_adapter(checkpoint):
        return _plan_adapter(config, files)
    return _plan_base(config, checkpoint)


def _plan_adapter(config: EngineConfig, files: AdapterFiles) -> LLMPlan:
    """An adapter as the model: on the base that it names, with any tokenizer saved beside it."""
    advice = "name a base yourself, as in `stoker serve BASE --lora-modules NAME=ADAPTER`"
    if not (base := files.config.base_model_name_or_path) or not base.isprintable():
        raise StokerError(f"the adapter has no usable base_model_name_or_path; {advice}")
    has_tokenizer = (files.folder / "tokenizer.json").exists()
    if config.chat_template is None and not has_tokenizer:
        template = own_templates(files.folder).get("default", "")
        if "{{" in template:  # other text would be taken for a path
            config = replace(config, chat_template=template)
    revision = None if os.path.exists(base) else files.config.revision  # noqa: PTH110
    config = replace(config, model=base, revision=revision)
    try:
        checkpoint = locate_model(config)
        plan = _plan_base(config, checkpoint, files.folder if has_tokenizer else None)
    except StokerError as error:
        raise StokerError(f"the adapter's base is {base}, but {error}; {advice}") from None
    adapter = AdapterReader(plan.config, plan.model, plan.renderer).read(files.source, files)
    return replace(plan, own_adapter=adapter)


def _plan_base(
    config: EngineConfig, checkpoint: Checkpoint, tokenizer_folder: Path | None = None
) -> LLMPlan:
    vision = plan_tower(config, checkpoint)
    tower = vision if isinstance(vision, Tower) else None
    model = describe_model(checkpoint.config, takes_images=tower is not None)
    if tower and isinstance(model, Decoder) and model.looks_ahead:
        config = with_room_for_a_tile(config, tower)
    max_model_len = context_length(config, model)
    options = PromptOptions(
        parse_special_tokens=config.parse_special_tokens,
        tool_call_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser,
    )
    renderer = Renderer.load(
        tokenizer_folder or checkpoint.tokenizer_folder,
        model.vocab_size,
        config.chat_template,
        options,
        images=ImageSupport(vision.processor, config.max_images)
        if isinstance(vision, Tower)
        else vision,
    )
    defaults = GenerationDefaults.read(
        checkpoint, model.vocab_size, renderer.tokenizer.eos_token_id
    ).with_choices(config.generation_config, config.override_generation_config or {})
    config = _settle(config, checkpoint, model)
    draft = None
    if speculation := SpeculativeConfig.of(config):
        draft = plan_draft(speculation, config, checkpoint, model, renderer.tokenizer)
    if draft and draft.is_head and isinstance(model, Decoder):
        model = replace(model, feeds_mtp=True)
    return LLMPlan(
        config,
        checkpoint,
        "generate",
        model,
        renderer,
        max_model_len,
        defaults,
        speculation,
        draft,
        tower=tower,
    )


@contextmanager
def errors_naming(source: str) -> Iterator[None]:
    """Says which of a server's models an error is about."""
    try:
        yield
    except StokerError as error:
        if str(error).startswith((f"{source} ", f"{source}:", f"{source}/")):
            raise
        raise StokerError(f"{source}: {error}") from None


def _plan_pooling_model(config: EngineConfig, checkpoint: Checkpoint, task: Task) -> PoolingPlan:
    if checkpoint.is_exported:
        raise StokerError("embedders, rerankers and classifiers are read from safetensors only")
    model = describe_pooled_model(checkpoint.config, task)
    has_scorer = task == "rerank" and not model.is_encoder
    classifier = describe_classifier(checkpoint.config, model)
    classes = None if task == "embed" else read_classes(checkpoint.config, task)
    recipe = _with_default_pooling(read_recipe(checkpoint, has_scorer), model, task, classifier)
    renderer = Renderer.load(checkpoint.tokenizer_folder, model.vocab_size)
    scorer = plan_scorer(config, checkpoint, recipe, renderer) if has_scorer else None
    if task == "classify" and not model.is_encoder:
        scorer = Scorer(None, (), padding_id(checkpoint))
    # Files that state no limit have a huge number here.
    stated = recipe.max_len or renderer.tokenizer.config.get("model_max_length")
    limits = (stated, model.max_len, config.max_model_len)
    max_len = min(limit for limit in limits if type(limit) is int and limit > 0)
    if task == "token_classify" and config.backend in ("auto", "openvino"):
        # With int8, the probabilities of a token that is torn between two labels are 0.03 off.
        config = replace(config, weights=config.weights or "float")
    config = _settle(config, checkpoint, model)
    plan = PoolingPlan(
        config, checkpoint, task, model, renderer, max_len, recipe, scorer, classifier, classes
    )
    if checkpoint.commit is None:
        plan.check_classifier()
    return plan


def _with_default_pooling(
    recipe: Recipe, model: Model, task: Task, classifier: ClassifierHead | None
) -> Recipe:
    if task != "embed":
        if recipe.pooling:
            raise StokerError("a classifier with a Pooling module is not supported")
        return replace(recipe, pooling=(classifier.pooling if classifier else "lasttoken",))
    if recipe.pooling:
        return recipe
    if model.is_encoder:
        return replace(recipe, pooling=("mean",))
    return replace(recipe, pooling=("lasttoken",), normalizes=True)


def _settle(config: EngineConfig, checkpoint: Checkpoint, model: Model) -> EngineConfig:
    """Chooses the back end and the weights' format, and checks the weights that are on disk."""
    if not checkpoint.is_gguf:
        config = follow_quantization(config, checkpoint.config)
    elif (asked := config.quantization) not in (None, "gguf"):
        raise StokerError(f"--quantization is {asked}, but the checkpoint is a GGUF file")
    config = settle_backend(config, checkpoint, model.is_encoder)
    if checkpoint.commit is None:
        check_weights(model, checkpoint)
    return config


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
