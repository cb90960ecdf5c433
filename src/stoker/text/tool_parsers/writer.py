"""Writes tool calls as a model would have, for a template that cannot."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker.text.tool_parsers.formats import (
    DEEPSEEK_CALL_END,
    DEEPSEEK_END,
    DEEPSEEK_SEPARATOR,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GRANITE3,
    HERMES,
    LFM2,
    MISTRAL,
    OLMO3,
    CallFormat,
)

Call = Mapping[str, Any]  # a name, and arguments as an object

WRITTEN_FORMATS = (HERMES, GRANITE3, MISTRAL, LFM2, OLMO3, DEEPSEEK_V3, DEEPSEEK_V31)


def write_calls(calls: Sequence[Call], fmt: CallFormat | None) -> str:
    """A format that is not among `WRITTEN_FORMATS` gets lines of plain JSON."""
    if fmt is LFM2:
        listed = ", ".join(_pythonic(call, _python_value) for call in calls)
        return f"{fmt.marker}[{listed}]<|tool_call_end|>"
    if fmt is OLMO3:
        lines = "\n".join(_pythonic(call, to_json) for call in calls)
        return f"{fmt.marker}{lines}</function_calls>"
    if fmt in (DEEPSEEK_V3, DEEPSEEK_V31):
        gap = "\n" * (fmt is DEEPSEEK_V3)
        return fmt.marker + gap.join(_deepseek(call, fmt) for call in calls) + DEEPSEEK_END
    objects = [to_json({key: call[key] for key in ("name", "arguments")}) for call in calls]
    if fmt is HERMES:
        return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
    if fmt in (GRANITE3, MISTRAL):
        return f"{fmt.marker}[{', '.join(objects)}]"
    return "\n".join(objects)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _pythonic(call: Call, write_value: Callable[[object], str]) -> str:
    pairs = (f"{key}={write_value(value)}" for key, value in call["arguments"].items())
    return f"{call['name']}({', '.join(pairs)})"


def _python_value(value: object) -> str:
    return repr(value) if isinstance(value, bool | None) else to_json(value)


def _deepseek(call: Call, fmt: CallFormat) -> str:
    name, arguments = call["name"], to_json(call["arguments"])
    body = f"{name}{DEEPSEEK_SEPARATOR}{arguments}"
    if fmt is DEEPSEEK_V3:
        body = f"function{DEEPSEEK_SEPARATOR}{name}\n```json\n{arguments}\n```"
    return fmt.opener + body + DEEPSEEK_CALL_END
