"""Turning configs into flags, and the flags that describe a model."""

import functools
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from decimal import Decimal
from inspect import Parameter
from typing import Annotated, Any, get_args, get_type_hints

import typer

from stoker.config.engine import EngineConfig, KVCacheDtype
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)

MODEL_HELP = "A Hugging Face name or a folder."

_BY_NAME = Parameter.KEYWORD_ONLY
_FACTORS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_VLLM_CACHE_DTYPES = ("bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc")


def option(name: str, help: str, *declarations: str, **settings: Any) -> Any:
    """A flag that can also be given as the variable STOKER_<NAME>."""
    return typer.Option(*declarations, help=help, envvar=f"STOKER_{name.upper()}", **settings)


_HELP = {
    "revision": "Branch, tag or commit of a hub model.",
    "chat_template": "A Jinja file, or the template itself, in place of the model's.",
    "tool_call_parser": "vLLM's name for the format of tool calls. Default: the template's.",
    "reasoning_parser": "vLLM's name for the format of reasoning. Default: the template's.",
    "parse_special_tokens": (
        "Read control tokens that are typed in messages as such, as vLLM does. Default: as text."
    ),
    "backend": "native, openvino, torch or an installed one. auto prefers an accelerator.",
    "device": "cpu; GPU or GPU.1 for OpenVINO; cuda, cuda:1, xpu or hpu for PyTorch.",
    "weights": "How weights are held in memory. Default: int8, or float on PyTorch.",
    "kv_cache_dtype": "u8, f16, bf16 or f32: how OpenVINO holds keys and values.",
    "threads": "Default: the physical cores that this process may use.",
    "max_model_len": "Most tokens in a prompt plus its output, such as 8K. Default: the model's.",
    "max_num_seqs": "Most sequences running at once; the rest queue.",
    "max_num_batched_tokens": "Most tokens in one step; longer prompts are split.",
    "kv_cache_tokens": "KV cache size, taken at start. Default: up to half of the free memory.",
    "state_cache_slots": "Recurrent states of a hybrid model. Up to half run; the rest cache.",
    "enable_prefix_caching": "Reuse the KV cache of earlier prompts.",
    "kv_disk_cache": "A folder in which cached blocks outlive eviction and restarts.",
    "kv_disk_cache_size": "Most GiB in that folder.",
    "speculation": "Draft tokens from the prompt. Not on OpenVINO, nor for hybrid models.",
    "dtype": "What PyTorch computes in. Default: float32 on a CPU, else 16 bits.",
    "gpu_memory_utilization": "Share of an accelerator's free memory for the KV cache and graphs.",
    "static_shapes": "Pad steps to buckets that are compiled at start. Default: on cuda and hpu.",
    "bucket_strategy": "How buckets are spaced. Default: compact, or Gaudi's VLLM_* variables.",
    "bucket_file": "A file that lists the buckets.",
    "skip_warmup": "Compile each bucket when it is first used.",
    "cache_dir": "Where compiled graphs are kept. Default: the user's cache folder.",
}


def with_options(
    config_type: type,
    help: Mapping[str, str],
    panel: str,
    build: Callable[..., object] | None = None,
    other_flags: Mapping[str, tuple[Any, Any]] = {},
    settings: Mapping[str, Mapping[str, Any]] = {},
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replaces a command's parameter of a config's type with a flag for each name in `help`.

    A flag has its field's type and default, or those in `other_flags`. `build` is given them all.
    """
    types = get_type_hints(config_type)
    known = {field.name: (types[field.name], field.default) for field in fields(config_type)}
    added = []
    for name, text in help.items():
        kind, default = other_flags.get(name) or known[name]
        info = option(name, text, rich_help_panel=panel, **settings.get(name, {}))
        added.append(Parameter(name, _BY_NAME, default=default, annotation=Annotated[kind, info]))

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = inspect.signature(command).parameters.values()
        (replaced,) = (each.name for each in parameters if each.annotation is config_type)
        kept = [each.replace(kind=_BY_NAME) for each in parameters if each.name != replaced]

        @functools.wraps(command)
        def run(**values: Any) -> None:
            config = (build or config_type)(**{name: values.pop(name) for name in help})
            command(**{replaced: config}, **values)

        run.__signature__ = inspect.Signature([*kept, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in (*kept, *added)}
        return run

    return decorate


def _known_backend(name: str) -> str:
    """Checked as it is parsed, like other choices, so that a config file's error has its line."""
    try:
        return EngineConfig(backend=name).backend
    except StokerError as error:
        raise typer.BadParameter(str(error)) from None


def _count(given: object) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kmgKMG])", str(given).strip()):
        return int(Decimal(match[1]) * _FACTORS[match[2]])
    try:
        return int(str(given))
    except ValueError:
        raise typer.BadParameter(f"{given!r} is not an integer, or one such as 8k") from None


def _context_length(given: object) -> int | None:
    return None if given in ("auto", "-1") else _count(given)


def _known_cache_dtype(name: str) -> str:
    if name not in (*get_args(KVCacheDtype), *_VLLM_CACHE_DTYPES):
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(get_args(KVCacheDtype))}")
    return name


def _engine_config(kv_cache_dtype: Any, **values: Any) -> EngineConfig:
    """vLLM's names for a cache's type must not move a model to OpenVINO, as our own do."""
    if kv_cache_dtype in _VLLM_CACHE_DTYPES:
        logger.warning(
            "--kv-cache-dtype %s is ignored: the KV cache keeps the back end's own type. "
            "OpenVINO has u8, f16, bf16 and f32",
            kv_cache_dtype,
        )
        kv_cache_dtype = "auto"
    return EngineConfig(kv_cache_dtype=kv_cache_dtype, **values)


with_engine_options = with_options(
    EngineConfig,
    _HELP,
    "Model",
    _engine_config,
    other_flags={"kv_cache_dtype": (str, "auto")},
    settings={
        "backend": {"callback": _known_backend},
        "kv_cache_dtype": {"callback": _known_cache_dtype},
        "max_model_len": {"parser": _context_length, "metavar": "COUNT"},
        "max_num_batched_tokens": {"parser": _count, "metavar": "COUNT"},
        "kv_cache_tokens": {"parser": _count, "metavar": "COUNT"},
    },
)
