"""The flags of models on demand, and each model's own settings from the config file."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Annotated, Any

import typer

from stoker.cli.help import Group
from stoker.cli.lora_options import lora_settings_from
from stoker.cli.options import ENGINE_FLAGS, Handler, engine_config_from, option, with_flags
from stoker.cli.vllm_options import FOLLOWED_FLAGS, follow_vllm_flags
from stoker.config.on_demand import (
    DEFAULT_KEEP_ALIVE_MINUTES,
    DEFAULT_MAX_LOADED_MODELS,
    ModelSettings,
    OnDemandConfig,
)
from stoker.protocol.errors import StokerError
from stoker.protocol.keep_alive import parse_keep_alive

logger = logging.getLogger(__name__)

SECTIONS = "stoker.models"  # in the parser's `meta`: the config file's values, by model and flag
# What a model's section may set. The rest belong to the process.
MODEL_FLAGS = {
    *ENGINE_FLAGS,
    *FOLLOWED_FLAGS,
    *("model", "keep_alive", "auto_truncate", "lora_modules", "max_loras", "max_lora_rank"),
} - {"download_dir"}

# These describe one checkpoint. Each is given with the value that says nothing.
_FOR_ONE_MODEL: dict[str, object] = {
    **dict.fromkeys(("revision", "mmproj", "mm_processor_kwargs", "quantization", "draft_model")),
    **dict.fromkeys(("chat_template", "tool_call_parser", "reasoning_parser", "hf_overrides")),
    **dict.fromkeys(("lora_modules", "served_model_name")),
    **dict.fromkeys(("runner", "task", "convert"), "auto"),
}


def _duration(text: str) -> str:
    try:
        parse_keep_alive(text)
    except StokerError as error:
        raise typer.BadParameter(str(error).replace("keep_alive", "it", 1)) from None
    return text


def _flags(
    *,
    load_on_demand: Annotated[
        bool | None,
        option(
            Group.ON_DEMAND,
            "Serve every model on disk, loading each at its first request. Default: on if there "
            "is no MODEL and no --model-repository.",
        ),
    ] = None,
    max_loaded_models: Annotated[
        int, option(Group.ON_DEMAND, "Most models loaded on demand at once.")
    ] = DEFAULT_MAX_LOADED_MODELS,
    memory_budget: Annotated[
        float | None,
        option(
            Group.ON_DEMAND,
            "The most that their weights and KV caches may take. Default: 90% of the free memory.",
            "GIB",
        ),
    ] = None,
    keep_alive: Annotated[
        str,
        option(
            Group.ON_DEMAND,
            "How long an idle model stays loaded: seconds, or as in 1h30m. -1 sets no limit.",
            "TIME",
            callback=_duration,
        ),
    ] = f"{DEFAULT_KEEP_ALIVE_MINUTES}m",
    allow_pull: Annotated[
        bool, option(Group.ON_DEMAND, "Let clients download models from the Hub, with /api/pull.")
    ] = False,
) -> None:
    pass


_FLAGS = inspect.signature(_flags).parameters


@dataclass(frozen=True)
class ModelOptions:
    """Makes each model's settings: those of its section, over those of the whole server."""

    values: Mapping[str, Any]  # of every flag
    sections: Mapping[str, Mapping[str, Any]]

    def of_named(self, source: str, names: tuple[str, ...]) -> ModelSettings | None:
        """For a MODEL on the command line. None if the config file has no section for it."""
        key = next((each for each in (*names, source) if each in self.sections), None)
        if key is None:
            return None
        settings = self._settings(key, {**self.values, "lora_modules": None}, source)
        adapters = tuple(replace(each, base_model_name=names[0]) for each in settings.adapters)
        return replace(settings, adapters=adapters)

    def on_demand(self, has_models: bool, has_repository: bool) -> OnDemandConfig | None:
        values, asked = self.values, self.values["load_on_demand"]
        if not (not (has_models or has_repository) if asked is None else asked):
            changed = [name for name, each in _FLAGS.items() if values[name] != each.default]
            if idle := [_spelled(name) for name in changed if name != "load_on_demand"]:
                logger.warning("%s: no effect without --load-on-demand", ", ".join(idle))
            return None
        single = _for_one_model(values)
        if single and not has_models:
            name = next(iter(single))
            key = "a key" if name == "served_model_name" else f"a model's {_spelled(name)[2:]}"
            raise StokerError(
                f"{_spelled(name)} is for one model; give that MODEL, or make it {key} under "
                "`models` in a --config file"
            )
        shared = {**values, **single, "allow_runtime_lora_updating": False, "enable_lora": None}
        models = {name: self._settings(name, shared, name) for name in self.sections}
        taken = list(models) + [each.name for own in models.values() for each in own.adapters]
        if repeated := [name for name in taken if taken.count(name) > 1]:
            raise StokerError(f"two models or adapters are named {repeated[0]!r}")
        keep_alive = parse_keep_alive(values["keep_alive"])
        assert keep_alive is not None
        return OnDemandConfig(
            engine=_settings_from(shared, "").engine,
            models={name: _without_later_adapters(own) for name, own in models.items()},
            max_loaded_models=values["max_loaded_models"],
            memory_budget=values["memory_budget"],
            keep_alive=keep_alive,
            allow_pull=values["allow_pull"],
        )

    def _settings(self, key: str, shared: Mapping[str, Any], source: str) -> ModelSettings:
        own = self.sections[key]
        try:
            settings = _settings_from({**shared, **own}, own.get("model", source))
        except StokerError as error:
            raise StokerError(f"in the settings of {key}: {error}") from None
        keep_alive = parse_keep_alive(own.get("keep_alive"))
        return replace(settings, keep_alive=keep_alive, own_flags=frozenset(own))


def _settings_from(values: Mapping[str, Any], source: str) -> ModelSettings:
    engine = follow_vllm_flags(engine_config_from(values), values)
    engine, adapters = lora_settings_from(engine, values)
    engine = replace(engine, model=source, auto_truncate=values["auto_truncate"])
    return ModelSettings(engine, adapters)


def _without_later_adapters(settings: ModelSettings) -> ModelSettings:
    """One that a client loaded would be lost when its base is unloaded."""
    return replace(settings, engine=replace(settings.engine, enable_lora=False))


def _for_one_model(values: Mapping[str, Any]) -> dict[str, object]:
    """Those of such flags that are set, with the values that unset them."""
    found = {
        name: off for name, off in _FOR_ONE_MODEL.items() if values[name] and values[name] != off
    }
    if values["generation_config"] not in ("auto", "vllm"):
        found["generation_config"] = "auto"
    drafting = engine_config_from({**values, "kv_cache_dtype": "auto"}).speculative_config
    if drafting and "ngram" not in (drafting.get("method"), drafting.get("model")):
        found["speculative_config"] = None
    return found


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_model_settings(handler: Handler) -> Handler:
    """For a handler with every flag of a model, which passes the parameter `options` on."""
    context = Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)

    def run(context: typer.Context, **values: Any) -> None:
        options = ModelOptions(values, context.meta.get(SECTIONS, {}))
        handler(options=options, **{key: each for key, each in values.items() if key not in _FLAGS})

    return with_flags(handler, [context, *_FLAGS.values()], run, without="options")
