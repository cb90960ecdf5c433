"""The `stoker` command. Commands import what they need when they run, so help stays quick."""

import logging
import sys
from typing import Annotated

import typer

from stoker.cli.bench import bench
from stoker.cli.buckets import buckets
from stoker.cli.chat import chat
from stoker.cli.command import Command, CommandGroup
from stoker.cli.route import route
from stoker.cli.run_batch import run_batch
from stoker.cli.serve import serve
from stoker.cli.server_options import with_process_options
from stoker.cli.simulate import simulate
from stoker.cli.store import list_models, ps, pull, rm
from stoker.cli.triton_worker import triton_worker
from stoker.protocol.errors import StokerError
from stoker.utils.host import check_platform
from stoker.utils.logs import logs_json, set_up_logging
from stoker.version import VERSION

logger = logging.getLogger(__name__)


def models() -> None:
    """List the supported model families."""
    from rich.console import Console
    from rich.table import Table

    from stoker.models import ENCODERS, LANGUAGE_FAMILIES

    table = Table("Language models", "model_type in config.json", box=None, pad_edge=False)
    for family in LANGUAGE_FAMILIES:
        table.add_row(family.title, ", ".join(family.model_types))
    Console().print(table)
    print(f"\nEncoders: {', '.join(ENCODERS)}")


def doctor() -> None:
    """Report the CPU, back ends, devices and plugin state. Exits with 1 on a fault."""
    from stoker.cli.diagnosis import diagnose

    sections = diagnose()
    for title, findings in sections.items():
        print(title)
        for name, text, is_fault in findings:
            print(f"  {name:<12}{'error: ' * is_fault}{text}")
    if any(finding.is_fault for findings in sections.values() for finding in findings):
        raise typer.Exit(1)


app = typer.Typer(
    cls=CommandGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for server in (serve, route, triton_worker, run_batch):
    app.command(cls=Command)(with_process_options(server))
app.command(cls=Command)(chat)
app.command(cls=Command)(pull)
app.command("list", cls=Command)(list_models)
for command in (rm, ps, models, bench, simulate, doctor):
    app.command(cls=Command)(command)
app.add_typer(buckets, name="buckets")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stoker {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """A fast model server for the hardware you already have."""


def main() -> None:
    set_up_logging()
    try:
        check_platform()
        app(prog_name="stoker")
    except StokerError as error:
        if not logs_json():
            sys.exit(f"error: {error}")
        logger.error("%s", error)
        sys.exit(1)
    except Exception:
        if not logs_json():
            raise
        logger.exception("Stoker failed")
        sys.exit(1)
