"""Gives a fitted conversation the fields and roles under which its template looks for things."""

from collections.abc import Iterator

from stoker.text.adaptation.capabilities import Capabilities
from stoker.text.messages import REASONING_KEYS, Message, text_of
from stoker.text.tool_parsers.writer import to_json


def respell(message: Message, can: Capabilities) -> Iterator[Message]:
    """It is the last step, so that all others deal in OpenAI's fields and roles."""
    if message["role"] == "tool":
        yield message | {"role": can.result_role}
        return
    has_text = bool(text_of(message))
    if can.thinking_chunks and message["role"] == "assistant" and message.get("reasoning_content"):
        message = _with_thinking_chunk(message)
    calls = message.get("tool_calls")
    if not calls or can.call_form == "object":
        yield message
    elif can.call_form == "text":
        yield message | {"tool_calls": list(map(_with_text_arguments, calls))}
    else:
        if has_text:
            yield {key: value for key, value in message.items() if key != "tool_calls"}
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            yield {"role": message["role"], "metadata": name, "content": to_json(arguments)}


def _with_thinking_chunk(message: Message) -> Message:
    parts = message["content"]
    if isinstance(parts, str):
        parts = [{"type": "text", "text": parts}] if parts else []
    chunk = {"type": "thinking", "thinking": message["reasoning_content"]}
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return rest | {"content": [chunk, *parts]}


def _with_text_arguments(call: Message) -> Message:
    function = call["function"]
    return call | {"function": function | {"arguments": to_json(function["arguments"])}}
