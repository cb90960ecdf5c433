"""A conversation's items, as chat messages."""

from collections.abc import Iterable
from itertools import takewhile

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.request import SYSTEM_ROLES
from stoker.server.conversations import function_call, mixed_content, objects, string
from stoker.server.openai.responses_api.tools import SEARCH_NAME, ToolSet, function_name

_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
# What hosted tools left in a conversation that began on OpenAI's servers.
_HOSTED_ITEMS = {
    "clock_call",
    "clock_call_output",
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_approval_request",
    "mcp_approval_response",
    "mcp_call",
    "mcp_list_tools",
    "program",
    "program_output",
    "tool_search_call",  # unless the client ran it
    "web_search_call",
}


def to_messages(
    instructions: str | None, items: Iterable[tuple[Json, str]], tool_set: ToolSet
) -> list[Json]:
    """Each item comes with its path in the body. Tools that items load go into `tool_set`."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item, where in items:
        _add_item(messages, item, where, tool_set)
    if leading := list(takewhile(_is_system_text, messages)):
        content = "\n\n".join(each["content"] for each in leading)
        messages[: len(leading)] = [leading[0] | {"content": content}]
    return messages


def _is_system_text(message: Json) -> bool:
    return message["role"] in SYSTEM_ROLES and isinstance(message["content"], str)


def _content(given: object, where: str) -> str | list[Json]:
    def image_url(part: Json, place: str) -> str | None:
        return string(part, "image_url", place) if part.get("type") == "input_image" else None

    return mixed_content(given, where, _TEXT_KEYS, image_url)


def _add_item(messages: list[Json], item: Json, where: str, tool_set: ToolSet) -> None:
    """An assistant's reasoning, text and tool calls are separate items, but make one message."""

    def assistant(*later_keys: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in later_keys):
            messages.append({"role": "assistant"})
        return messages[-1]

    def add_call(name: str, arguments: object) -> None:
        call = function_call(string(item, "call_id", where), name, arguments)
        assistant().setdefault("tool_calls", []).append(call)

    def add_result(content: str | list[Json]) -> None:
        call_id = string(item, "call_id", where)
        messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    is_clients = item.get("execution") == "client"
    match item.get("type") or "message":
        case "message":
            role = string(item, "role", where)
            content = _content(item.get("content"), f"{where}.content")
            if role == "assistant":
                assistant("content")["content"] = content
            else:
                messages.append({"role": role, "content": content})
            if item.get("name"):
                messages[-1]["name"] = string(item, "name", where)
        case "reasoning":
            parts = objects(item.get("content") or item.get("summary") or [], f"{where}.content")
            if text := "\n".join(string(part, "text", place) for part, place in parts):
                assistant("reasoning", "content", "tool_calls")["reasoning"] = text
        case "function_call":
            add_call(function_name(item, where), string(item, "arguments", where))
        case "custom_tool_call":
            add_call(function_name(item, where), {"input": string(item, "input", where)})
        case "tool_search_call" if is_clients:
            add_call(SEARCH_NAME, item.get("arguments") or {})
        case "function_call_output" | "custom_tool_call_output":
            add_result(_content(item.get("output"), f"{where}.output"))
        case "tool_search_output" | "additional_tools":
            loaded = tool_set.add(item.get("tools"), f"{where}.tools", may_replace=True)
            if is_clients:
                add_result(f"Tools found: {', '.join(loaded) or 'none'}")
        case str(kind) if kind in _HOSTED_ITEMS:
            tool_set.notices.add(f"Skipped a hosted tool's {kind} item in a conversation")
        case other:
            raise RequestError(f"{where} has type {other!r}, which is not supported", where)
