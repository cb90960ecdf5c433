"""The streaming tool parser and reasoning parser: text to reasoning, content and tool calls.

Text that may be the start of markup is held back, so the result does not depend on the splits.
A grammar holds calls to their format, so once they begin, all that is not a call is markup.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stoker.protocol.outputs import CallDelta
from stoker.protocol.structured_outputs import Tool
from stoker.text.stop_strings import partial_match_start
from stoker.text.tool_parsers.arguments import (
    ArgumentsParser,
    GemmaParser,
    GlmParser,
    JsonParser,
    PythonParser,
    XmlParser,
)
from stoker.text.tool_parsers.formats import ARGUMENT_KEYS, THINK_TAGS, CallFormat, ReasoningFormat

# "may": the output has reasoning if it begins with the tag. "is": the prompt has opened the tag.
Thinking = Literal["no", "may", "is"]

_SPACE = " \n"  # as in the grammar


@dataclass(frozen=True)
class OutputSpec:
    """What a request's output may hold. Its grammar and its parser are both made from this."""

    thinking: Thinking = "no"
    calls: CallFormat | None = None
    tools: Sequence[Tool] = ()
    must_call: bool = False
    is_structured: bool = False  # then markup inside the content is part of the content
    reasoning: ReasoningFormat = THINK_TAGS


@dataclass
class ParsedDelta:
    """What one piece of the output adds."""

    reasoning: str = ""
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)

    def add_arguments(self, index: int, piece: str) -> None:
        if self.calls:
            self.calls[-1].arguments += piece
        elif piece:
            self.calls.append(CallDelta(index, piece))


