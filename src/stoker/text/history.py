"""Rewrites a conversation that a template would refuse, or show only in part, into one it takes.

Each function leaves alone a conversation that needs nothing, so that one renders as in
transformers. The messages are normalised, and none is changed in place.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.core.request import SYSTEM_ROLES
from stoker.text.calls.formats import GRANITE3
from stoker.text.messages import Message

_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def fit_harmony(variables: Mapping[str, Any]) -> dict[str, Any]:
    """gpt-oss's template skips a second system message and a second call, without a word."""
    fitted = {**variables, "messages": _one_call_each(with_one_system(variables["messages"]))}
    if tools := variables["tools"]:
        fitted["tools"] = list(map(_described, tools))
    if isinstance(effort := variables.get("reasoning_effort"), str):
        fitted["reasoning_effort"] = _HARMONY_EFFORTS.get(effort, effort)
    elif variables.get("enable_thinking") is False:
        fitted["reasoning_effort"] = "low"
    return fitted


def with_granite_calls(messages: Sequence[Message]) -> list[Message]:
    """Granite 3's template reads only the content, so calls go there, as the model wrote them."""
    return [
        _with_text(each, f"{GRANITE3.marker}[{', '.join(calls)}]", "")
        if (calls := _spelled_calls(each))
        else each
        for each in messages
    ]


def with_text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """As two messages, the first of which keeps the reasoning."""
    split = []
    for message in messages:
        if "tool_calls" in message and _text(message).strip():
            split.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
        split.append(message)
    return split


def with_one_system(messages: Sequence[Message]) -> list[Message]:
    """It comes first, and holds the text of all."""
    systems = [each for each in messages if each["role"] in SYSTEM_ROLES]
    if not systems or (len(systems) == 1 and systems[0] is messages[0]):
        return list(messages)
    joined = systems[0] | {"content": "\n\n".join(map(_text, systems))}
    return [joined, *(each for each in messages if each["role"] not in SYSTEM_ROLES)]


def with_system_text(messages: Sequence[Message]) -> list[Message]:
    """Gemma 3's template shows only the first of a system message's parts."""
    return [
        each | {"content": _text(each)} if each["role"] == "system" else each for each in messages
    ]


def without_tool_turns(messages: Sequence[Message]) -> list[Message]:
    """For a template that knows only turns that alternate: results become the user's text."""
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if calls := _spelled_calls(message):
            turns.append(_with_text(message, "\n".join(calls), "\n"))
        elif follows_result and message["role"] in ("tool", "user"):
            turns[-1] = _with_text(turns[-1], _text(message), "\n\n")
        else:
            turns.append(message | {"role": "user"} if is_result else message)
        follows_result = is_result
    return turns


def _one_call_each(messages: Sequence[Message]) -> list[Message]:
    """Each call is followed by its own result, since the template names a result after the call."""
    fitted: list[Message] = []
    waiting: list[Message] = []  # calls whose results have not come yet
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [call.get("id") for call in waiting]
            wanted = message.get("tool_call_id")
            _add_call(fitted, waiting.pop(ids.index(wanted) if wanted in ids else 0))
        else:
            while waiting:
                _add_call(fitted, waiting.pop(0))
        if not (waiting_next := message.get("tool_calls")):
            fitted.append(message)
            continue
        waiting = list(waiting_next)
        message = message | {"tool_calls": []}
        # The template shows either as analysis, but refuses both.
        if message["content"] and isinstance(thinking := message.get("thinking"), str):
            message |= {"content": "", "thinking": f"{thinking}\n{_text(message)}".lstrip("\n")}
        fitted.append(message)
    for call in waiting:
        _add_call(fitted, call)
    return fitted


def _add_call(messages: list[Message], call: Message) -> None:
    if messages[-1].get("tool_calls") == []:
        messages[-1]["tool_calls"] = [call]
    else:
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})


def _described(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """The template fails on a tool that has no description."""
    function = tool.get("function")
    if not isinstance(function, Mapping) or function.get("description"):
        return tool
    return {**tool, "function": {**function, "description": ""}}


def _spelled_calls(message: Message) -> list[str]:
    functions = (call.get("function") for call in message.get("tool_calls", ()))
    return [
        json.dumps({key: each.get(key) for key in ("name", "arguments")}, ensure_ascii=False)
        for each in functions
        if isinstance(each, Mapping)
    ]


def _with_text(message: Message, more: str, gap: str) -> Message:
    text = _text(message)
    return message | {"content": f"{text}{gap}{more}" if text else more}


def _text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
