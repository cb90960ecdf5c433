"""`stoker pull`, `list`, `rm` and `ps`."""

import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Annotated

import typer

from stoker.cli.help import Group
from stoker.cli.options import option
from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError
from stoker.utils.units import format_bytes

_PULL_HELP = "ORG/REPO, or ORG/REPO:Q4_K_M for a GGUF file. With none, suggests some."
_INTERRUPTED = 130


def pull(
    model: Annotated[
        list[str] | None, typer.Argument(help=_PULL_HELP, envvar="STOKER_MODEL")
    ] = None,
) -> None:
    """Download models into the Hub's cache, or update them. It resumes if it was stopped."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # the library's, for small files
    from stoker.checkpoint import store
    from stoker.tools.store.progress import ProgressDisplay
    from stoker.tools.store.tables import suggestions_table

    def pull_one(name: str) -> str:
        with closing(ProgressDisplay()) as display:
            stored = store.pull(name, display.show)
        if stored.store == "ollama":
            return f"{stored.name} is in Ollama's store, and is served from there"
        return f"{stored.name} is ready ({format_bytes(stored.size)})"

    if not model:
        print(suggestions_table())
        return
    try:
        _for_each(model, pull_one)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None


def list_models(
    suggested: Annotated[
        bool, typer.Option("--suggested", help="List models to start with, and which of them fit.")
    ] = False,
) -> None:
    """List the models on disk that can be served: in the Hub's cache, and in Ollama's store."""
    from stoker.checkpoint import store
    from stoker.tools.store.tables import one_line, stored_table, suggestions_table

    if suggested:
        print(suggestions_table())
        return
    models = store.list_stored()
    print(stored_table(models), flush=True)
    for fault in store.list_faults():
        print(f"Not listed: {one_line(fault)}", file=sys.stderr)
    if not models:
        print("No model is on disk. `stoker list --suggested` shows some.", file=sys.stderr)


def rm(
    model: Annotated[list[str], typer.Argument(help="Names, as `stoker list` shows them.")],
    cache_dir: Annotated[
        str | None,
        option(Group.OPTIONS, "Where their packed weights are. Default: ~/.cache/stoker.", "DIR"),
    ] = None,
) -> None:
    """Remove models from the Hub's cache, with their packed weights."""
    from stoker.checkpoint import store

    def remove_one(name: str) -> str:
        return f"Removed {name}, which freed {format_bytes(store.remove(name, cache_dir))}"

    _for_each(model, remove_one)


def ps(
    url: Annotated[
        str | None,
        option(Group.OPTIONS, "The server or router. Default: 127.0.0.1, at --port.", "URL"),
    ] = None,
    port: Annotated[
        int, option(Group.OPTIONS, "The port of a server on this machine.", min=1, max=65535)
    ] = ServerConfig.port,
    api_key: Annotated[
        list[str] | None,
        option(Group.OPTIONS, "The server's API key. Of several, the first is sent.", "KEY"),
    ] = None,
) -> None:
    """List the models that a running server or router has loaded."""
    from stoker.tools.store.loaded import loaded_table
    from stoker.tools.store.tables import one_line

    try:
        print(loaded_table(url or f"http://127.0.0.1:{port}", api_key[0] if api_key else None))
    except StokerError as error:  # it may be a server's
        raise StokerError(one_line(str(error))) from None


def _for_each(names: list[str], act: Callable[[str], str]) -> None:
    """Prints what `act` returns. One name's failure does not keep it from the others."""
    from stoker.tools.store.tables import one_line

    has_failed = False
    for name in dict.fromkeys(each.strip() for each in names):
        try:
            print(one_line(act(name)), flush=True)
        except StokerError as error:
            print(f"error: {one_line(str(error))}", file=sys.stderr)
            has_failed = True
    if has_failed:
        raise typer.Exit(1)
