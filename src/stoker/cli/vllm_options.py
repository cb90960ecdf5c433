"""vLLM's flags, so that its command lines start `stoker serve`.

Each is followed, or cannot change an answer, or is refused by name.
"""

import functools
import inspect
import json
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from stoker.cli.options import option
from stoker.config.engine import EngineConfig, Runner, SchedulingPolicy
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)


class _Lacking(NamedTuple):
    advice: str
    neutral: tuple[str, ...] = ()  # the values that ask for none of it


# These tune vLLM's own machinery, or turn on what is always on here.
_IDLE_SWITCHES = """
    async-scheduling calculate-kv-scales disable-cascade-attn disable-custom-all-reduce
    disable-fastapi-docs disable-frontend-multiprocessing disable-log-requests disable-log-stats
    disable-mm-preprocessor-cache disable-uvicorn-access-log enable-auto-tool-choice
    enable-chunked-prefill enable-expert-parallel enable-log-requests enable-lora
    enable-prompt-tokens-details enable-reasoning enable-request-id-headers enable-sleep-mode
    language-model-only skip-mm-profiling trust-remote-code use-tqdm-on-load use-v2-block-manager
"""
_IDLE_VALUES = """
    api-server-count attention-backend block-size chat-template-content-format compilation-config
    cpu-offload-gb distributed-executor-backend guided-decoding-backend limit-mm-per-prompt
    mamba-cache-mode max-cudagraph-capture-size max-log-len max-logprobs max-lora-rank max-loras
    max-seq-len-to-capture mm-encoder-tp-mode mm-processor-cache-gb mm-processor-cache-type
    num-scheduler-steps prefix-caching-hash-algo speculative-config swap-space uvicorn-log-level
"""
_ONE_DEVICE = _Lacking(
    "a model runs on one device; put several servers behind `stoker route`", ("1",)
)
_OWN_FILES = "a checkpoint's Hugging Face files are read"
_NO_CODE = _Lacking("no outside code is run")
_IN_CONFIG = _Lacking("edit config.json in a copy of the checkpoint", ("{}",))
_IN_TOKENS = _Lacking("use --kv-cache-tokens")
_POOLING = _Lacking("the checkpoint's sentence-transformers files set the pooling", ("{}",))
_LACKING = {
    "tensor-parallel-size": _ONE_DEVICE,
    "pipeline-parallel-size": _ONE_DEVICE,
    "data-parallel-size": _ONE_DEVICE,
    "load-format": _Lacking(
        "safetensors files are read",
        ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer"),
    ),
    "config-format": _Lacking(_OWN_FILES, ("auto", "hf")),
    "tokenizer-mode": _Lacking(_OWN_FILES, ("auto", "hf", "slow")),
    "tokenizer": _Lacking("put the tokenizer's files in a copy of the checkpoint"),
    "hf-overrides": _IN_CONFIG,
    "rope-scaling": _IN_CONFIG,
    "rope-theta": _IN_CONFIG,
    "hf-token": _Lacking("set HF_TOKEN"),
    "model-impl": _Lacking("`stoker models` lists the families", ("auto", "vllm")),
    "lora-modules": _Lacking("merge the adapter into its base model"),
    "pooler-config": _POOLING,
    "override-pooler-config": _POOLING,
    "default-chat-template-kwargs": _Lacking("send chat_template_kwargs in requests", ("{}",)),
    "structured-outputs-config": _Lacking("use --reasoning-parser, or leave it out", ("{}",)),
    "response-role": _Lacking("answers have the role assistant", ("assistant",)),
    "logprobs-mode": _Lacking("logprobs are taken before sampling", ("raw_logprobs",)),
    "kv-cache-memory-bytes": _IN_TOKENS,
    "num-gpu-blocks-override": _IN_TOKENS,
    "kv-transfer-config": _Lacking("caches are not transferred; --kv-disk-cache offloads them"),
    "allowed-methods": _Lacking("--allowed-origins allows them all", ('["*"]',)),
    "allowed-headers": _Lacking("--allowed-origins allows them all", ('["*"]',)),
    "root-path": _Lacking("let the proxy strip its prefix", ("", "/")),
    "otlp-traces-endpoint": _Lacking("no traces are sent"),
    "tool-parser-plugin": _NO_CODE,
    "reasoning-parser-plugin": _NO_CODE,
    "logits-processors": _NO_CODE,
    "middleware": _NO_CODE,
}
_SHORT = {
    "tensor-parallel-size": ("-tp",),
    "pipeline-parallel-size": ("-pp",),
    "data-parallel-size": ("-dp",),
    "compilation-config": ("-O", "-cc"),
}
# The others are left out of the help, which they would swamp.
_HELP = {
    "trust-remote-code": "Accepted. No code from a checkpoint is run.",
    "enable-auto-tool-choice": "Accepted: it is always on.",
    "tensor-parallel-size": "Only 1, as for -pp and -dp. docs/cli.md lists the other flags taken.",
}
UNREAD_FLAGS = {
    spelling
    for name in (*_IDLE_VALUES.split(), *_LACKING)
    for spelling in (f"--{name}", *_SHORT.get(name, ()))
}


