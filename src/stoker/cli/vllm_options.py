"""vLLM's flags, so that its command lines start `stoker serve`.

Each is followed, or cannot change an answer, or is refused by name.
"""

import inspect
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from stoker.cli.help import Group
from stoker.cli.options import Handler, option, parameter, parse_json, with_flags
from stoker.config.engine import EngineConfig, Runner, SchedulingPolicy
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)


class _Unsupported(NamedTuple):
    advice: str
    neutral: tuple[str, ...] = ()  # the values that leave the feature off


# These tune vLLM's own machinery, or turn on what is always on here.
IGNORED_SWITCHES = """
    async-scheduling calculate-kv-scales disable-cascade-attn disable-custom-all-reduce
    disable-fastapi-docs disable-frontend-multiprocessing disable-log-requests disable-log-stats
    disable-mm-preprocessor-cache disable-uvicorn-access-log enable-auto-tool-choice
    enable-chunked-prefill enable-expert-parallel enable-log-requests
    enable-prompt-tokens-details enable-reasoning enable-request-id-headers enable-sleep-mode
    fully-sharded-loras
    skip-mm-profiling trust-remote-code use-tqdm-on-load use-v2-block-manager
"""
IGNORED_VALUES = """
    api-server-count attention-backend block-size chat-template-content-format compilation-config
    cpu-offload-gb distributed-executor-backend guided-decoding-backend
    lora-dtype
    mamba-cache-mode max-cudagraph-capture-size max-log-len max-logprobs
    max-seq-len-to-capture mm-encoder-tp-mode mm-processor-cache-gb mm-processor-cache-type
    num-scheduler-steps prefix-caching-hash-algo swap-space uvicorn-log-level
"""
_ONE_DEVICE = _Unsupported(
    "a model runs on one device; put several servers behind `stoker route`", ("1",)
)
_OWN_FILES = "a checkpoint's Hugging Face files are read"
_NO_CODE = _Unsupported("no outside code is run")
_IN_CONFIG = _Unsupported("edit config.json in a copy of the checkpoint", ("{}",))
_IN_TOKENS = _Unsupported("use --kv-cache-tokens")
_POOLING = _Unsupported("the checkpoint's sentence-transformers files set the pooling", ("{}",))
UNSUPPORTED = {
    "tensor-parallel-size": _ONE_DEVICE,
    "pipeline-parallel-size": _ONE_DEVICE,
    "data-parallel-size": _ONE_DEVICE,
    "load-format": _Unsupported(
        "safetensors and GGUF files are read",
        ("auto", "hf", "safetensors", "gguf", "fastsafetensors", "runai_streamer"),
    ),
    "config-format": _Unsupported(_OWN_FILES, ("auto", "hf")),
    "tokenizer-mode": _Unsupported(_OWN_FILES, ("auto", "hf", "slow")),
    "tokenizer": _Unsupported(
        "put the tokenizer's files in a copy of the checkpoint; a GGUF file has its own"
    ),
    "rope-scaling": _IN_CONFIG,
    "rope-theta": _IN_CONFIG,
    "hf-token": _Unsupported("set HF_TOKEN"),
    "model-impl": _Unsupported("`stoker models` lists the families", ("auto", "vllm")),
    "default-mm-loras": _Unsupported("requests choose an adapter by `model`", ("{}",)),
    "lora-target-modules": _Unsupported("an adapter is applied whole"),
    "pooler-config": _POOLING,
    "override-pooler-config": _POOLING,
    "default-chat-template-kwargs": _Unsupported("send chat_template_kwargs in requests", ("{}",)),
    "structured-outputs-config": _Unsupported("use --reasoning-parser, or leave it out", ("{}",)),
    "response-role": _Unsupported("answers have the role assistant", ("assistant",)),
    "logprobs-mode": _Unsupported("logprobs are taken before sampling", ("raw_logprobs",)),
    "kv-cache-memory-bytes": _IN_TOKENS,
    "num-gpu-blocks-override": _IN_TOKENS,
    "kv-transfer-config": _Unsupported("workers with a --fleet-key share their caches; see --role"),
    "allowed-methods": _Unsupported("--allowed-origins allows them all", ('["*"]',)),
    "allowed-headers": _Unsupported("--allowed-origins allows them all", ('["*"]',)),
    "root-path": _Unsupported("let the proxy strip its prefix", ("", "/")),
    "otlp-traces-endpoint": _Unsupported("no traces are sent"),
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
    "tensor-parallel-size": "Only 1, as for -pp and -dp. docs/reference/cli.md lists the rest.",
}
UNUSED_FLAGS = {
    spelling
    for name in (*IGNORED_VALUES.split(), *UNSUPPORTED)
    for spelling in (f"--{name}", *_SHORT.get(name, ()))
}


