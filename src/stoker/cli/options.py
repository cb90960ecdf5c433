"""The flags that describe a model, shared by the commands that load one."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Annotated, Any, get_type_hints

import typer

from stoker.core.config import EngineConfig


def option(name: str, help: str, *declarations: str, **settings: Any) -> Any:
    """A flag that can also be given as the variable STOKER_<NAME>."""
    return typer.Option(*declarations, help=help, envvar=f"STOKER_{name.upper()}", **settings)


_HELP = {
    "revision": "Branch, tag or commit of a hub model.",
    "chat_template": "A Jinja file, or the template itself, in place of the model's.",
    "backend": "What runs the model. auto prefers native.",
    "device": "CPU, GPU, GPU.1 and so on; auto is the CPU.",
    "weights": "How weights are held in memory. Default: int8.",
    "kv_cache_dtype": "How OpenVINO holds keys and values.",
    "threads": "Default: the physical cores that this process may use.",
    "max_model_len": "Most tokens in a prompt plus its output. Default: the model's.",
    "max_num_seqs": "Most sequences running at once; the rest queue.",
    "max_num_batched_tokens": "Most tokens in one step; longer prompts are split.",
    "kv_cache_tokens": "KV cache size, taken at start. Default: up to half of the free memory.",
    "enable_prefix_caching": "Reuse the KV cache of earlier prompts.",
    "speculation": "Draft tokens from the prompt (native only). Never changes the output.",
}


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, an EngineConfig, with a flag for each field."""
    types = get_type_hints(EngineConfig)
    added = []
    for field in fields(EngineConfig):
        if field.default is MISSING:
            info = typer.Argument(help="A Hugging Face name or a folder.", envvar="STOKER_MODEL")
        else:
            info = option(field.name, _HELP[field.name], rich_help_panel="Model")
        added.append(
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.default is MISSING else field.default,
                annotation=Annotated[types[field.name], info],
            )
        )
    own = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in list(inspect.signature(command).parameters.values())[1:]
    ]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        config = EngineConfig(**{parameter.name: values.pop(parameter.name) for parameter in added})
        command(config, **values)

    run.__signature__ = inspect.Signature([*added, *own])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*added, *own)}
    return run
