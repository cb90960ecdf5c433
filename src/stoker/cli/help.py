"""`--help`: flags in groups, in two columns that fit the terminal."""

import inspect
import shutil
import textwrap
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

_NAME_COLUMNS = 28  # a longer name gets a line of its own
_METAVARS = {int: "N", float: "X", Path: "PATH"}


class Group(StrEnum):
    """The headings of `--help`, in order."""

    ARGUMENTS = "Arguments"
    OPTIONS = "Options"
    WORKERS = "Workers"
    MODEL = "Model"
    ON_DEMAND = "Models on demand"
    TRITON = "Triton"
    NETWORK = "Network"
    BACKEND = "Back end and precision"
    SCHEDULING = "Scheduling"
    KV_CACHE = "KV cache"
    LORA = "LoRA adapters"
    REQUESTS = "Requests"
    TORCH = "PyTorch and buckets"
    TENSOR = "Tensor models"
    SCORING = "KV index and scoring"
    GATEWAY = "Envoy gateway"
    FLEET = "Serving behind a router"
    SECURITY = "Keys and TLS"
    TIMEOUTS = "Timeouts and queues"
    VLLM = "Accepted for vLLM's command lines"
    PROCESS = "Config file and log"
    WORKLOAD = "Workload"
    OUTPUT = "Output"


def format_help(command: Any, usage: str) -> str:
    width = max(60, min(shutil.get_terminal_size().columns, 120)) - 1

    def wrap(text: str, first: str = "", indent: int = 0) -> str:
        indents: Any = {"initial_indent": first, "subsequent_indent": " " * indent}
        return textwrap.fill(text, width, break_on_hyphens=False, **indents)

    commands = [(name, summary(each)) for name, each in getattr(command, "commands", {}).items()]
    parts = [usage, *map(wrap, inspect.cleandoc(command.help).split("\n\n"))]
    for title, rows in {"Commands": commands, **flag_groups(command)}.items():
        lines = [f"{title}:"]
        for name, text in rows:
            if len(name) > _NAME_COLUMNS - 4:
                lines.append(f"  {name}")
                name = ""
            lines.append(wrap(text, f"  {name}".ljust(_NAME_COLUMNS), _NAME_COLUMNS))
        if rows:
            parts.append("\n".join(lines))
    return "\n\n".join(filter(None, [*parts, wrap(variables_note(command))]))


def summary(command: Any) -> str:
    return inspect.cleandoc(command.help).partition("\n\n")[0]


def flag_groups(command: Any) -> dict[str, list[tuple[str, str]]]:
    """Each flag's spelling and description, by heading. The manual is written from them too."""
    types = get_type_hints(command.callback)
    groups: dict[str, list[tuple[str, str]]] = {group: [] for group in Group}
    for flag in (each for each in command.params if not each.hidden):
        if flag.param_type_name == "argument":
            group, name = Group.ARGUMENTS, flag.name.upper() + "..." * (flag.nargs == -1)
        else:
            group, name = flag.rich_help_panel or Group.OPTIONS, _spelling(flag, types[flag.name])
        groups[group].append((name, flag.help + _default(flag)))
    return {title: rows for title, rows in groups.items() if rows}


def variables_note(command: Any) -> str:
    flags = [each for each in command.params if each.param_type_name == "option"]
    named = [f"{each.opts[0]} is {each.envvar}" for each in flags if each.envvar]
    others = ", ".join(each.opts[0] for each in flags if not each.envvar)
    if len(named) <= len(flags) / 2:
        return f"As a variable, {', '.join(named)}." if named else ""
    return f"Each flag{f' but {others}' if others else ''} is also a variable: {named[0]}."


def _spelling(flag: Any, kind: Any) -> str:
    if flag.is_flag:
        return ", ".join(flag.opts + flag.secondary_opts * (flag.default is not False))
    return f"{', '.join(flag.opts)} {flag.metavar or next(_metavars(kind), 'TEXT')}"


def _metavars(kind: Any) -> Iterator[str]:
    if get_origin(kind) is Literal:
        yield "{" + ",".join(get_args(kind)) + "}"
    elif kind in _METAVARS:
        yield _METAVARS[kind]
    for inner in get_args(kind):
        yield from _metavars(inner)


def _default(flag: Any) -> str:
    if flag.default is None or flag.default is False:
        return ""
    return f" Default: {'on' if flag.default is True else flag.default}."