def _option(name: str, help: str, *declarations: str, **settings: Any) -> Any:
    return option(name, help, *declarations, rich_help_panel="vLLM's flags", **settings)


def _followed(
    engine: EngineConfig,
    *,
    seed: Annotated[
        int | None, _option("seed", "Makes requests that have no seed repeat from run to run.")
    ] = None,
    quantization: Annotated[
        str | None,
        _option(
            "quantization",
            "The checkpoint's own method; or fp8, for int8 weights.",
            *("--quantization", "-q"),
        ),
    ] = None,
    generation_config: Annotated[
        str,
        _option("generation_config", "Default sampling: auto, the model's; vllm, none; a folder."),
    ] = "auto",
    override_generation_config: Annotated[
        str | None,
        _option("override_generation_config", "Changes those defaults.", metavar="JSON"),
    ] = None,
    runner: Annotated[
        Runner, _option("runner", "pooling makes a language model an embedder.")
    ] = "auto",
    task: Annotated[
        Literal["auto", "generate", "embed", "embedding", "score"],
        _option("task", "The older form of --runner.", hidden=True),
    ] = "auto",
    convert: Annotated[
        Literal["auto", "none", "embed"], _option("convert", "As --runner pooling.", hidden=True)
    ] = "auto",
    scheduling_policy: Annotated[
        SchedulingPolicy,
        _option(
            "scheduling_policy", "priority lets a request's priority starve and preempt others."
        ),
    ] = "fcfs",
    enforce_eager: Annotated[
        bool, _option("enforce_eager", "Makes --no-static-shapes the default.")
    ] = False,
    download_dir: Annotated[
        Path | None, _option("download_dir", "Where downloads are cached, as HF_HUB_CACHE.")
    ] = None,
) -> EngineConfig:
    if task != "auto" or convert == "embed":
        implied: Runner = "generate" if task == "generate" else "pooling"
        if runner not in ("auto", implied) or (task, convert) == ("generate", "embed"):
            raise StokerError("--runner, --task and --convert disagree")
        runner = implied
    if enforce_eager and engine.static_shapes is None:
        engine = replace(engine, static_shapes=False)
    if download_dir is not None:  # the hub's library reads it when it is imported, which is later
        os.environ["HF_HUB_CACHE"] = str(download_dir)
    try:
        overrides = json.loads(override_generation_config or "{}")
    except (ValueError, RecursionError) as error:
        raise StokerError(f"--override-generation-config is not valid JSON: {error}") from None
    return replace(
        engine,
        seed=seed,
        quantization=None if str(quantization).lower() == "none" else quantization,
        generation_config=generation_config,
        override_generation_config=overrides,
        runner=runner,
        scheduling_policy=scheduling_policy,
    )


def _unread(name: str, is_switch: bool) -> Parameter:
    spellings = [f"--{name}/--no-{name}"] if is_switch else [f"--{name}", *_SHORT.get(name, ())]
    variable, is_hidden = name.replace("-", "_"), name not in _HELP
    metavar = "JSON" if is_hidden and not is_switch else None  # a config file may give a mapping
    info = _option(variable, _HELP.get(name, ""), *spellings, hidden=is_hidden, metavar=metavar)
    kind: Any = bool | None if is_switch else str | None
    return Parameter(
        variable, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, info]
    )


def _check_unread(given: dict[str, Any], models: list[str]) -> None:
    if [given.get("tokenizer")] == models:
        del given["tokenizer"]
    refusals = []
    for name, value in given.items():
        if (lacking := _LACKING.get(name)) and value not in lacking.neutral:
            other = f" other than {lacking.neutral[0]}" if any(lacking.neutral[:1]) else ""
            refusals.append(f"--{name}{other} is not supported ({lacking.advice})")
    if refusals:
        raise StokerError("; ".join(refusals))
    if idle := [f"--{'no-' * (v is False)}{n}" for n, v in given.items() if n not in _LACKING]:
        logger.info("These flags of vLLM's have no effect here: %s", ", ".join(idle))


def with_vllm_options(command: Callable[..., None]) -> Callable[..., None]:
    """For a command with the parameters `engine` and `model`."""
    _, *followed = inspect.signature(_followed).parameters.values()
    unread = [_unread(name, True) for name in _IDLE_SWITCHES.split()]
    unread += [_unread(name, False) for name in (*_IDLE_VALUES.split(), *_LACKING)]
    parameters = [*inspect.signature(command).parameters.values(), *followed, *unread]

    @functools.wraps(command)
    def run(engine: EngineConfig, **values: Any) -> None:
        taken = {each.name.replace("_", "-"): values.pop(each.name) for each in unread}
        given = {name: value for name, value in taken.items() if value is not None}
        _check_unread(given, list(values["model"] or ()))
        engine = _followed(engine, **{each.name: values.pop(each.name) for each in followed})
        command(engine=engine, **values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
