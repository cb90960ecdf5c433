"""The parameters of structured outputs and tool calling, and their checks."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from stoker.protocol.client_json import parse_client_json
from stoker.protocol.errors import RequestError

MAX_STRUCTURE_BYTES = 2**18  # as JSON
MAX_TOOLS = 512
MAX_TOOLS_BYTES = 2**21

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


class ToolUse(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """`tool_choice` and `parallel_tool_calls`. By default, the model may call any of the tools."""

    is_required: bool = False
    name: str | None = None  # of a tool that must be called, exactly once
    is_parallel: bool = True


class Tool(NamedTuple):
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    is_strict: bool


def checked_structure(given: object) -> dict[str, Any]:
    """A checked copy of `structured_outputs`, in which a JSON schema given as text is parsed."""
    param = "structured_outputs"
    listed = {k: v for k, v in given.items() if v is not None} if isinstance(given, Mapping) else {}
    if len(listed) != 1 or not listed.keys() <= {*_KINDS}:
        raise RequestError(f"{param} must have exactly one of {', '.join(_KINDS)}", param)
    ((kind, value),) = _copied(listed, param, MAX_STRUCTURE_BYTES).items()
    if kind == "json" and isinstance(value, str):
        try:
            value = parse_client_json(value)
        except ValueError as error:
            raise RequestError(f"the schema is not valid JSON: {error}", param) from None
    is_valid, wanted = {
        "json": (isinstance(value, dict), "a JSON schema"),
        "json_object": (value is True, "true"),
        "choice": (
            isinstance(value, list) and set(map(type, value)) == {str},
            "a list of at least one string",
        ),
    }.get(kind, (isinstance(value, str) and value, "a string that is not empty"))
    if not is_valid:
        raise RequestError(f"{param}.{kind} must be {wanted}", param)
    return {kind: value}


def callable_tools(given: Sequence[Mapping[str, Any]], use: ToolUse) -> list[Tool]:
    """Checks OpenAI's `tools`, and returns those that `tool_choice` lets the model call."""
    if not 0 < len(given) <= MAX_TOOLS:
        raise RequestError(f"tool_choice needs 1 to {MAX_TOOLS} tools, not {len(given)}", "tools")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(_copied(given, "tools", MAX_TOOLS_BYTES)):
        where, function = f"tools[{index}]", entry.get("function")
        if entry.get("type", "function") != "function" or not isinstance(function, dict):
            raise RequestError(f"{where} must have the type 'function', and a function", where)
        name, parameters = function.get("name"), function.get("parameters")
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name) or name in tools:
            raise RequestError(
                f"{where} needs a name of its own, of 1 to 128 letters, digits and _.:-", where
            )
        if not isinstance(parameters, dict | None):
            raise RequestError(f"the parameters of {where} must be a JSON schema", where)
        tools[name] = Tool(name, parameters or {"properties": {}}, function.get("strict") is True)
    if use.name is not None and use.name not in tools:
        raise RequestError(f"tool_choice names {use.name!r}, which is not in tools", "tool_choice")
    chosen = list(tools.values()) if use.name is None else [tools[use.name]]
    for tool in chosen:
        if tool.is_strict and len(msgspec.json.encode(tool.parameters)) > MAX_STRUCTURE_BYTES:
            raise RequestError(
                f"the schema of the strict tool {tool.name} is over {MAX_STRUCTURE_BYTES} bytes, "
                "so it cannot be enforced",
                "tools",
            )
    return chosen


def _copied(value: object, param: str, limit: int) -> Any:
    try:
        text = msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not JSON: {error}", param) from None
    if len(text) > limit:
        raise RequestError(f"{param} takes {len(text)} bytes; the limit is {limit}", param)
    return msgspec.json.decode(text)
