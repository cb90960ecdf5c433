"""From messages as clients send them to messages as chat templates read them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pydantic_core

from stoker.protocol.client_json import LIMITS, parse_client_json
from stoker.protocol.errors import RequestError, TooLargeError
from stoker.protocol.request import SYSTEM_ROLES
from stoker.text.tool_parsers.formats import MISTRAL_THINK

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_RAW_ARGUMENTS = "raw_arguments"  # the one argument of a call whose arguments were no object


def normalize_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies in which `content` is text or a list of text parts, and arguments are objects."""
    if not messages:
        raise RequestError("messages must not be empty", "messages")
    normalized = []
    reader = _ArgumentReader()
    for index, given in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise RequestError(f"{where} must be an object with a role", where)
        message = {key: value for key, value in given.items() if value is not None}
        if "content" not in message and message["role"] not in ("assistant", "tool"):
            raise RequestError(f"{where} has no content", f"{where}.content")
        content = message.get("content", message.get("refusal", ""))
        message["content"], thoughts = _content(content, message["role"], f"{where}.content")
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls", reader)
        if "tool_call_id" in message:
            message["tool_call_id"] = str(message["tool_call_id"])
        # Clients and templates each know the model's reasoning under one of several names.
        reasoning = [message[key] for key in REASONING_KEYS if key in message]
        if thoughts and any(reasoning):
            raise RequestError(f"{where} has both reasoning and thinking chunks; send one", where)
        if reasoning := [thoughts] if thoughts else reasoning:
            message["reasoning_content"] = reasoning[0]
            message.setdefault("thinking", reasoning[0])
        normalized.append(message)
    return normalized


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def joined(messages: Sequence[Message]) -> Message:
    """One message in the first one's role, with the text and the reasoning of all."""
    message = messages[0] | {"content": "\n\n".join(filter(None, map(text_of, messages)))}
    for key in REASONING_KEYS:
        if texts := [str(each[key]) for each in messages if each.get(key)]:
            message[key] = "\n\n".join(texts)
    return message


def _content(content: object, role: str, where: str) -> tuple[str | list[Message], str]:
    """Also returns the reasoning that an assistant's message has in Mistral's thinking chunks."""
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of parts", where)
    runs: list[list[str]] = []  # each is to be one part
    thoughts, follows_chunk = [], False
    for index, part in enumerate(content):
        is_chunk = isinstance(part, dict) and part.get("type") == "thinking"
        if is_chunk and role == "assistant":
            thoughts.append(_thinking_text(part, f"{where}[{index}]"))
            continue
        is_chunk &= role in SYSTEM_ROLES  # there it is an example, in the middle of the text
        if not runs or not (is_chunk or follows_chunk):
            runs.append([])
        if follows_chunk := is_chunk:
            example = _thinking_text(part, f"{where}[{index}]")
            runs[-1] += (MISTRAL_THINK.begin, example, MISTRAL_THINK.end)
        else:
            runs[-1].append(_part_text(part, f"{where}[{index}]"))
    return [{"type": "text", "text": "".join(run)} for run in runs] or "", "\n".join(thoughts)


def _thinking_text(chunk: Message, where: str) -> str:
    if chunk.get("closed") is False:
        raise RequestError(f"{where} is not closed; reasoning cannot be continued", where)
    given = chunk.get("thinking")
    if not isinstance(given, str | list):
        raise RequestError(f"{where}.thinking must be a string or a list of text parts", where)
    parts = [given] if isinstance(given, str) else given
    return "".join(_part_text(part, f"{where}.thinking[{at}]") for at, part in enumerate(parts))


def _part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(part, dict) or kind not in ("text", "refusal"):
        raise RequestError(
            f"{where} has type {kind!r}; only text and image_url are supported", where
        )
    text = part.get(kind)
    if not isinstance(text, str):
        raise RequestError(f"{where}.{kind} must be a string", where)
    return text


def _tool_calls(calls: object, where: str, reader: "_ArgumentReader") -> list[Message]:
    """Clients send a call's arguments as JSON text; templates expect the object."""
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise RequestError(f"{where} must be a list of objects", where)
    parsed = []
    for index, call in enumerate(calls):
        function = call.get("function", call)  # transformers also takes the function alone
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RequestError(f"{where}[{index}] must have a function with a name", where)
        function = function | {"arguments": reader.read(function.get("arguments"), where)}
        call = {"type": "function", **call, "function": function}
        if (call_id := call.pop("id", None)) is not None:
            call = {"id": str(call_id), **call}
        parsed.append(call)
    return parsed


class _ArgumentReader:
    """Parses one conversation's tool-call arguments, which together get a request body's limits."""

    def __init__(self) -> None:
        self._num_brackets = 0

    def read(self, given: object, where: str) -> Message:
        """Clients send back whatever a model wrote, so what is no JSON object is kept as text."""
        value = given
        for _ in range(2):  # some clients encode them twice
            if isinstance(value, str):
                self._count(value, where)
                value = _parse(value, where) if value.strip() else None
        if value is None:
            return {}
        return value if isinstance(value, dict) else {_RAW_ARGUMENTS: given}

    def _count(self, text: str, where: str) -> None:
        self._num_brackets += text.count("[") + text.count("{")
        if self._num_brackets > (limit := LIMITS.containers):
            raise TooLargeError(
                f"the calls' arguments have more than the limit of {limit} opening brackets", where
            )


def _parse(text: str, where: str) -> object:
    """Parses JSON, even if it is cut off or has raw newlines. Else returns the text unchanged."""
    try:
        return parse_client_json(text, allow_inf_nan=True)
    except ValueError as error:
        cause = str(error)
    if "nests deeper" in cause:
        raise RequestError(f"{where} has arguments that are not JSON: {cause}", where)
    with suppress(ValueError, RecursionError):
        if cause.startswith("EOF ") and text.lstrip().startswith("{"):  # the output limit cut it
            return pydantic_core.from_json(text, allow_partial="trailing-strings")
        if cause.startswith("control character"):  # such as a raw newline in a string
            strict = json.dumps(json.loads(text, strict=False))
            return parse_client_json(strict, allow_inf_nan=True)
    return text
