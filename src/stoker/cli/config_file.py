"""`--config FILE`: YAML whose keys are a command's flags."""

import difflib
import json
from pathlib import Path
from typing import Any

import typer
import yaml

from stoker.protocol.errors import StokerError, first_line
from stoker.utils.files import read_text

_NULL = "tag:yaml.org,2002:null"


def read_config(path: Path, context: typer.Context) -> dict[str, Any]:
    """Values by parameter name, each of which the command's own parser accepts."""
    flags = _flags(context)
    values: dict[str, Any] = {}
    for key, node in _entries(path):
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise StokerError(f"{where}: a key must be the name of a flag")
        name = key.value.removeprefix("--").replace("_", "-")
        if name not in flags:
            hint = "".join(f"; try {each}" for each in difflib.get_close_matches(name, flags, 1))
            raise StokerError(f"{where}: {context.command_path} has no flag {name[:60]!r}{hint}")
        flag = flags[name]
        if flag.name in values:
            raise StokerError(f"{where}: {name} is set twice")
        try:
            given = _as_on_command_line(node, flag)
            parsed = flag.process_value(context, given)
        except typer.BadParameter as error:
            raise StokerError(f"{where}: {name}: {error.message}") from None
        values[flag.name] = not parsed if f"--{name}" in flag.secondary_opts else given
    return values


def _flags(context: typer.Context) -> dict[str, Any]:
    """The command's flags by every spelling, without leading dashes, and its arguments by name."""
    return {
        spelling.removeprefix("--").replace("_", "-"): flag
        for flag in context.command.params
        if flag.name != "config"
        for spelling in (*flag.opts, *flag.secondary_opts)
    }


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    if not (text := read_text(path)).strip():  # as a failed copy leaves it, without its API key
        raise StokerError(f"{path} is empty")
    # Nodes keep their line and their text, so a key such as 0123 or `no` stays as it was typed.
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # whose own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise StokerError(f"{path}, line {line}: not valid YAML: {cause}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise StokerError(f"{path} is not valid YAML: {first_line(error)}") from None
    if root is None or root.tag == _NULL:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise StokerError(f"{path} must hold flags and their values, as in `port: 8000`")
    return list(root.value)


def _as_on_command_line(node: yaml.Node, flag: Any) -> str | list[str]:
    if flag.multiple or flag.nargs == -1:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not items and flag.name == "api_key":  # which would open the server to everyone
            raise typer.BadParameter("the list is empty")
        if flag.name == "lora_modules":
            return [_json(x) if isinstance(x, yaml.MappingNode) else _text(x) for x in items]
        return list(map(_text, items))
    takes_json = flag.name.endswith("_config") or flag.metavar == "JSON"
    return _json(node) if isinstance(node, yaml.MappingNode) and takes_json else _text(node)


def _json(node: yaml.MappingNode) -> str:
    try:
        return json.dumps(yaml.SafeLoader("").construct_document(node))
    except (yaml.YAMLError, TypeError, ValueError):
        raise typer.BadParameter("it holds a value that JSON lacks") from None


def _text(node: yaml.Node) -> str:
    if isinstance(node, yaml.SequenceNode):
        raise typer.BadParameter("expected one value, not a list")
    if isinstance(node, yaml.MappingNode):
        raise typer.BadParameter("expected one value, not a mapping; quote text that starts with {")
    if node.tag == _NULL:
        raise typer.BadParameter("it has no value")
    return str(node.value)
