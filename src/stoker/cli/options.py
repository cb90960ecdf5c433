"""Turning configs into flags, and the flags that describe a model."""

import functools
import inspect
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from decimal import Decimal
from inspect import Parameter
from typing import Annotated, Any, get_args, get_type_hints

import typer

from stoker.cli.help import Group
from stoker.config.engine import DEFAULT_MAX_IMAGES, EngineConfig, KVCacheDtype
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)

MODEL_HELP = "A Hugging Face name, a folder or a GGUF file."
VARIABLE = "STOKER_{}"  # a command fills in the flag's name

Handler = Callable[..., None]

JSON_OPTIONS = ("speculative_config", "limit_mm_per_prompt", "mm_processor_kwargs")

_PAIRS = re.compile(r"\w+=\d{1,9}(, ?\w+=\d{1,9})*")  # vLLM's older form: image=4,video=0
_FACTORS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_VLLM_CACHE_DTYPES = ("bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc")


def option(group: Group, help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    """A flag that can also be given as the variable STOKER_<NAME>."""
    return typer.Option(
        *names, help=help, metavar=metavar, envvar=VARIABLE, rich_help_panel=group, **more
    )


def parameter(name: str, kind: Any, default: Any, info: Any) -> Parameter:
    annotation = Annotated[kind, info]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_flags(
    handler: Handler, added: Sequence[Parameter], run: Handler, without: str | None = None
) -> Handler:
    """Makes `run` look to Typer like `handler` with more parameters, and `without` one."""
    own = inspect.signature(handler).parameters.values()
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *added) if p.name != without]
    functools.update_wrapper(run, handler)
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def with_config(
    config_type: type,
    options: Mapping[str, Any],
    build: Callable[..., object],
    overrides: Mapping[str, tuple[Any, Any]],
) -> Callable[[Handler], Handler]:
    """Replaces a handler's parameter of `config_type` with `options`, which `build` is given.

    A flag has the type and default of the config's field, or those in `overrides`.
    """
    types = get_type_hints(config_type)
    known = {field.name: (types[field.name], field.default) for field in fields(config_type)}
    known |= overrides
    added = [parameter(name, *known[name], info) for name, info in options.items()]

    def decorate(handler: Handler) -> Handler:
        own = inspect.signature(handler).parameters.values()
        (replaced,) = (each.name for each in own if each.annotation is config_type)

        def run(**values: Any) -> None:
            config = build(**{name: values.pop(name) for name in options})
            handler(**{replaced: config}, **values)

        return with_flags(handler, added, run, without=replaced)

    return decorate


def parse_json(flag: str, text: str | None) -> Any:
    """None if the flag is absent or empty."""
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        raise StokerError(f"{flag} is not valid JSON: {error}") from None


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
    """vLLM's names for a cache's type must not change the back end or its accuracy."""
    if kv_cache_dtype in _VLLM_CACHE_DTYPES:
        logger.warning(
            "--kv-cache-dtype %s is ignored: the KV cache keeps the back end's own type. "
            "Native has u8, and OpenVINO u8, f16, bf16 and f32",
            kv_cache_dtype,
        )
        kv_cache_dtype = "auto"
    if isinstance(limits := values["limit_mm_per_prompt"], str) and _PAIRS.fullmatch(limits):
        pairs = (pair.split("=") for pair in limits.split(","))
        values["limit_mm_per_prompt"] = json.dumps({key.strip(): int(n) for key, n in pairs})
    for name in JSON_OPTIONS:
        values[name] = parse_json(f"--{name.replace('_', '-')}", values[name])
    return EngineConfig(kv_cache_dtype=kv_cache_dtype, **values)


