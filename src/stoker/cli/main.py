"""The `stoker` command. Commands import what they need when they run, so help stays quick."""

import sys
from typing import Annotated

import typer

from stoker.cli.bench import bench
from stoker.cli.buckets import buckets
from stoker.cli.chat import chat
from stoker.cli.doctor import doctor
from stoker.cli.route import route
from stoker.cli.serve import serve
from stoker.cli.simulate import simulate
from stoker.cli.triton_worker import triton_worker
from stoker.core.errors import StokerError
from stoker.core.logs import set_up_logging
from stoker.core.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve, route, triton_worker, chat, bench, simulate, doctor):
    app.command()(command)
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
        app(prog_name="stoker")
    except StokerError as error:
        sys.exit(f"error: {error}")
