"""Takes an answer apart, as it arrives, into reasoning, content and tool calls.

Text that may be the start of markup is held back, so the result does not depend on the splits.
A grammar holds calls to their format, so once they begin, all that is not a call is markup.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stoker.protocol.outputs import CallDelta
from stoker.protocol.structured_outputs import Tool
from stoker.text.calls.arguments import Arguments, GemmaArguments, JsonArguments, XmlArguments
from stoker.text.calls.formats import ARGUMENT_KEYS, THINK_TAGS, CallFormat, ThoughtFormat
from stoker.text.stop_strings import partial_match_start

# "may": it thinks if it begins with the tag. "is": the prompt has opened the tag.
Thinking = Literal["no", "may", "is"]

_SPACE = " \n"  # as in the grammar


@dataclass(frozen=True)
class AnswerForm:
    thinking: Thinking = "no"
    calls: CallFormat | None = None
    tools: Sequence[Tool] = ()
    must_call: bool = False
    is_structured: bool = False  # then markup inside the content is part of the content
    thoughts: ThoughtFormat = THINK_TAGS


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)

    def add_arguments(self, index: int, piece: str) -> None:
        if self.calls:
            self.calls[-1].arguments += piece
        elif piece:
            self.calls.append(CallDelta(index, piece))


class AnswerParser:
    def __init__(self, form: AnswerForm) -> None:
        self.num_calls = 0
        self._form = form
        self._held = ""
        self._state: Callable[[Parts, bool], bool] = {
            "no": self._opening,
            "may": self._before_thinking,
            "is": self._thinking,
        }[form.thinking]
        self._skips_newlines = form.thinking == "is"
        self._has_thought = False
        self._head = form.calls.find_head() if form.calls else None
        self._arguments: Arguments | None = None

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and self._arguments is None

    def push(self, text: str, *, is_last: bool = False) -> Parts:
        parts = Parts()
        self._held += text
        while True:
            if self._skips_newlines:
                self._held = self._held.lstrip("\n")
                self._skips_newlines = not self._held
            if not self._held or not self._state(parts, is_last):
                return parts

    # Each state takes what it can from the held text, and returns whether it has moved on.

    def _before_thinking(self, parts: Parts, is_last: bool) -> bool:
        start, begin = self._held.lstrip(_SPACE), self._form.thoughts.begin
        if start.startswith(begin):
            self._held, self._skips_newlines = start.removeprefix(begin), True
            self._state = self._thinking
        elif begin.startswith(start) and not is_last:
            return False
        else:
            self._state = self._opening
        return True

    def _thinking(self, parts: Parts, is_last: bool) -> bool:
        end, calls = self._form.thoughts.end, self._form.calls
        if calls and calls.opener and not self._has_thought:  # it counts as the start of a line
            if self._held.startswith(calls.opener):
                self._state = self._calling
                return True
            if calls.opener.startswith(self._held) and not is_last:
                return False
        self._has_thought = True
        text, found = self._take_until([end, *(calls.starts_in_thoughts if calls else ())], is_last)
        parts.reasoning += text
        if found == end:
            self._state, self._skips_newlines = self._opening, True
        elif found:
            self._begin_calls(found)
        return bool(found)

    def _opening(self, parts: Parts, is_last: bool) -> bool:
        """Decides what the answer is, where only its start can be a call."""
        form = self._form
        if form.calls is None or form.must_call:
            self._state = self._calling if form.must_call else self._plain
        elif form.calls.marker and not form.is_structured:
            self._state = self._content
        else:
            assert self._head is not None
            text, openers = self._held.lstrip(_SPACE), _openers(form.calls, form.tools)
            for fence in () if form.is_structured else form.calls.fences:
                if fence.startswith(text) and not is_last:
                    return False
                if text.startswith(fence + "{"):
                    text = text.removeprefix(fence)
            start = re.sub(f"[{_SPACE}]", "", text)
            # With other whitespace than the format's, no grammar holds it, so it stays text.
            is_exact = text.startswith(form.calls.starts) or self._head.match(text)
            if is_exact and start.startswith(openers):
                self._state = self._calling
            elif not is_last and any(opener.startswith(start) for opener in openers):
                return False
            else:
                may_call_later = form.calls.starts and not form.is_structured
                self._state = self._content if may_call_later else self._plain
        return True

    def _plain(self, parts: Parts, is_last: bool) -> bool:
        parts.text, self._held = parts.text + self._held, ""
        return False

    def _content(self, parts: Parts, is_last: bool) -> bool:
        assert self._form.calls is not None
        text, found = self._take_until(self._form.calls.starts, is_last)
        parts.text += text
        if found:
            self._begin_calls(found)
        return bool(found)

    def _begin_calls(self, start: str) -> None:
        assert self._form.calls is not None
        if start.endswith(opener := self._form.calls.opener):  # which is part of the first call
            self._held = opener + self._held
        self._state = self._calling

    def _calling(self, parts: Parts, is_last: bool) -> bool:
        calls = self._form.calls
        assert calls is not None and self._head is not None
        if self._arguments is None:
            if not (head := self._head.search(self._held)):
                return False
            name, self._held = head[1], self._held[head.end() :]
            self._arguments = _reader(calls, self._form.tools, name)
            parts.calls.append(CallDelta(self.num_calls, "", calls.new_call_id(), name))
            self.num_calls += 1
        piece, self._held = self._arguments.read(self._held)
        parts.add_arguments(self.num_calls - 1, piece)
        if is_done := self._arguments.is_done:
            self._arguments = None
        return is_done

    def _take_until(self, markers: Sequence[str], is_last: bool) -> tuple[str, str]:
        """The text before the first marker, without the whitespace just before it, and which."""
        text, found, rest = min(map(self._held.partition, markers), key=lambda cut: len(cut[0]))
        if found or is_last:
            self._held = rest
            return text.rstrip(_SPACE) if found else text, found
        end = min(partial_match_start(text, marker) for marker in markers)
        safe = len(text[:end].rstrip(_SPACE))
        self._held = text[safe:]
        return text[:safe], ""


def _reader(calls: CallFormat, tools: Sequence[Tool], name: str) -> Arguments:
    if calls.syntax == "xml":
        return XmlArguments(next((tool.parameters for tool in tools if tool.name == name), {}))
    return GemmaArguments() if calls.syntax == "gemma" else JsonArguments()


def _openers(calls: CallFormat, tools: Sequence[Tool]) -> tuple[str, ...]:
    """How a call can begin, without whitespace."""
    if calls.marker:
        return calls.starts
    kinds = ("", '"type":"function",')
    heads = (
        f'{{{kind}"name":"{tool.name}","{key}":'
        for tool in tools
        for kind in kinds
        for key in ARGUMENT_KEYS
    )
    return (*calls.tags, *heads)
