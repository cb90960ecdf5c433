"""Rewrites tools, calls and results for a template."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from stoker.protocol.request import SYSTEM_ROLES
from stoker.text.adaptation.capabilities import Capabilities
from stoker.text.control_tokens import unescape
from stoker.text.messages import Message, text_of
from stoker.text.structured_outputs.json_schema.variants import required_keys
from stoker.text.tool_parsers.formats import CallFormat
from stoker.text.tool_parsers.writer import WRITTEN_FORMATS, to_json, write_calls

# Turns that no one wrote, for templates that insist on one.
_GO_ON, _ACKNOWLEDGEMENT, _NO_RESULT = "Go on.", "OK.", "(no result)"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass
class _Exchange:
    """A message with calls, and each call's result by the call's position."""

    message: Message
    results: dict[int, Message] = field(default_factory=dict)


def fit_tool_turns(
    messages: Sequence[Message], can: Capabilities, tool_format: CallFormat | None
) -> list[Message]:
    items = _pair_results(messages)
    answers = (at for at, item in enumerate(items) if _role(item) == "assistant")
    last_answer = max(answers, default=-1)
    fitted: list[Message] = []
    for at, item in enumerate(items):
        if isinstance(item, _Exchange):
            is_last = at == len(items) - 1
            if not (can.unanswered_calls or not can.calls or (is_last and not item.results)):
                _fill_results(item)
            fitted += _fit_exchange(item, can, tool_format, is_open=at > last_answer)
        elif item["role"] == "tool" and not (can.results and can.stray_results):
            fitted.append(_as_user(item, None))
        else:
            fitted.append(item)
    if not can.user_after_result:
        fitted = list(_acknowledge_results(fitted, can))
    return fitted if can.any_call_id else list(map(_with_short_ids, fitted))


def fit_tools(tools: Sequence[Mapping[str, Any]], can: Capabilities) -> list[Mapping[str, Any]]:
    fitted = []
    for tool in tools:
        if isinstance(function := tool.get("function"), Mapping):
            if not can.bare_tools:
                parameters = function.get("parameters") or {"type": "object", "properties": {}}
                description = function.get("description") or ""
                function = {**function, "description": description, "parameters": parameters}
            tool = {
                **tool,
                "function": function if can.typed_defaults else _text_defaults(function),
            }
        fitted.append(tool)
    return fitted


def tools_as_text(tools: Sequence[Mapping[str, Any]], tool_format: CallFormat | None) -> str:
    """A list for the system prompt. In JSON, a small model would take it for a call and copy it."""
    lines = ["You can call these functions:"]
    for tool in tools:
        function = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
        rest = {key: value for key, value in function.items() if value is not None}
        name, description = rest.pop("name", ""), rest.pop("description", "")
        parameters = rest.pop("parameters", {})
        rest.pop("strict", None)  # the grammar's concern
        lines += [f"- {name}: {description}", f"  Arguments: {to_json(parameters)}"]
        lines += (f"  {key}: {to_json(value)}" for key, value in rest.items())
        if tool_format is None:
            keys = required_keys(parameters) if isinstance(parameters, Mapping) else []
            blanks = ", ".join(f"{to_json(key)}: ..." for key in keys)
            lines.append(f'  Call: {{"name": {to_json(name)}, "arguments": {{{blanks}}}}}')
    if tool_format in (None, *WRITTEN_FORMATS):  # a model knows others from its training
        lines += ["", how_to_call(tool_format)]
    return "\n".join(lines)


def how_to_call(tool_format: CallFormat | None) -> str:
    example = {"name": "function_name", "arguments": {"argument_name": "value"}}
    return f"To call a function, answer with only:\n{write_calls([example], tool_format)}"


def _role(item: Message | _Exchange) -> str | None:
    return None if isinstance(item, _Exchange) else str(item["role"])


def _pair_results(messages: Sequence[Message]) -> list[Message | _Exchange]:
    """A result joins its call, unless a user's or an assistant's text stands between them.

    Most templates show no ids, so only the order tells the model which result is whose.
    """
    items: list[Message | _Exchange] = []
    # Calls without a result yet, by id. Some clients give every call the same one, or none.
    waiting: dict[object, list[tuple[_Exchange, int]]] = {}
    for message in messages:
        if "tool_calls" in message:
            items.append(exchange := _Exchange(message))
            for position, call in reversed(list(enumerate(message["tool_calls"]))):
                waiting.setdefault(call.get("id"), []).append((exchange, position))
        elif message["role"] == "tool" and (found := waiting.get(message.get("tool_call_id"))):
            exchange, position = found.pop()
            exchange.results[position] = message
        elif message["role"] == "tool" and items and _takes_unnamed(items[-1], message, waiting):
            continue
        else:
            items.append(message)
            if message["role"] not in ("tool", *SYSTEM_ROLES):
                waiting.clear()
    return items


def _takes_unnamed(
    item: Message | _Exchange, result: Message, waiting: dict[object, list[tuple[_Exchange, int]]]
) -> bool:
    """Pairs a result that has no id with the next open call of `item`, if there is one."""
    if not isinstance(item, _Exchange) or "tool_call_id" in result:
        return False
    calls, position = item.message["tool_calls"], len(item.results)
    if position >= len(calls) or position in item.results:
        return False
    waiting[calls[position].get("id")].pop()
    item.results[position] = _answering(calls[position], result)
    return True


def _answering(call: Message, result: Message) -> Message:
    return result | ({"tool_call_id": call["id"]} if "id" in call else {})


def _fill_results(exchange: _Exchange) -> None:
    for position, call in enumerate(exchange.message["tool_calls"]):
        if position not in exchange.results:
            exchange.results[position] = _answering(call, {"role": "tool", "content": _NO_RESULT})


def _fit_exchange(
    exchange: _Exchange, can: Capabilities, tool_format: CallFormat | None, is_open: bool
) -> Iterator[Message]:
    message, calls = exchange.message, exchange.message["tool_calls"]
    results = {
        position: result if can.results else _as_user(result, calls[position])
        for position, result in sorted(exchange.results.items())
    }
    text = text_of(message)
    without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
    if not can.calls:
        written = write_calls([call["function"] for call in calls], tool_format)
        yield without_calls | {"content": f"{text}\n{written}" if text else written}
        yield from results.values()
        return

    placement = can.text_with_open_calls if is_open else can.text_with_past_calls
    if text.strip() and placement != "beside":
        yield without_calls
        if placement == "own turn":
            yield {"role": "user", "content": _GO_ON}
        message = {"role": message["role"], "content": "", "tool_calls": calls}
    elif text and "reasoning_content" in message and not can.reasoning_with_text_and_calls:
        reasoning = f"{message['reasoning_content']}\n{text}".lstrip("\n")
        message = message | {"content": "", "reasoning_content": reasoning, "thinking": reasoning}

    if can.parallel_calls:
        yield message
        yield from results.values()
        return
    for position, call in enumerate(calls):
        yield message | {"tool_calls": [call]}
        message = {"role": message["role"], "content": ""}
        if position in results:
            yield results[position]


def _as_user(result: Message, call: Message | None) -> Message:
    name = call["function"]["name"] if call else result.get("name", "a function")
    return {"role": "user", "content": f"Result of {name}:\n{text_of(result)}"}


def _acknowledge_results(messages: list[Message], can: Capabilities) -> Iterator[Message]:
    users = ("user",) if can.late_system else ("user", *SYSTEM_ROLES)
    for at, message in enumerate(messages):
        if at and message["role"] in users and messages[at - 1]["role"] == "tool":
            yield {"role": "assistant", "content": _ACKNOWLEDGEMENT}
        yield message


def _with_short_ids(message: Message) -> Message:
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
    if "tool_calls" in message:
        calls = [call | {"id": _short_id(call.get("id"))} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    return message


def _short_id(given: object) -> str:
    """Nine letters and digits, alike in every turn and process, so that the prompt stays cached."""
    text = unescape(str(given))
    return text if _SHORT_ID.fullmatch(text) else sha256(ascii(text).encode()).hexdigest()[:9]


def _text_defaults(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_text_defaults, schema))
    if not isinstance(schema, Mapping):
        return schema
    fitted = {key: _text_defaults(value) for key, value in schema.items()}
    is_choice = isinstance(schema.get("enum") or schema.get("oneOf"), list)
    if is_choice and not isinstance(schema.get("default", ""), str):
        fitted["default"] = to_json(schema["default"])
    return fitted
