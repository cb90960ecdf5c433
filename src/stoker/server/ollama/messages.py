"""Ollama's messages as Chat Completions', which is what chat templates expect."""

from collections import OrderedDict
from dataclasses import replace

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.image_parts import image_part
from stoker.server.conversations import function_call, joined_content, objects, string
from stoker.server.openai import fields

MESSAGE = replace(
    fields.MESSAGE,
    known={"images"},
    nested={},
    advice=dict.fromkeys(fields.MESSAGE.advice, "only content and images reach the model"),
)

# By how a file begins in base64. Only other servers, behind a router, go by the type.
_MEDIA_TYPES = {"/9j/": "image/jpeg", "R0lG": "image/gif", "UklG": "image/webp"}
_TRANSLATED = {"role", "content", "images", "thinking", "tool_calls", "tool_name", "tool_call_id"}


def chat_messages(given: list[Json]) -> list[Json]:
    messages, calls = [], _OpenCalls()
    for index, (each, where) in enumerate(objects(given, "messages")):
        role, text = string(each, "role", where).lower(), _optional(each, "content", where)
        message = {key: value for key, value in each.items() if key not in _TRANSLATED}
        message |= {"role": role, "content": content(text, each.get("images"), f"{where}.images")}
        if thinking := _optional(each, "thinking", where):
            message["reasoning"] = thinking
        if role == "tool":
            name = _optional(each, "tool_name", where) or _optional(each, "name", where)
            message |= calls.answer(_optional(each, "tool_call_id", where), name)
        elif each.get("tool_calls"):
            message["tool_calls"] = _calls(each["tool_calls"], index, f"{where}.tool_calls")
            calls = _OpenCalls(*message["tool_calls"])
        messages.append(message)
    return messages


def content(text: str, images: object, where: str) -> str | list[Json]:
    """The images come before the text, as Ollama puts them."""
    if not images:
        return text
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise RequestError(f"{where} must be a list of files in base64", where)
    parts: list[str | Json] = [image_part(_data_url(image)) for image in images]
    return joined_content([*parts, text] if text else parts)


def _data_url(image: str) -> str:
    if image.startswith("data:"):
        return image
    return f"data:{_MEDIA_TYPES.get(image[:4], 'image/png')};base64,{image}"


def _optional(holder: Json, key: str, where: str) -> str:
    return "" if holder.get(key) is None else string(holder, key, where)


def _calls(given: object, message_index: int, where: str) -> list[Json]:
    """A made-up id depends only on the call's place, so that the prompt stays cached."""
    if not isinstance(given, list):
        raise RequestError(f"{where} must be a list of objects", where)
    calls = []
    for index, (call, place) in enumerate(objects(given, where)):
        if not isinstance(function := call.get("function"), dict):
            raise RequestError(f"{place}.function must be an object", f"{place}.function")
        call_id = _optional(call, "id", place) or f"call_{message_index}_{index}"
        name = string(function, "name", f"{place}.function")
        calls.append(function_call(call_id, name, function.get("arguments") or {}))
    return calls


class _OpenCalls:
    """One message's calls that have no result yet. Most of Ollama's clients send no ids."""

    def __init__(self, *calls: Json) -> None:
        self._names = OrderedDict((call["id"], call["function"]["name"]) for call in calls)
        self._ids: dict[str, list[str]] = {}  # by name, the last first
        for call_id, name in reversed(self._names.items()):
            self._ids.setdefault(name, []).append(call_id)

    def answer(self, call_id: str, name: str) -> Json:
        """A result's fields. It answers the call of that id, or of that name, or the first."""
        named = self._ids.get(name, [])
        while named and named[-1] not in self._names:
            named.pop()
        if call_id not in self._names:
            call_id = named[-1] if named else next(iter(self._names), call_id)
        found = {"tool_call_id": call_id, "name": self._names.pop(call_id, name)}
        return {key: value for key, value in found.items() if value}
