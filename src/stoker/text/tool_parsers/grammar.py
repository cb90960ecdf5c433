"""The grammar of a whole output: its reasoning, then structured output or tool calls."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from stoker.protocol.errors import RequestError
from stoker.protocol.structured_outputs import Tool
from stoker.text.structured_outputs.builder import GrammarBuilder
from stoker.text.structured_outputs.json_schema.grammar import JsonGrammar
from stoker.text.structured_outputs.json_schema.limits import UnenforceableError
from stoker.text.structured_outputs.json_schema.reader import GrammarProbe
from stoker.text.structured_outputs.json_schema.rules import (
    ANY_OBJECT,
    ANY_TEXT,
    any_of,
    literal,
    regex,
)
from stoker.text.structured_outputs.json_schema.variants import required_keys
from stoker.text.tool_parsers.argument_grammars import (
    GemmaGrammar,
    GlmGrammar,
    PythonGrammar,
    XmlGrammar,
)
from stoker.text.tool_parsers.formats import (
    CHANNEL,
    END,
    GAP,
    HARMONY_CHANNELS,
    MESSAGE,
    START,
    CallFormat,
)
from stoker.text.tool_parsers.parser import OutputSpec

_NEWLINE = r'"\n"'
_HEAD_PIECE = re.compile(r'\\\{|"[^"]*"|[:,] \?|\(\?:|\)\?')
_FINAL_HEAD = r"<\|channel\|>final(?: ?<\|constrain\|> ?[A-Za-z_]{1,32}| json)?<\|message\|>"
_WRITERS = {
    "json": JsonGrammar,
    "gemma": GemmaGrammar,
    "xml": XmlGrammar,
    "glm": GlmGrammar,
    "python": PythonGrammar,
}


def build_grammar(
    spec: OutputSpec,
    structured_outputs: Mapping[str, Any] | None,
    is_parallel: bool,
    to_lark: Callable[[str], str],
    probe: GrammarProbe,
    *,
    binds_lenient_tools: bool = True,
) -> str:
    """Without `binds_lenient_tools`, a tool that is not strict takes any object."""
    builder = ToolGrammarBuilder(to_lark, probe, spec.must_call and binds_lenient_tools)
    content = None
    if structured_outputs is not None and not spec.must_call:
        content = builder.structured_output(structured_outputs)
    if spec.reasoning is HARMONY_CHANNELS:
        return builder.finish(builder.harmony_output(spec, content))
    return builder.finish(builder.output(spec, content, is_parallel))


class ToolGrammarBuilder(GrammarBuilder):
    def __init__(
        self, to_lark: Callable[[str], str], probe: GrammarProbe, binds_lenient: bool
    ) -> None:
        super().__init__(to_lark, probe)
        self._binds_lenient = binds_lenient

    def output(self, spec: OutputSpec, content: str | None, is_parallel: bool) -> str:
        """`content` is the rule for structured output, if the request asks for that."""
        options, fmt, call = [content] if content else [], spec.calls, ""
        if fmt is not None:
            call = self.rule(" | ".join(self._call(tool, fmt) for tool in spec.tools))
            options += self._calls(spec, fmt, call, self._ending(fmt, call, is_parallel))
        answer = self.rule(" | ".join(options))
        if spec.thinking == "no":
            return answer
        # The parser drops the newlines that follow the tag.
        rest = f"{self._through(spec.reasoning.end)} {_NEWLINE}? {_NEWLINE}? {answer}"
        if fmt is not None and fmt.starts_in_reasoning:
            # The model may yet close its reasoning, after the calls.
            closing = f"(?:{re.escape(spec.reasoning.end)}{GAP})?"
            ending = self._ending(fmt, call, is_parallel, closing)
            early = (
                f"{self._through(each)} {_lead(fmt, each)}" for each in fmt.starts_in_reasoning
            )
            rest = self.rule(f"{rest} | {any_of(early)} {call} {ending}")
        if spec.thinking == "is":
            return rest
        return f"{self.lazy(GAP + re.escape(spec.reasoning.begin))} {rest} | {answer}"

    def harmony_output(self, spec: OutputSpec, content: str | None) -> str:
        """Any number of analysis messages and preambles, then the final message or one call."""
        turn = literal(f"{START}assistant")
        aside_body = f"{self._through(END)} {turn}"
        heads = [literal(spec.reasoning.begin)]
        preamble = literal(f"{CHANNEL}commentary{MESSAGE}")
        if content is None:  # a preamble is content, so it would spoil structured output
            heads.append(preamble)
        final = content or self.rule(f"{regex(ANY_TEXT)} | {self._through(END)}")
        endings = [] if spec.must_call else [f"{regex(_FINAL_HEAD)} {final}"]
        if content is None and not spec.must_call:
            endings.append(f"{preamble} {regex(ANY_TEXT)}")
        if (fmt := spec.calls) is not None:
            endings += (self._call(tool, fmt) for tool in spec.tools)
        rest = self.rule(f"(({' | '.join(heads)}) {aside_body})* ({' | '.join(endings)})")
        if spec.thinking == "may":
            return f"{turn}? {rest}"
        if spec.thinking == "is":
            return f"{aside_body} {rest}"
        return f"{literal(END)} {turn} {rest}" if spec.must_call else final

    def _through(self, marker: str) -> str:
        """Any text, up to and with the marker. A newline before it may be the start instead."""
        if marker.startswith("\n"):
            return self.lazy(rf"(?:{ANY_TEXT}\n)?{re.escape(marker[1:])}")
        return self.lazy(ANY_TEXT + re.escape(marker))

    def arguments(self, tool: Tool, syntax: str) -> str:
        writer = _WRITERS[syntax]
        if tool.is_strict:
            try:
                return self.json_schema(_closed(tool.parameters), writer, is_strict=True)
            except UnenforceableError as error:
                message = f"the schema of the strict tool {tool.name} cannot be enforced: {error}"
                raise RequestError(message, "tools") from None
        # A grammar fixes the order of properties, so a model loses any that it names out of order.
        # Where the model chooses whether to call, only a strict tool's schema is worth that.
        if self._binds_lenient:
            with suppress(UnenforceableError):
                return self.json_schema(_closed(tool.parameters), writer, is_strict=False)
        return self.any_object(writer)

    def _calls(self, spec: OutputSpec, fmt: CallFormat, call: str, ending: str) -> list[str]:
        """The alternatives after the reasoning: free text, if allowed, and each start of a call."""
        if spec.must_call:
            # GLM-4.5 begins every answer on a new line.
            tag = rf"\n?(?:{'|'.join(map(re.escape, fmt.tags))})" if fmt.marker else ""
            start = f"(?:{tag}{fmt.lead}){'?' * bool(fmt.opener)}{re.escape(fmt.opener)}"
            return [f"{regex(start) if tag or fmt.lead else ''} {call} {ending}"]

        # Free text goes on until it holds the beginning of a call.
        ways = [] if spec.is_structured else [regex(ANY_TEXT)]
        for start in fmt.starts:
            begun = self.lazy(("" if spec.is_structured else ANY_TEXT) + re.escape(start))
            ways.append(f"{begun} {_lead(fmt, start)} {call} {ending}")
        if not fmt.marker:
            for tool in spec.tools:
                head = self._bare_head(fmt, tool.name, spec.is_structured)
                ways.append(f"{head} {self._body(tool, fmt)} {ending}")
        return ways

    def _ending(self, fmt: CallFormat, call: str, is_parallel: bool, last: str = "") -> str:
        """All that follows the first call."""
        if not is_parallel:
            return regex(fmt.end.removesuffix(GAP))
        # A newline after a call must not commit the model to another.
        separator = regex(fmt.separator + re.escape(fmt.opener))
        return self.rule(f"({separator} {call})* {regex((fmt.end or GAP) + last)}")

    def _call(self, tool: Tool, fmt: CallFormat) -> str:
        return f"{regex(fmt.head_for(tool.name))} {self._body(tool, fmt)}"

    def _body(self, tool: Tool, fmt: CallFormat) -> str:
        return f"{self.arguments(tool, fmt.syntax)} {regex(fmt.tail)}"

    def _bare_head(self, fmt: CallFormat, name: str, is_structured: bool) -> str:
        """A call's head at the start of the output, in a format that has no marker."""
        head = fmt.head_for(name)
        if fmt.head.startswith("NAME"):
            return self.lazy(r"[ \n]*" * (not is_structured) + head)
        if not is_structured:
            return self.lazy(r"[ \n]*" + fmt.any_fence + head.removesuffix(" ?")) + ' " "?'
        # The lexer never backs up, so a piece longer than JSON's own would rule out the schema.
        pieces = _HEAD_PIECE.findall(head)
        return " ".join({"(?:": "(", ")?": ")?"}.get(each) or regex(each) for each in pieces)


def _lead(fmt: CallFormat, start: str) -> str:
    """From the text that began the calls to the head of the first."""
    if fmt.opener and start.endswith(fmt.opener):
        return ""
    return regex((fmt.lead if fmt.marker else GAP) + re.escape(fmt.opener))


def _closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The schema of an object with only the arguments that are listed, unless it says otherwise."""
    listed = parameters.get("properties")
    is_complete = isinstance(listed, dict) and listed.keys() >= {*required_keys(parameters)}
    is_complete &= parameters.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref", "if"})
    return {**({"additionalProperties": False} if is_complete else {}), **parameters, **ANY_OBJECT}
