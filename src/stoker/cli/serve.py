"""`stoker serve`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from stoker.cli.help import Group
from stoker.cli.lora_options import with_lora_options
from stoker.cli.model_settings import ModelOptions, with_model_settings
from stoker.cli.options import option, with_engine_options
from stoker.cli.server_options import with_serve_options
from stoker.cli.vllm_options import with_vllm_options
from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError
from stoker.utils.signals import until_signalled

_MODELS_HELP = (
    "Hugging Face names, folders or GGUF files. Also --model, or STOKER_MODEL. "
    "Default: all on disk."
)


@with_model_settings
@with_engine_options
@with_serve_options
@with_vllm_options
@with_lora_options
def serve(
    engine: EngineConfig,
    server: ServerConfig,
    adapters: tuple[LoRAModule, ...],
    options: ModelOptions,
    model: Annotated[
        list[str] | None, typer.Argument(help=_MODELS_HELP, envvar="STOKER_MODEL")
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        option(Group.MODEL, "The name in the API. Repeat it for aliases, or each MODEL.", "NAME"),
    ] = None,
    auto_truncate: Annotated[
        bool, option(Group.REQUESTS, "Cut inputs that are too long to embed, rerank or classify.")
    ] = False,
    share_kv_events: Annotated[
        bool, option(Group.FLEET, "Let routers read the hashes of cached blocks, over HTTP.")
    ] = True,
    kv_events_config: Annotated[
        str | None, option(Group.FLEET, "Also publish KV events over ZMQ, as vLLM does.", "JSON")
    ] = None,
    model_repository: Annotated[
        Path | None, option(Group.TENSOR, "A Triton repository, to serve over KServe v2.", "DIR")
    ] = None,
    model_control_mode: Annotated[
        Literal["none", "explicit"],
        option(Group.TENSOR, "none loads every model at start. explicit leaves it to clients."),
    ] = "none",
    load_model: Annotated[
        list[str] | None,
        option(Group.TENSOR, "With explicit: a model to load at start, or *. Repeat it.", "NAME"),
    ] = None,
) -> None:
    """Serve language models, embedders, rerankers and classifiers, or tensor models."""
    models = given_models(model or [])
    names = served_names(models, served_model_name or [])
    if len(models) > 1 and engine.revision is not None:
        raise StokerError("--revision needs a single MODEL")
    if len(models) > 1 and engine.mmproj is not None:
        raise StokerError("--mmproj needs a single MODEL")
    if len(models) > 1 and engine.hf_overrides:
        raise StokerError("--hf-overrides needs a single MODEL; config.json takes the same keys")
    on_demand = options.on_demand(bool(models), model_repository is not None)
    if not models and model_repository is None and on_demand is None:
        raise typer.BadParameter("with --no-load-on-demand, give a MODEL or --model-repository")
    if not models and on_demand and kv_events_config is not None:
        raise StokerError("--kv-events-config needs a MODEL; routers read the others' over HTTP")
    if not models and (adapters or engine.enable_lora):
        raise StokerError("LoRA adapters need a MODEL")
    is_explicit = model_control_mode == "explicit"
    if load_model and not is_explicit:
        raise StokerError("--load-model needs --model-control-mode explicit")
    if model_repository is None and (is_explicit or server.grpc_port is not None):
        raise StokerError("--grpc-port and --model-control-mode need --model-repository")

    from stoker.entrypoints.serve import LanguageConfig, NamedModel, RepositoryConfig, serve
    from stoker.protocol.kv_events.publisher import PublisherConfig

    language = repository = None
    if models or on_demand:
        publisher = None if kv_events_config is None else PublisherConfig.parse(kv_events_config)
        engine = replace(engine, auto_truncate=auto_truncate)
        served = []
        for source, own_names in zip(models, names, strict=False):
            own = options.of_named(source, own_names)
            served.append(
                NamedModel(own.engine if own else replace(engine, model=source), own_names)
            )
            adapters += own.adapters if own else ()
        language = LanguageConfig(tuple(served), share_kv_events, publisher, adapters, on_demand)
    if model_repository is not None:
        at_start = tuple(load_model or ()) if is_explicit else ("*",)
        repository = RepositoryConfig(model_repository, engine.threads, at_start, is_explicit)
    with until_signalled(must_exit=True):
        serve(language, repository, server)


def given_models(parsed: list[str]) -> list[str]:
    """The parser splits STOKER_MODEL at spaces, which one folder's name may have."""
    variable = os.environ.get("STOKER_MODEL", "")
    is_split = parsed and list(parsed) == variable.split() and os.path.isdir(variable)  # noqa: PTH112
    return [variable] if is_split else list(parsed)


def served_names(models: list[str], given: list[str]) -> list[tuple[str, ...]]:
    if len(models) <= 1:
        return [tuple(given or models)]
    if given and len(given) != len(models):
        raise StokerError(
            f"give --served-model-name once for each of the {len(models)} models, or not at all"
        )
    names = given or models
    if repeated := [name for name in names if names.count(name) > 1]:
        raise StokerError(f"two models are named {repeated[0]}; use --served-model-name")
    return [(name,) for name in names]