class OutputParser:
    def __init__(self, spec: OutputSpec) -> None:
        self.num_calls = 0
        self._spec = spec
        self._held = ""
        self._state: Callable[[ParsedDelta, bool], bool] = {
            "no": self._opening,
            "may": self._before_reasoning,
            "is": self._reasoning,
        }[spec.thinking]
        self._skips_newlines = spec.thinking == "is"
        self._has_reasoning = False
        self._head = spec.calls.find_head() if spec.calls else None
        self._arguments: ArgumentsParser | None = None

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and self._arguments is None

    def push(self, text: str, *, is_last: bool = False) -> ParsedDelta:
        delta = ParsedDelta()
        self._held += text
        while True:
            if self._skips_newlines:
                self._held = self._held.lstrip("\n")
                self._skips_newlines = not self._held
            if not self._held or not self._state(delta, is_last):
                return delta

    # Each state takes what it can from the held text, and returns whether it has moved on.

    def _before_reasoning(self, delta: ParsedDelta, is_last: bool) -> bool:
        start, begin = self._held.lstrip(_SPACE), self._spec.reasoning.begin
        if start.startswith(begin):
            self._held, self._skips_newlines = start.removeprefix(begin), True
            self._state = self._reasoning
        elif begin.startswith(start) and not is_last:
            return False
        else:
            self._state = self._opening
        return True

    def _reasoning(self, delta: ParsedDelta, is_last: bool) -> bool:
        end, fmt = self._spec.reasoning.end, self._spec.calls
        if fmt and fmt.opener and not self._has_reasoning:  # this counts as the start of a line
            if self._held.startswith(fmt.opener):
                self._state = self._tool_call
                return True
            if fmt.opener.startswith(self._held) and not is_last:
                return False
        self._has_reasoning = True
        text, found = self._take_until([end, *(fmt.starts_in_reasoning if fmt else ())], is_last)
        delta.reasoning += text
        if found == end:
            self._state, self._skips_newlines = self._opening, True
        elif found:
            self._begin_calls(found)
        return bool(found)

    def _opening(self, delta: ParsedDelta, is_last: bool) -> bool:
        """Decides whether what follows the reasoning begins as a tool call or as content."""
        spec = self._spec
        if spec.calls is None or spec.must_call:
            self._state = self._tool_call if spec.must_call else self._plain
        elif spec.calls.marker and not spec.is_structured:
            self._state = self._content
        else:
            assert self._head is not None
            text, openers = self._held.lstrip(_SPACE), _openers(spec.calls, spec.tools)
            for fence in () if spec.is_structured else spec.calls.fences:
                if fence.startswith(text) and not is_last:
                    return False
                if text.startswith(fence + "{"):
                    text = text.removeprefix(fence)
            start = re.sub(f"[{_SPACE}]", "", text)
            # With other whitespace than the format's, no grammar holds it, so it stays text.
            head = self._head.match(text)
            is_listed = head and any(tool.name == head[1] for tool in spec.tools)
            is_exact = text.startswith(spec.calls.starts) or is_listed
            if is_exact and start.startswith(openers):
                self._state = self._tool_call
            elif not is_last and any(opener.startswith(start) for opener in openers):
                return False
            else:
                may_call_later = spec.calls.starts and not spec.is_structured
                self._state = self._content if may_call_later else self._plain
        return True

    def _plain(self, delta: ParsedDelta, is_last: bool) -> bool:
        delta.text, self._held = delta.text + self._held, ""
        return False

    def _content(self, delta: ParsedDelta, is_last: bool) -> bool:
        assert self._spec.calls is not None
        text, found = self._take_until(self._spec.calls.starts, is_last)
        delta.text += text
        if found:
            self._begin_calls(found)
        return bool(found)

    def _begin_calls(self, start: str) -> None:
        assert self._spec.calls is not None
        opener = self._spec.calls.opener
        if start.endswith(opener):  # which is part of the first call
            self._held = opener + self._held
        self._state = self._tool_call

    def _tool_call(self, delta: ParsedDelta, is_last: bool) -> bool:
        fmt = self._spec.calls
        assert fmt is not None and self._head is not None
        if self._arguments is None:
            if not (head := self._head.search(self._held)):
                return False
            name, self._held = head[1], self._held[head.end() :]
            self._arguments = _arguments_parser(fmt, self._spec.tools, name)
            delta.calls.append(CallDelta(self.num_calls, "", fmt.new_call_id(), name))
            self.num_calls += 1
        piece, self._held = self._arguments.read(self._held)
        delta.add_arguments(self.num_calls - 1, piece)
        if is_done := self._arguments.is_done:
            self._arguments = None
        return is_done

    def _take_until(self, markers: Sequence[str], is_last: bool) -> tuple[str, str]:
        """Returns the held text before the first marker, right-stripped, and that marker or ""."""
        text, found, rest = min(map(self._held.partition, markers), key=lambda cut: len(cut[0]))
        if found or is_last:
            self._held = rest
            return text.rstrip(_SPACE) if found else text, found
        end = min(partial_match_start(text, marker) for marker in markers)
        safe = len(text[:end].rstrip(_SPACE))
        self._held = text[safe:]
        return text[:safe], ""


def _arguments_parser(fmt: CallFormat, tools: Sequence[Tool], name: str) -> ArgumentsParser:
    if fmt.syntax in ("xml", "glm"):
        schema = next((tool.parameters for tool in tools if tool.name == name), {})
        return XmlParser(schema) if fmt.syntax == "xml" else GlmParser(schema)
    if fmt.syntax == "python":
        return PythonParser()
    return GemmaParser() if fmt.syntax == "gemma" else JsonParser()


def _openers(fmt: CallFormat, tools: Sequence[Tool]) -> tuple[str, ...]:
    """The ways in which a tool call can begin, with all whitespace removed."""
    if fmt.marker:
        return fmt.starts
    if fmt.head.startswith("NAME"):
        return (*fmt.tags, *(tool.name + "{" for tool in tools))
    kinds = ("", '"type":"function",')
    heads = (
        f'{{{kind}"name":"{tool.name}","{key}":'
        for tool in tools
        for kind in kinds
        for key in ARGUMENT_KEYS
    )
    return (*fmt.tags, *heads)
