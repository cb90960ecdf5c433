"""`--config FILE`: YAML whose keys are a command's flags."""

import difflib
import json
from pathlib import Path
from typing import Any, NamedTuple

import typer
import yaml

from stoker.cli.model_settings import MODEL_FLAGS, SECTIONS
from stoker.protocol.errors import StokerError, first_line
from stoker.utils.files import read_text

_NULL = "tag:yaml.org,2002:null"

_Pair = tuple[yaml.Node, yaml.Node]


class _Setting(NamedTuple):
    given: Any  # as on a command line
    parsed: Any


def read_config(path: Path, context: typer.Context) -> dict[str, Any]:
    """Values by parameter name, each of which the command's own parser accepts.

    The sections under `models` are left in the context's `meta`, already parsed.
    """
    flags, pairs = _flags(context), _entries(path)
    if "load-on-demand" in flags:
        sections = [pair for pair in pairs if pair[0].value in ("models", "--models")]
        pairs = [pair for pair in pairs if pair not in sections]
        if len(sections) > 1:
            raise StokerError(f"{_place(path, sections[1][0])}: models is set twice")
        for _, node in sections:
            context.meta[SECTIONS] = _read_models(path, node, flags, context)
    return {name: each.given for name, each in _read(path, pairs, flags, context).items()}


def _read(
    path: Path, pairs: list[_Pair], flags: dict[str, Any], context: typer.Context
) -> dict[str, _Setting]:
    values: dict[str, _Setting] = {}
    for key, node in pairs:
        where = _place(path, key)
        if not isinstance(key, yaml.ScalarNode):
            raise StokerError(f"{where}: a key must be the name of a flag")
        name = _flag_name(key)
        if name not in flags:
            hint = "".join(f"; try {each}" for each in difflib.get_close_matches(name, flags, 1))
            raise StokerError(f"{where}: {context.command_path} has no flag {name[:60]!r}{hint}")
        flag = flags[name]
        if flag.name in values:
            raise StokerError(f"{where}: {name} is set twice")
        try:
            given: Any = _as_on_command_line(node, flag)
            parsed = flag.process_value(context, given)
        except typer.BadParameter as error:
            raise StokerError(f"{where}: {name}: {error.message}") from None
        if f"--{name}" in flag.secondary_opts:
            given = parsed = not parsed
        values[flag.name] = _Setting(given, parsed)
    return values


def _read_models(
    path: Path, node: yaml.Node, flags: dict[str, Any], context: typer.Context
) -> dict[str, dict[str, Any]]:
    """Parsed values, by the model's name in the API and then by parameter name."""
    sections: dict[str, dict[str, Any]] = {}
    for key, section in _pairs(path, node, "models must hold each model's name, and its flags"):
        where, name = _place(path, key), key.value
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise StokerError(f"{where}: a key under models must be a model's name")
        if name in sections:
            raise StokerError(f"{where}: the model {name[:200]} has two sections")
        shape = f"the model {name[:200]} must hold flags, indented below it, as in `keep-alive: 1h`"
        if isinstance(section, yaml.ScalarNode) and section.tag != _NULL:
            raise StokerError(f"{where}: {shape}")
        pairs = _pairs(path, section, shape)
        for own, _ in pairs:
            if (flag := flags.get(_flag_name(own))) and flag.name not in MODEL_FLAGS:
                is_name = flag.name == "served_model_name"
                why = "the section's key is the name" if is_name else "it is for the whole server"
                raise StokerError(f"{_place(path, own)}: a model cannot set {own.value}; {why}")
        values = {flag: each.parsed for flag, each in _read(path, pairs, flags, context).items()}
        if "model" in values:
            if len(values["model"]) != 1 or not values["model"][0].strip():
                raise StokerError(f"{where}: model must be one folder, file or stored model")
            values["model"] = values["model"][0]
        sections[name] = values
    return sections


def _pairs(path: Path, node: yaml.Node, problem: str) -> list[_Pair]:
    if node.tag == _NULL:
        return []
    if not isinstance(node, yaml.MappingNode):
        raise StokerError(f"{_place(path, node)}: {problem}")
    return list(node.value)


def _place(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _flag_name(key: yaml.Node) -> str:
    is_text = isinstance(key, yaml.ScalarNode)
    return str(key.value).removeprefix("--").replace("_", "-") if is_text else ""


def _flags(context: typer.Context) -> dict[str, Any]:
    """The command's flags by every spelling, without leading dashes, and its arguments by name."""
    return {
        spelling.removeprefix("--").replace("_", "-"): flag
        for flag in context.command.params
        if flag.name != "config"
        for spelling in (*flag.opts, *flag.secondary_opts)
    }


def _entries(path: Path) -> list[_Pair]:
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
