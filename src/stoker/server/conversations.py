"""What the chat APIs share in translating a request."""

from collections.abc import Mapping
from typing import Any

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.structured_outputs import ToolUse


def string(holder: Mapping[str, Any], key: str, where: str) -> str:
    if not isinstance(value := holder.get(key), str):
        raise RequestError(f"{where}.{key} must be a string", f"{where}.{key}")
    return value


def objects(given: object, where: str) -> list[tuple[Json, str]]:
    """Each with its place in the request."""
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise RequestError(f"{where} must be a string or a list of objects", where)
    return [(each, f"{where}[{index}]") for index, each in enumerate(given)]


def unsupported_part(part: Json, where: str) -> RequestError:
    return RequestError(f"{where} has type {part.get('type')!r}; only text is supported", where)


def function_tool(given: Json, parameters: object) -> Json:
    """In the form, and the order, that chat templates are given by /v1/chat/completions."""
    function = {key: given.get(key) for key in ("name", "description")}
    function |= {"parameters": parameters, "strict": given.get("strict") or None}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def function_call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_use(choice: object, has_tools: bool, is_parallel: bool) -> ToolUse | None:
    """From OpenAI's `tool_choice`, where a name may stand beside the type or under `function`."""
    match choice:
        case "none":
            return None
        case "auto":
            return ToolUse(is_parallel=is_parallel) if has_tools else None
        case "required":
            return ToolUse(is_required=True, is_parallel=is_parallel)
        case {"type": "function", "function": {"name": str(name)}} | {
            "type": "function",
            "name": str(name),
        }:
            return ToolUse(is_required=True, name=name)
    raise RequestError("tool_choice must be none, auto, required or a function", "tool_choice")


def structure(given: Json | None, param: str) -> Json | None:
    """From OpenAI's `response_format`, where the schema may be under `json_schema` or not."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"schema": dict(one), "json_schema": {"schema": dict(other)}} if one != other:
            raise RequestError(f"{param} has two schemas; give only one", param)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return {"json": schema}
        case {"type": "json_object", "json_schema": {"schema": schema}} | {
            "type": "json_object",
            "schema": schema,
        } if schema:
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
    raise RequestError(f"{param} must be text, json_object, or json_schema with a schema", param)


def effort_kwargs(effort: object) -> Json:
    """For the chat template, which is where a model's thinking is turned up or off."""
    if effort is None:
        return {}
    if not isinstance(effort, str):
        raise RequestError("the reasoning effort must be a string", "reasoning")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}
