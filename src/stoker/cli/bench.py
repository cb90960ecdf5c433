"""`stoker bench`."""

import asyncio
import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.help import Group
from stoker.cli.options import option
from stoker.protocol.errors import StokerError
from stoker.tools.bench.workload import COMMON_VOCAB_SIZE, Workload

_workload = partial(typer.Option, rich_help_panel=Group.WORKLOAD)
_output = partial(typer.Option, rich_help_panel=Group.OUTPUT)


def bench(
    url: Annotated[str, typer.Argument(help="An OpenAI-style server, with or without /v1.")],
    model: Annotated[
        str | None,
        typer.Option(help="The name to request. Default: a language model, loaded ones first."),
    ] = None,
    api_key: Annotated[str | None, option(Group.OPTIONS, "The server's API key.", "KEY")] = None,
    num_prompts: Annotated[int, _workload(help="Requests in all.", min=1)] = 16,
    max_concurrency: Annotated[int, _workload(help="Most requests at once.", min=1)] = 16,
    input_len: Annotated[int, _workload(help="Tokens in each prompt.", min=1)] = 128,
    output_len: Annotated[int, _workload(help="Tokens in each answer.", min=1)] = 128,
    request_rate: Annotated[
        float | None, _workload(help="Poisson arrivals a second. Default: all at once.", min=0.001)
    ] = None,
    seed: Annotated[int | None, _workload(help="Fixes the prompts. Default: new ones.")] = None,
    vocab_size: Annotated[
        int, _workload(help="Prompts use token ids below this.", min=1)
    ] = COMMON_VOCAB_SIZE,
    as_json: Annotated[bool, _output("--json", help="Print JSON, not tables.")] = False,
    output: Annotated[Path | None, _output(help="Also write the JSON to this file.")] = None,
) -> None:
    """Measure a server's throughput and latency."""
    from rich.console import Console

    from stoker.tools.bench.load import run_load
    from stoker.tools.bench.report import summarize, tables

    workload = Workload(
        num_prompts, max_concurrency, input_len, output_len, request_rate, seed, vocab_size
    )
    report = summarize(asyncio.run(run_load(url, workload, model, api_key)), workload)
    text = json.dumps(report, indent=2)
    if as_json:
        print(text)
    elif report["completed"]:
        Console().print(*tables(report))
    if output is not None:
        try:
            output.write_text(text + "\n")
        except OSError as error:
            raise StokerError(f"cannot write {output}: {error.strerror}") from None
    if report["failed"]:
        raise StokerError(
            f"{report['failed']} of {num_prompts} requests failed: {report['errors'][0]!r}"
        )