def _followed(
    engine: EngineConfig,
    *,
    runner: Annotated[
        Runner, option(Group.MODEL, "pooling makes a language model an embedder.")
    ] = "auto",
    task: Annotated[
        Literal["auto", "generate", "embed", "embedding", "score", "classify"],
        option(Group.VLLM, "The older form of --runner."),
    ] = "auto",
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"],
        option(Group.VLLM, "embed is --runner pooling. classify makes Qwen3 a reranker."),
    ] = "auto",
    hf_overrides: Annotated[
        str | None,
        option(Group.VLLM, "Only the keys that make a language model a reranker.", "JSON"),
    ] = None,
    download_dir: Annotated[
        Path | None, option(Group.MODEL, "Where downloads are cached, as HF_HUB_CACHE.", "DIR")
    ] = None,
    quantization: Annotated[
        str | None,
        option(
            Group.VLLM,
            "Must name the checkpoint's own method. On an unquantised one, fp8 gives int8 weights.",
            *("NAME", "--quantization", "-q"),
        ),
    ] = None,
    seed: Annotated[
        int | None, option(Group.REQUESTS, "Makes unseeded requests repeat from run to run.")
    ] = None,
    generation_config: Annotated[
        str, option(Group.REQUESTS, "Sampling defaults: auto, the model's; vllm, none; a folder's.")
    ] = "auto",
    override_generation_config: Annotated[
        str | None, option(Group.REQUESTS, "Changes the sampling defaults.", "JSON")
    ] = None,
    scheduling_policy: Annotated[
        SchedulingPolicy,
        option(Group.SCHEDULING, "priority lets a request's priority preempt and starve others."),
    ] = "fcfs",
    enforce_eager: Annotated[
        bool, option(Group.VLLM, "Makes --no-static-shapes the default.")
    ] = False,
) -> EngineConfig:
    changes = parse_json("--hf-overrides", hf_overrides or "{}")
    is_converted = convert in ("embed", "classify") or changes != {}
    if task != "auto" or is_converted:
        implied: Runner = "generate" if task == "generate" else "pooling"
        if runner not in ("auto", implied) or (task == "generate" and is_converted):
            raise StokerError("--runner, --task, --convert and --hf-overrides disagree")
        runner = implied
    if enforce_eager and engine.static_shapes is None:
        engine = replace(engine, static_shapes=False)
    if download_dir is not None:  # the hub's library reads it when it is imported, which is later
        os.environ["HF_HUB_CACHE"] = str(download_dir)
    overrides = parse_json("--override-generation-config", override_generation_config or "{}")
    return replace(
        engine,
        seed=seed,
        quantization=None if str(quantization).lower() == "none" else quantization,
        generation_config=generation_config,
        override_generation_config=overrides,
        runner=runner,
        convert="classify" if convert == "classify" or task in ("score", "classify") else "auto",
        hf_overrides=None if changes == {} else changes,
        scheduling_policy=scheduling_policy,
    )


FOLLOWED_FLAGS = tuple(inspect.signature(_followed).parameters)[1:]


def follow_vllm_flags(engine: EngineConfig, values: Mapping[str, Any]) -> EngineConfig:
    """`values` has those of FOLLOWED_FLAGS, among others."""
    return _followed(engine, **{name: values[name] for name in FOLLOWED_FLAGS})


def _unused(name: str, is_switch: bool) -> Parameter:
    spellings = [f"--{name}/--no-{name}"] if is_switch else [f"--{name}", *_SHORT.get(name, ())]
    is_hidden = name not in _HELP
    metavar = None if is_switch else "JSON" if is_hidden else "N"  # JSON may be a YAML mapping
    info = option(Group.VLLM, _HELP.get(name, ""), metavar, *spellings, hidden=is_hidden)
    return parameter(name.replace("-", "_"), bool | None if is_switch else str | None, None, info)


def _check_unused(given: dict[str, Any], models: list[str]) -> None:
    """Refuses the flags that would change an answer, and logs the others."""
    if [given.get("tokenizer")] == models:
        del given["tokenizer"]
    refusals = []
    for name, value in given.items():
        if (feature := UNSUPPORTED.get(name)) and value not in feature.neutral:
            other = f" other than {feature.neutral[0]}" if any(feature.neutral[:1]) else ""
            refusals.append(f"--{name}{other} is not supported ({feature.advice})")
    if refusals:
        raise StokerError("; ".join(refusals))
    if idle := [f"--{'no-' * (v is False)}{n}" for n, v in given.items() if n not in UNSUPPORTED]:
        logger.info("These flags of vLLM's have no effect here: %s", ", ".join(idle))


def with_vllm_options(handler: Handler) -> Handler:
    """For a handler with the parameters `engine` and `model`."""
    _, *followed = inspect.signature(_followed).parameters.values()
    unused = [_unused(name, True) for name in IGNORED_SWITCHES.split()]
    unused += [_unused(name, False) for name in (*IGNORED_VALUES.split(), *UNSUPPORTED)]

    def run(engine: EngineConfig, **values: Any) -> None:
        taken = {each.name.replace("_", "-"): values.pop(each.name) for each in unused}
        given = {name: value for name, value in taken.items() if value is not None}
        _check_unused(given, list(values["model"] or ()))
        engine = _followed(engine, **{each.name: values.pop(each.name) for each in followed})
        handler(engine=engine, **values)

    return with_flags(handler, [*followed, *unused], run)
