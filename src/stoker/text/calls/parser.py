"""Takes an answer apart, as it arrives, into reasoning, content and tool calls.

Text that may be the start of markup is held back, so the result does not depend on the splits.
A grammar holds calls to their format, so once they begin, all that is not a call is markup.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stoker.core.outputs import CallDelta
from stoker.core.structure import Tool
from stoker.text.calls.arguments import JsonArguments, XmlArguments
from stoker.text.calls.formats import END_THINK, THINK, CallFormat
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


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)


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
        self._head = form.calls.find_head() if form.calls else None
        self._arguments: JsonArguments | XmlArguments | None = None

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
        start = self._held.lstrip(_SPACE)
        if start.startswith(THINK):
            self._held, self._skips_newlines = start.removeprefix(THINK), True
            self._state = self._thinking
        elif THINK.startswith(start) and not is_last:
            return False
        else:
            self._state = self._opening
        return True

    def _thinking(self, parts: Parts, is_last: bool) -> bool:
        text, is_found = self._take_until(END_THINK, is_last)
        parts.reasoning += text
        if is_found:
            self._state, self._skips_newlines = self._opening, True
        return is_found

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
            start = re.sub(f"[{_SPACE}]", "", text)
            # With other whitespace than the format's, no grammar holds it, so it stays text.
            is_exact = text.startswith(form.calls.tag) or self._head.match(text)
            if is_exact and start.startswith(openers):
                self._state = self._calling
            elif not is_last and any(opener.startswith(start) for opener in openers):
                return False
            else:
                self._state = self._plain if form.is_structured else self._content
        return True

    def _plain(self, parts: Parts, is_last: bool) -> bool:
        parts.text, self._held = parts.text + self._held, ""
        return False

    def _content(self, parts: Parts, is_last: bool) -> bool:
        assert self._form.calls is not None
        text, is_found = self._take_until(self._form.calls.tag, is_last)
        parts.text += text
        if is_found:
            self._state = self._calling
        return is_found

    def _calling(self, parts: Parts, is_last: bool) -> bool:
        calls = self._form.calls
        assert calls is not None and self._head is not None
        if self._arguments is None:
            if not (head := self._head.search(self._held)):
                return False
            name, self._held = head[1], self._held[head.end() :]
            schema = next((tool.parameters for tool in self._form.tools if tool.name == name), {})
            self._arguments = XmlArguments(schema) if calls.has_xml_arguments else JsonArguments()
            parts.calls.append(CallDelta(self.num_calls, "", calls.new_call_id(), name))
            self.num_calls += 1
        piece, self._held = self._arguments.read(self._held)
        if parts.calls:
            parts.calls[-1].arguments += piece
        elif piece:
            parts.calls.append(CallDelta(self.num_calls - 1, piece))
        if is_done := self._arguments.is_done:
            self._arguments = None
        return is_done

    def _take_until(self, marker: str, is_last: bool) -> tuple[str, bool]:
        """The text before a marker, without the whitespace that leads up to it."""
        text, found, rest = self._held.partition(marker)
        if found or is_last:
            self._held = rest
            return text.rstrip(_SPACE) if found else text, bool(found)
        safe = len(text[: partial_match_start(text, marker)].rstrip(_SPACE))
        self._held = text[safe:]
        return text[:safe], False


def _openers(calls: CallFormat, tools: Sequence[Tool]) -> tuple[str, ...]:
    """How a call can begin, without whitespace."""
    if calls.marker:
        return (calls.marker,)
    kinds = ("", '"type":"function",')
    heads = (f'{{{kind}"name":"{tool.name}","parameters":' for tool in tools for kind in kinds)
    return (calls.tag, *heads)
