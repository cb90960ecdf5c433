"""The tool and reasoning parser for gpt-oss, whose output is a run of messages with headers.

The header names a channel: `analysis` is reasoning, `final` is content, and so is `commentary`
with no recipient, in which the model says what it is about to do. A recipient makes it a call.
"""

import re

from stoker.protocol.outputs import CallDelta
from stoker.text.stop_strings import partial_match_start
from stoker.text.tool_parsers.arguments import JsonParser
from stoker.text.tool_parsers.formats import CHANNEL, END, MESSAGE, START
from stoker.text.tool_parsers.parser import OutputSpec, ParsedDelta

_OPENERS = (START, CHANNEL, MESSAGE, " to=")
_HEADER = re.compile(r"\S*(?: \S*){0,3}")  # also any beginning of one
_FUNCTION = re.compile(r" to=functions\.([A-Za-z0-9_.:-]+)")


class HarmonyParser:
    def __init__(self, spec: OutputSpec) -> None:
        self.num_calls = 0
        self._spec = spec
        self._held = ""
        self._is_reasoning = spec.thinking == "is"
        self._state = self._header if spec.thinking == "may" else self._body
        self._arguments: JsonParser | None = None
        # What goes before the next piece of content, and of reasoning: a newline between messages.
        self._gaps = ["", ""]
        self._has_body = False

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and self._arguments is None

    def push(self, text: str, *, is_last: bool = False) -> ParsedDelta:
        delta = ParsedDelta()
        self._held += text
        while self._held and self._state(delta, is_last):
            pass
        return delta

    # Each state takes what it can from the held text, and returns whether it has moved on.

    def _header(self, delta: ParsedDelta, is_last: bool) -> bool:
        held = self._held.lstrip("\n")
        header, found, rest = held.partition(MESSAGE)
        if not (held.startswith(_OPENERS) and _HEADER.fullmatch(header)):
            if not is_last and any(opener.startswith(held) for opener in _OPENERS):
                return False
            self._is_reasoning, self._state = False, self._body  # it answers with no header
            return True
        if not found:
            return False
        self._held = rest
        if self._spec.calls is not None and (function := _FUNCTION.search(header)):
            call_id = self._spec.calls.new_call_id()
            delta.calls.append(CallDelta(self.num_calls, "", call_id, function[1]))
            self.num_calls += 1
            self._arguments, self._state = JsonParser(), self._tool_call
        else:
            self._is_reasoning, self._state = f"{CHANNEL}analysis" in header, self._body
        return True

    def _body(self, delta: ParsedDelta, is_last: bool) -> bool:
        held, found = self._held, ""
        if self._spec.is_structured and not self._spec.must_call and not self._is_reasoning:
            text, self._held = held, ""
        elif END in held or is_last:
            text, found, self._held = held.partition(END)
        else:
            safe = partial_match_start(held, END)
            text, self._held = held[:safe], held[safe:]
        if text:
            text, self._gaps[self._is_reasoning] = self._gaps[self._is_reasoning] + text, ""
            self._has_body = True
        if self._is_reasoning:
            delta.reasoning += text
        else:
            delta.text += text
        if found:
            if self._has_body:
                self._gaps[self._is_reasoning] = "\n"
            self._has_body, self._state = False, self._header
        return bool(found)

    def _tool_call(self, delta: ParsedDelta, is_last: bool) -> bool:
        """The call ends the answer: the grammar allows nothing after it."""
        if self._arguments is not None:
            piece, self._held = self._arguments.read(self._held)
            delta.add_arguments(self.num_calls - 1, piece)
            if self._arguments.is_done:
                self._arguments = None
        return False
