"""`stoker run-batch`."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.help import Group
from stoker.cli.lora_options import with_lora_options
from stoker.cli.options import option, with_engine_options
from stoker.cli.serve import given_models, served_names
from stoker.cli.server_options import with_batch_options
from stoker.cli.vllm_options import with_vllm_options
from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError
from stoker.utils.signals import until_signalled

_MODELS_HELP = "Hugging Face names, folders or GGUF files. Also --model, or STOKER_MODEL."
_INTERRUPTED = 130

_batch = partial(option, Group.OPTIONS)


@with_engine_options
@with_batch_options
@with_vllm_options
@with_lora_options
def run_batch(
    engine: EngineConfig,
    server: ServerConfig,
    adapters: tuple[LoRAModule, ...],
    model: Annotated[list[str], typer.Argument(help=_MODELS_HELP, envvar="STOKER_MODEL")],
    input_file: Annotated[
        str,
        _batch("Requests, one on each line: a path, a URL, or -.", "FILE", "--input-file", "-i"),
    ],
    output_file: Annotated[
        str,
        _batch(
            "Responses: a path, a URL to PUT to, or -. An unfinished file is continued.",
            *("FILE", "--output-file", "-o"),
        ),
    ],
    overwrite: Annotated[bool, _batch("Start over, whatever the output file holds.")] = False,
    output_tmp_dir: Annotated[
        Path | None, _batch("Where an input or output that is a pipe or a URL is kept.", "DIR")
    ] = None,
    max_inflight: Annotated[
        int | None, _batch("Most rows in the engine at once. Default: twice --max-num-seqs.", min=1)
    ] = None,
    enable_metrics: Annotated[
        bool, option(Group.NETWORK, "Serve Prometheus' metrics while the batch runs.")
    ] = False,
    served_model_name: Annotated[
        list[str] | None,
        option(Group.MODEL, "The name in the rows. Repeat it for aliases, or each MODEL.", "NAME"),
    ] = None,
    auto_truncate: Annotated[
        bool, option(Group.REQUESTS, "Cut inputs that are too long to embed, rerank or classify.")
    ] = False,
) -> None:
    """Answer a file of requests in OpenAI's batch format. It resumes if it was stopped."""
    model = given_models(model)
    names = served_names(model, served_model_name or [])
    if len(model) > 1 and (engine.revision is not None or engine.mmproj or engine.hf_overrides):
        raise StokerError("--revision, --mmproj and --hf-overrides need a single MODEL")

    from stoker.entrypoints.batch.run import BatchConfig, run_batch
    from stoker.entrypoints.serve import LanguageConfig, NamedModel

    batch = BatchConfig(
        input_file, output_file, output_tmp_dir, overwrite, max_inflight, enable_metrics
    )
    engine = replace(engine, auto_truncate=auto_truncate)
    engines = (replace(engine, model=source) for source in model)
    language = LanguageConfig(tuple(map(NamedModel, engines, names)), adapters=adapters)
    # --max-inflight is the only limit, since a refused row could only be written as failed.
    server = replace(server, max_queued_requests=sys.maxsize, paces_steps=False)
    with until_signalled(must_exit=True, status=_INTERRUPTED):
        run_batch(batch, language, server)
        return
    raise typer.Exit(_INTERRUPTED)
