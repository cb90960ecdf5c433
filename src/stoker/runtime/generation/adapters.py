"""Reads LoRA adapters for a language model, and fits the model's settings to them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec

from stoker.backends.base import AdapterSlots, Backend
from stoker.checkpoint.adapter.files import AdapterFiles
from stoker.checkpoint.adapter.tensors import changes_a_tower, changes_digest, read_changes
from stoker.checkpoint.base import Checkpoint
from stoker.config.engine import BUILT_IN_BACKENDS, MAX_LORA_RANK, EngineConfig
from stoker.engine.adapters import Adapter
from stoker.models.ops import Model
from stoker.protocol.errors import RequestError, StokerError
from stoker.text.chat_template import find_sources
from stoker.text.renderer import Renderer
from stoker.utils.files import read_json

logger = logging.getLogger(__name__)

_MAX_FITTED_SLOTS = 16  # each takes memory, whether or not a request uses it


class _AddedToken(msgspec.Struct):
    id: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    content: str


class _TokenizerFile(msgspec.Struct):
    """Building a whole tokenizer would hold the interpreter, and so every stream, for a while."""

    added_tokens: list[_AddedToken] = []


@dataclass(frozen=True)
class AdapterReader:
    """Any thread may use it."""

    config: EngineConfig
    model: Model
    renderer: Renderer | None  # None where another server renders the prompts
    backend: Backend | None = None  # once it is loaded, which fixes the limits

    def read(self, name: str, files: AdapterFiles) -> Adapter:
        """Raises RequestError unless the adapter fits the model."""
        max_rank = self.config.max_lora_rank or MAX_LORA_RANK
        if self.backend is not None:
            max_rank = self.config.adapter_limits.rank
        with errors_naming_adapter(name):
            weights, map_names = self.model.weights, self.model.weights_mapper
            changes = read_changes(
                files.config, views := files.views(), weights, map_names, max_rank
            )
        adapter = Adapter(
            name, files.source, changes_digest(changes), changes, changes_a_tower(views)
        )
        if self.backend is not None:
            self.check(adapter)
        logger.info(
            "Read the LoRA adapter %r, of rank %d on %d matrices, which was trained on %.200r",
            *(name, _rank(adapter), len(changes), files.config.base_model_name_or_path),
        )
        if self.renderer:
            _warn_of_own_tokenizer(name, files.folder, self.renderer)
        return adapter

    def check(self, adapter: Adapter) -> None:
        """Raises RequestError unless the back end can apply it."""
        with errors_naming_adapter(adapter.name):
            if not isinstance(self.backend, AdapterSlots):
                raise StokerError(f"the {self.config.backend} back end takes no LoRA adapters")
            self.backend.check_adapter(adapter.changes)


def _warn_of_own_tokenizer(name: str, folder: Path, renderer: Renderer) -> None:
    """Trainers save both with every adapter, and mostly they are the base's."""
    advice = "to use the adapter's, serve it as the model itself"
    with suppress(StokerError):  # it is not used, so it may as well be unreadable
        own = own_templates(folder).get("default")
        if own and own != renderer.template.sources.get("default"):
            logger.warning(
                "The adapter %r has another chat template than the model's, which is the one "
                "in use; %s, or give --chat-template",
                *(name, advice),
            )
    with suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
        text = (folder / "tokenizer.json").read_bytes()
        to_bytes = renderer.tokenizer.uncached_token_bytes
        for token in msgspec.json.decode(text, type=_TokenizerFile).added_tokens:
            spellings = token.content, token.content.replace("▁", " ")  # SentencePiece's
            if to_bytes(token.id).decode(errors="replace") not in spellings:
                logger.warning(
                    "The adapter %r has the token %.60r, which the model's tokenizer lacks, "
                    "and that is the one in use; %s",
                    *(name, token.content, advice),
                )
                break


@contextmanager
def errors_naming_adapter(name: str) -> Iterator[None]:
    """Whoever asked for the adapter is at fault, and not the server."""
    try:
        yield
    except StokerError as error:
        raise RequestError(f"cannot load the adapter {name!r}: {error}", "lora_path") from None


def own_templates(folder: Path) -> dict[str, str]:
    """The chat templates that were saved with an adapter."""
    return find_sources(folder, read_json(folder / "tokenizer_config.json", optional=True))


def fit_adapter_limits(
    config: EngineConfig, checkpoint: Checkpoint, adapters: Sequence[Adapter]
) -> EngineConfig:
    """Limits that are not given fit `adapters`, and leave room for more if `enable_lora` is set."""
    if not (adapters or config.enable_lora):
        return config
    if checkpoint.is_exported:
        raise StokerError("an exported OpenVINO graph takes no LoRA adapters")
    if config.backend not in BUILT_IN_BACKENDS:
        raise StokerError(f"the {config.backend} back end takes no LoRA adapters")
    least = config.adapter_limits
    num_slots = min(len({adapter.digest for adapter in adapters}), _MAX_FITTED_SLOTS)
    return replace(
        config,
        enable_lora=True,
        max_loras=config.max_loras or max(least.slots, num_slots),
        max_lora_rank=config.max_lora_rank or max([least.rank, *map(_rank, adapters)]),
        max_cpu_loras=max(config.max_cpu_loras, len(adapters)),
    )


def _rank(adapter: Adapter) -> int:
    return max(len(change.a) for change in adapter.changes.values())
