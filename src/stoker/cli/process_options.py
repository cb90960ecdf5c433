"""The flags that concern a server's process as a whole: its config file and its log."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.cli.options import option
from stoker.utils.logs import LogFormat, LogLevel, set_up_logging


def _option(name: str, help: str, **settings: Any) -> Any:
    return option(name, help, rich_help_panel="Config file and log", **settings)


def _use_as_defaults(context: typer.Context, path: Path | None) -> Path | None:
    """The parser looks at flags, then at variables, and only then at these."""
    if path is not None:
        from stoker.cli.config_file import read_config

        context.default_map = read_config(path, context)
    return path


def _flags(
    *,
    config: Annotated[
        Path | None,
        _option(
            "config",
            "A YAML file of flags, as in `port: 8000`. Flags and variables override it.",
            is_eager=True,
            callback=_use_as_defaults,
        ),
    ] = None,
    log_format: Annotated[
        LogFormat, _option("log_format", "json writes an object on each line.")
    ] = "text",
    log_level: Annotated[
        LogLevel,
        _option("log_level", "debug adds a line for each request.", case_sensitive=False),
    ] = "info",
) -> None:
    set_up_logging(log_format, log_level)


def with_process_options(command: Callable[..., None]) -> Callable[..., None]:
    added = inspect.signature(_flags).parameters
    parameters = [*inspect.signature(command).parameters.values(), *added.values()]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        _flags(**{name: values.pop(name) for name in added})
        command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
