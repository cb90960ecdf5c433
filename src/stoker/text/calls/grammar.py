"""Builds llguidance's grammar for an answer: its thinking, its structure and its calls."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import llguidance

from stoker.protocol.errors import RequestError
from stoker.protocol.structured_outputs import Tool
from stoker.text.calls.formats import (
    CHANNEL,
    END,
    GAP,
    HARMONY_CHANNELS,
    MESSAGE,
    START,
    CallFormat,
)
from stoker.text.calls.parser import AnswerForm
from stoker.text.calls.schemas import SchemaRules
from stoker.text.schemas.reader import Probe
from stoker.text.schemas.rules import ANY_OBJECT, ANY_TEXT, Rules, any_of, literal, regex

_NEWLINE = r'"\n"'
_HEAD_PIECE = re.compile(r'\\\{|"[^"]*"|[:,] \?|\(\?:|\)\?')
_FINAL_HEAD = r"<\|channel\|>final(?: ?<\|constrain\|> ?[A-Za-z_]{1,32}| json)?<\|message\|>"
# A rule with one of these cannot be rolled back, as a draft needs.
_IRREVERSIBLE = re.compile(r"^[ \t]*[\w?!-]+[ \t]*\[[^\n]*?\b(stop|max_tokens) *=", re.MULTILINE)


def build_grammar(
    form: AnswerForm,
    structure: Mapping[str, Any] | None,
    is_parallel: bool,
    to_lark: Callable[[str], str],
    probe: Probe,
    *,
    binds_lenient_tools: bool = True,
) -> str:
    """Without `binds_lenient_tools`, a tool that is not strict takes any object."""
    builder = _Builder(to_lark, probe, form.must_call and binds_lenient_tools)
    content = None if structure is None or form.must_call else builder.structure(structure)
    if form.thoughts is HARMONY_CHANNELS:
        return builder.finish(builder.messages(form, content))
    return builder.finish(builder.answer(form, content, is_parallel))


class _Builder(Rules):
    def __init__(self, to_lark: Callable[[str], str], probe: Probe, binds_lenient: bool) -> None:
        super().__init__()
        self._to_lark = to_lark
        self._schemas = SchemaRules(self, probe, binds_lenient)

    def answer(self, form: AnswerForm, content: str | None, is_parallel: bool) -> str:
        options, calls, call = [content] if content else [], form.calls, ""
        if calls is not None:
            call = self.rule(
                " | ".join(
                    f"{regex(calls.head_for(tool.name))} {self._body(tool, calls)}"
                    for tool in form.tools
                )
            )
            options += self._calls(form, calls, call, self._ending(calls, call, is_parallel))
        answer = self.rule(" | ".join(options))
        if form.thinking == "no":
            return answer
        # The parser drops the newlines that follow the tag.
        rest = f"{self._through(form.thoughts.end)} {_NEWLINE}? {_NEWLINE}? {answer}"
        if calls is not None and calls.starts_in_thoughts:
            # The model may yet close its thoughts, after the calls.
            ending = self._ending(
                calls, call, is_parallel, f"(?:{re.escape(form.thoughts.end)}{GAP})?"
            )
            early = (
                f"{self._through(each)} {_lead(calls, each)}" for each in calls.starts_in_thoughts
            )
            rest = self.rule(f"{rest} | {any_of(early)} {call} {ending}")
        if form.thinking == "is":
            return rest
        return f"{self.lazy(GAP + re.escape(form.thoughts.begin))} {rest} | {answer}"

    def messages(self, form: AnswerForm, content: str | None) -> str:
        """Harmony: any number of asides, and then the final message or one call."""
        turn = literal(f"{START}assistant")
        aside_body = f"{self._through(END)} {turn}"
        heads = [literal(form.thoughts.begin)]
        preamble = literal(f"{CHANNEL}commentary{MESSAGE}")
        if content is None:  # a preamble is content, so it would spoil a structure
            heads.append(preamble)
        final = content or self.rule(f"{regex(ANY_TEXT)} | {self._through(END)}")
        endings = [] if form.must_call else [f"{regex(_FINAL_HEAD)} {final}"]
        if content is None and not form.must_call:
            endings.append(f"{preamble} {regex(ANY_TEXT)}")
        if (calls := form.calls) is not None:
            endings += (
                f"{regex(calls.head_for(tool.name))} {self._body(tool, calls)}"
                for tool in form.tools
            )
        rest = self.rule(f"(({' | '.join(heads)}) {aside_body})* ({' | '.join(endings)})")
        if form.thinking == "may":
            return f"{turn}? {rest}"
        if form.thinking == "is":
            return f"{aside_body} {rest}"
        return f"{literal(END)} {turn} {rest}" if form.must_call else final

    def _through(self, marker: str) -> str:
        """Any text, up to and with the marker. A newline before it may be the start instead."""
        if marker.startswith("\n"):
            return self.lazy(rf"(?:{ANY_TEXT}\n)?{re.escape(marker[1:])}")
        return self.lazy(ANY_TEXT + re.escape(marker))

    def structure(self, structure: Mapping[str, Any]) -> str:
        ((kind, value),) = structure.items()
        if kind == "choice":
            return self.terminal(any_of(map(literal, value)))
        if kind == "regex":
            if (len(value) - len(value.rstrip("\\"))) % 2:  # which llguidance would pass over
                raise RequestError("the regex cannot be enforced: it ends in a lone backslash")
            return f"/{llguidance.regex_to_lark(value)}/"
        if kind != "grammar":
            return self._schemas.structure(value if kind == "json" else ANY_OBJECT)
        if found := _IRREVERSIBLE.search(value):
            raise RequestError(f"a rule's {found[1]}= is not supported", "structured_outputs")
        return self.nested(lark_grammar=self._to_lark(value))

    def _calls(self, form: AnswerForm, calls: CallFormat, call: str, ending: str) -> list[str]:
        """The ways in which the answer can go."""
        if form.must_call:
            tag = f"(?:{'|'.join(map(re.escape, calls.tags))})" if calls.marker else ""
            start = f"(?:{tag}{calls.lead}){'?' * bool(calls.opener)}{re.escape(calls.opener)}"
            return [f"{regex(start) if tag or calls.lead else ''} {call} {ending}"]

        # Free text goes on until it spells the beginning of a call.
        ways = [] if form.is_structured else [regex(ANY_TEXT)]
        for start in calls.starts:
            begun = self.lazy(("" if form.is_structured else ANY_TEXT) + re.escape(start))
            ways.append(f"{begun} {_lead(calls, start)} {call} {ending}")
        if not calls.marker:
            for tool in form.tools:
                head = self._bare_head(calls, tool.name, form.is_structured)
                ways.append(f"{head} {self._body(tool, calls)} {ending}")
        return ways

    def _ending(self, calls: CallFormat, call: str, is_parallel: bool, last: str = "") -> str:
        """All that follows the first call."""
        if not is_parallel:
            return regex(calls.end.removesuffix(GAP))
        # A newline after a call must not commit the model to another.
        separator = regex(calls.separator + re.escape(calls.opener))
        return self.rule(f"({separator} {call})* {regex((calls.end or GAP) + last)}")

    def _body(self, tool: Tool, calls: CallFormat) -> str:
        return f"{self._schemas.arguments(tool, calls.syntax)} {regex(calls.tail)}"

    def _bare_head(self, calls: CallFormat, name: str, is_structured: bool) -> str:
        head = calls.head_for(name)
        if not is_structured:
            return self.lazy(r"[ \n]*" + calls.any_fence + head.removesuffix(" ?")) + ' " "?'
        # The lexer never backs up, so a piece longer than JSON's own would rule out the structure.
        pieces = _HEAD_PIECE.findall(head)
        return " ".join({"(?:": "(", ")?": ")?"}.get(each) or regex(each) for each in pieces)


def _lead(calls: CallFormat, start: str) -> str:
    """From the text that began the calls to the head of the first."""
    if calls.opener and start.endswith(calls.opener):
        return ""
    return regex((calls.lead if calls.marker else GAP) + re.escape(calls.opener))