_model = functools.partial(option, Group.MODEL)
_backend = functools.partial(option, Group.BACKEND)
_scheduling = functools.partial(option, Group.SCHEDULING)
_cache = functools.partial(option, Group.KV_CACHE)
_requests = functools.partial(option, Group.REQUESTS)
_torch = functools.partial(option, Group.TORCH)
_OPTIONS = {
    "revision": _model("The branch, tag or commit of a hub model. Default: main.", "NAME"),
    "max_model_len": _model(
        "Most tokens in a prompt plus its output: 8k is 8,000 and 8K is 8,192. Default (also auto "
        "or -1): the model's, lowered to fit the KV cache.",
        "N",
        parser=_context_length,
    ),
    "limit_mm_per_prompt": _model(
        'Most images in a prompt, as in {"image": 4}. With 0, the vision tower is not loaded. '
        f"Default: {DEFAULT_MAX_IMAGES}.",
        "JSON",
    ),
    "language_model_only": _model("Do not load the vision tower, and refuse images."),
    "mm_processor_kwargs": _model(
        "Changes the image processor's settings, and so the tokens for each image.", "JSON"
    ),
    "mmproj": _model(
        "A GGUF model's vision tower: a path, or a file of its repository. Default: found there.",
        "FILE",
    ),
    "backend": _backend(
        "native, openvino, torch or an installed back end. auto prefers an accelerator.",
        "NAME",
        callback=_known_backend,
    ),
    "device": _backend(
        "cpu; GPU or GPU.1 for OpenVINO; cuda, cuda:1, xpu or hpu for PyTorch.", "NAME"
    ),
    "weights": _backend(
        "How weights are held in memory. On native, each matrix gets 4 to 8 bits, and int6 and "
        "int5 exist too. Default: int8, or float on PyTorch."
    ),
    "calibration": _backend(
        "On native and OpenVINO, fit the weights to a built-in text at the first start, which "
        "lowers their error. Without it, they have the bits of release 0.1."
    ),
    "cache_dir": _backend(
        "Where packed weights and compiled graphs are kept. Default: ~/.cache/stoker.", "DIR"
    ),
    "weight_cache_size": _backend(
        "The most packed weights and OpenVINO graphs that are kept there for the next start. "
        "0 keeps none.",
        "GIB",
    ),
    "kv_cache_dtype": _backend(
        "u8 halves the KV cache. f16, bf16 and f32 select OpenVINO.",
        "TYPE",
        callback=_known_cache_dtype,
    ),
    "threads": _backend("Default: the physical cores that affinity and the CPU quota allow."),
    "max_num_seqs": _scheduling("Most sequences running at once. The rest queue."),
    "max_num_batched_tokens": _scheduling(
        "Most tokens in one step. Longer prompts are split.", "N", parser=_count
    ),
    "speculation": _scheduling("Draft tokens by n-gram lookup. Not on OpenVINO."),
    "draft_model": _scheduling(
        "A much smaller model with the same tokenizer, which drafts too. The output is the same.",
        "MODEL",
    ),
    "speculative_config": _scheduling(
        "As vLLM's. The method is ngram, draft_model, or mtp for a model's own head.", "JSON"
    ),
    "kv_cache_tokens": _cache(
        "The KV cache's size, taken at start. Default: up to half of the free memory, taken as "
        "the cache fills.",
        "N",
        parser=_count,
    ),
    "state_cache_slots": _cache(
        "Recurrent states of a hybrid model, at least 2. Up to half serve running sequences, and "
        "the rest the prefix cache."
    ),
    "enable_prefix_caching": _cache("Reuse the KV cache of earlier prompts."),
    "kv_disk_cache": _cache("A folder in which blocks outlive eviction and restarts.", "DIR"),
    "kv_disk_cache_size": _cache("The most that the disk cache may hold.", "GIB"),
    "chat_template": _requests("A Jinja file, or the template itself, in place of the model's."),
    "tool_call_parser": _requests(
        "vLLM's name for the format of tool calls. Default: read from the template.", "NAME"
    ),
    "reasoning_parser": _requests(
        "vLLM's name for the format of reasoning. Default: read from the template.", "NAME"
    ),
    "parse_special_tokens": _requests(
        "Read control tokens that are typed in messages as such, as vLLM does, not as text."
    ),
    "dtype": _torch(
        "float32, bfloat16 or float16. Naming one selects PyTorch. auto is float32 on a CPU, and "
        "16 bits elsewhere.",
        "TYPE",
    ),
    "gpu_memory_utilization": _torch(
        "The share of an accelerator's free memory for the KV cache and graphs."
    ),
    "static_shapes": _torch(
        "Pad steps to buckets that are compiled at start. Default: on for cuda and hpu."
    ),
    "bucket_strategy": _torch("How buckets are spaced. Default: compact, or Gaudi's variables."),
    "bucket_file": _torch("A file that lists the buckets.", "FILE"),
    "skip_warmup": _torch("Compile each bucket when it is first used."),
}
with_engine_options = with_config(
    EngineConfig,
    _OPTIONS,
    _engine_config,
    {"kv_cache_dtype": (str, "auto"), **dict.fromkeys(JSON_OPTIONS, (str | None, None))},
)
ENGINE_FLAGS = tuple(_OPTIONS)


def engine_config_from(values: Mapping[str, Any]) -> EngineConfig:
    """`values` has those of ENGINE_FLAGS, among others."""
    return _engine_config(**{name: values[name] for name in ENGINE_FLAGS})
