"""From messages as clients send them to messages as chat templates read them."""

from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_core

from stoker.core.client_json import parse_client_json
from stoker.core.errors import RequestError

Message = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def normalize_messages(
    messages: Sequence[Mapping[str, Any]], *, keep_parts: bool, has_developer_role: bool
) -> list[Message]:
    """`keep_parts`: the template loops over content parts itself; else they are joined."""
    if not messages:
        raise RequestError("messages must not be empty", "messages")
    normalized = []
    for index, given in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise RequestError(f"{where} must be an object with a role", where)
        message = {key: value for key, value in given.items() if value is not None}
        if message["role"] == "developer" and not has_developer_role:
            message["role"] = "system"
        if "content" not in message and message["role"] != "assistant":
            raise RequestError(f"{where} has no content", f"{where}.content")
        message["content"] = _content(message.get("content", ""), f"{where}.content", keep_parts)
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls")
        # Clients and templates each know the model's reasoning under one of several names.
        if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
            message["reasoning_content"] = reasoning[0]
            message.setdefault("thinking", reasoning[0])
        normalized.append(message)
    return normalized


def _content(content: object, where: str, keep_parts: bool) -> str | list[Message]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of parts", where)
    texts = [_part_text(part, f"{where}[{index}]") for index, part in enumerate(content)]
    return [{"type": "text", "text": text} for text in texts] if keep_parts else "\n".join(texts)


def _part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(part, dict) or kind not in ("text", "refusal"):
        raise RequestError(f"{where} has type {kind!r}; only text is supported", where)
    text = part.get(kind)
    if not isinstance(text, str):
        raise RequestError(f"{where}.{kind} must be a string", where)
    return text


def _tool_calls(calls: object, where: str) -> list[Message]:
    """Clients send a call's arguments as JSON text; templates expect the object."""
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise RequestError(f"{where} must be a list of objects", where)
    parsed = []
    for call in calls:
        function = call.get("function")
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            try:
                arguments = _arguments(function["arguments"] or "{}")
            except ValueError as error:
                raise RequestError(
                    f"{where} has arguments that are not JSON: {error}", where
                ) from None
            call = {**call, "function": {**function, "arguments": arguments}}
        parsed.append(call)
    return parsed


def _arguments(text: str) -> object:
    """A call that the output limit cut off comes back too, and is closed where it ends."""
    try:
        return parse_client_json(text, allow_inf_nan=True)
    except ValueError as error:
        if not (str(error).startswith("EOF ") and text.lstrip().startswith("{")):
            raise
    return pydantic_core.from_json(text, allow_partial="trailing-strings")
