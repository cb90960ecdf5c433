"""The flags for LoRA adapters, which are vLLM's."""

import inspect
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from stoker.cli.help import Group
from stoker.cli.options import Handler, option, parse_json, with_flags
from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)

_VLLM_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


class _JsonModule(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False  # a layout of experts' adapters, which are refused in either


def _settings(
    engine: EngineConfig,
    *,
    lora_modules: Annotated[
        list[str] | None,
        option(
            Group.LORA,
            "A PEFT adapter's name in the API, and its folder or hub name. Repeat it. As JSON, it "
            "has name, path and base_model_name.",
            "NAME=PATH",
        ),
    ] = None,
    allow_runtime_lora_updating: Annotated[
        bool, option(Group.LORA, "Let clients load and unload adapters, from any path.")
    ] = False,
    enable_lora: Annotated[
        bool | None,
        option(Group.LORA, f"Implied by the two above. With it, {_VLLM_VARIABLE} is followed."),
    ] = None,
    max_loras: Annotated[
        int | None,
        option(
            Group.LORA,
            "Most adapters in one step. More take turns. Default: those given, up to 16, and at "
            "least 4 if clients may load them.",
        ),
    ] = None,
    max_lora_rank: Annotated[
        int | None,
        option(
            Group.LORA,
            "The highest rank. Default: that of those given, and at least 16 if clients may load "
            "them.",
        ),
    ] = None,
    max_cpu_loras: Annotated[
        int, option(Group.LORA, "Most adapters that a model holds. Those given always fit.")
    ] = EngineConfig.max_cpu_loras,
) -> tuple[EngineConfig, tuple[LoRAModule, ...]]:
    """The config has `enable_lora` only if adapters may come later."""
    modules = tuple(each for text in lora_modules or () for each in _parse_modules(text))
    is_open = allow_runtime_lora_updating
    if enable_lora is False and (modules or is_open):
        flag = "--lora-modules" if modules else "--allow-runtime-lora-updating"
        raise StokerError(f"--no-enable-lora and {flag} disagree")
    if enable_lora or modules:
        is_open |= os.environ.get(_VLLM_VARIABLE, "").strip().lower() in ("1", "true")
    if enable_lora and not (modules or is_open):
        logger.info(
            "--enable-lora has no effect without --lora-modules or --allow-runtime-lora-updating"
        )
    engine = replace(
        engine,
        enable_lora=is_open,
        max_loras=max_loras,
        max_lora_rank=max_lora_rank,
        max_cpu_loras=max_cpu_loras,
    )
    return engine, modules


def lora_settings_from(
    engine: EngineConfig, values: Mapping[str, Any]
) -> tuple[EngineConfig, tuple[LoRAModule, ...]]:
    """`values` has those of the adapters' flags, among others."""
    _, *names = inspect.signature(_settings).parameters
    return _settings(engine, **{name: values[name] for name in names})


def _parse_modules(text: str) -> list[LoRAModule]:
    if not (text := text.strip()):  # as an empty shell variable leaves it
        return []
    if not text.startswith(("{", "[")):
        name, equals, path = text.partition("=")
        if not equals:
            raise StokerError(f"--lora-modules takes NAME=PATH or JSON, not {text!r:.200}")
        return [LoRAModule(name.strip(), path.strip())]
    given = parse_json("--lora-modules", text)
    try:
        listed = msgspec.convert(given if isinstance(given, list) else [given], list[_JsonModule])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise StokerError(f"--lora-modules is not valid: {error}") from None
    return [LoRAModule(each.name, each.path, each.base_model_name) for each in listed]


def with_lora_options(handler: Handler) -> Handler:
    """For a handler with the parameters `engine` and `adapters`."""
    _, *flags = inspect.signature(_settings).parameters.values()

    def run(engine: EngineConfig, **values: Any) -> None:
        engine, modules = _settings(engine, **{each.name: values.pop(each.name) for each in flags})
        handler(engine=engine, adapters=modules, **values)

    return with_flags(handler, flags, run, without="adapters")
