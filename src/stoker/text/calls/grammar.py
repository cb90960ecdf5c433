"""Builds llguidance's grammar for an answer: its thinking, its structure and its calls."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import llguidance
import msgspec

from stoker.core.errors import RequestError
from stoker.core.structure import MAX_STRUCTURE_BYTES, Tool
from stoker.text.calls.arguments import END_PARAMETER, is_bare_string
from stoker.text.calls.formats import (
    CHANNEL,
    END,
    GAP,
    HARMONY_CHANNELS,
    MESSAGE,
    START,
    CallFormat,
)
from stoker.text.calls.gemma_schema import GemmaSchemas
from stoker.text.calls.parser import AnswerForm
from stoker.text.calls.rules import ANY_OBJECT, ANY_TEXT, Rules, literal, regex, required_keys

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
) -> str:
    builder = _Builder(to_lark)
    content = None if structure is None or form.must_call else builder.structure(structure)
    if form.thoughts is HARMONY_CHANNELS:
        return builder.finish(builder.messages(form, content))
    return builder.finish(builder.answer(form, content, is_parallel))


class _Builder(Rules):
    def __init__(self, to_lark: Callable[[str], str]) -> None:
        super().__init__()
        self._to_lark = to_lark
        self._gemma = GemmaSchemas(self)

    def answer(self, form: AnswerForm, content: str | None, is_parallel: bool) -> str:
        options, calls, after_marker = [content] if content else [], form.calls, ""
        if calls is not None:
            ways, after_marker = self._calls(form, calls, is_parallel)
            options += ways
        answer = self.rule(" | ".join(options))
        if form.thinking == "no":
            return answer
        # The parser drops the newlines that follow the tag.
        rest = f"{self._through(form.thoughts.end)} {_NEWLINE}? {_NEWLINE}? {answer}"
        if calls is not None and calls.ends_thinking:
            rest = self.rule(f"{rest} | {self._through(calls.marker)} {after_marker}")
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
                f"{regex(calls.head_for(tool.name))} {self._arguments(tool, calls, form.must_call)}"
                for tool in form.tools
            )
        rest = self.rule(f"(({' | '.join(heads)}) {aside_body})* ({' | '.join(endings)})")
        if form.thinking == "may":
            return f"{turn}? {rest}"
        if form.thinking == "is":
            return f"{aside_body} {rest}"
        return f"{literal(END)} {turn} {rest}" if form.must_call else final

    def _through(self, marker: str) -> str:
        """Any text, up to and with the marker."""
        return self.lazy(ANY_TEXT + re.escape(marker))

    def structure(self, structure: Mapping[str, Any]) -> str:
        ((kind, value),) = structure.items()
        if kind == "choice":
            return self.rule(" | ".join(map(literal, value)))
        if kind == "regex":
            if (len(value) - len(value.rstrip("\\"))) % 2:  # which llguidance would pass over
                raise RequestError("the regex cannot be enforced: it ends in a lone backslash")
            return f"/{llguidance.regex_to_lark(value)}/"
        if kind != "grammar":
            return self.json(value if kind == "json" else ANY_OBJECT)
        if found := _IRREVERSIBLE.search(value):
            raise RequestError(f"a rule's {found[1]}= is not supported", "structured_outputs")
        return self.nested(lark_grammar=self._to_lark(value))

    def _calls(
        self, form: AnswerForm, calls: CallFormat, is_parallel: bool
    ) -> tuple[list[str], str]:
        """The ways in which the answer can go, and what follows the marker in them."""
        bodies = {
            tool.name: f"{self._arguments(tool, calls, form.must_call)} {regex(calls.tail)}"
            for tool in form.tools
        }
        heads = (f"{regex(calls.head_for(name))} {body}" for name, body in bodies.items())
        call = self.rule(" | ".join(heads))
        ending = regex(calls.end)
        if is_parallel:  # a newline after a call must not commit the model to another
            ending = f"({regex(calls.separator)} {call})* {ending or regex(GAP)}"
        after_marker = f"{regex(calls.lead if calls.marker else GAP)} {call} {ending}"
        tag = f"(?:{'|'.join(map(re.escape, calls.tags))})"
        if form.must_call:
            marker = tag if calls.marker else ""
            return [f"{regex(marker + calls.lead)} {call} {ending}"], after_marker

        # Free text goes on until it spells the beginning of a call.
        ways = [] if form.is_structured else [regex(ANY_TEXT)]
        opener = self.lazy(("" if form.is_structured else ANY_TEXT) + tag)
        ways.append(f"{opener} {after_marker}")
        if not calls.marker:
            for name, body in bodies.items():
                ways.append(f"{self._bare_head(calls, name, form.is_structured)} {body} {ending}")
        return ways, after_marker

    def _bare_head(self, calls: CallFormat, name: str, is_structured: bool) -> str:
        head = calls.head_for(name)
        if not is_structured:
            return self.lazy(r"[ \n]*" + head.removesuffix(" ?")) + ' " "?'
        # The lexer never backs up, so a piece longer than JSON's own would rule out the structure.
        pieces = _HEAD_PIECE.findall(head)
        return " ".join({"(?:": "(", ")?": ")?"}.get(each) or regex(each) for each in pieces)

    def _arguments(self, tool: Tool, calls: CallFormat, must_call: bool) -> str:
        # A grammar fixes the order of properties, which would cost a model that chooses for
        # itself any that it names out of order. So there the schema binds only if it is strict.
        schema = _closed(tool.parameters) if must_call or tool.is_strict else ANY_OBJECT
        if len(msgspec.json.encode(schema)) > MAX_STRUCTURE_BYTES:
            raise RequestError(
                f"the schema of {tool.name} is over {MAX_STRUCTURE_BYTES} bytes, "
                "so it cannot be enforced",
                "tools",
            )
        if calls.syntax == "gemma":
            return self._gemma.arguments(schema, tool.is_strict)
        if calls.syntax == "json":
            return self.json(schema, is_lenient=not tool.is_strict)
        text = self.lazy(ANY_TEXT + END_PARAMETER.replace("\n", r"\n"))
        if not isinstance(properties := schema.get("properties"), dict):
            return f"({regex('<parameter=[^<>]{1,128}>')} {_NEWLINE} {text} {_NEWLINE})*"
        parts = []
        for key, own in properties.items():
            value = self._xml_value(own, schema, tool.is_strict)
            ended = text if value is None else f"{value} {literal(END_PARAMETER)}"
            opened = literal(f"<parameter={key}>\n")
            is_optional = key not in required_keys(schema)
            parts.append(f"({opened} {ended} {_NEWLINE}){'?' * is_optional}")
        return " ".join(parts)

    def _xml_value(self, own: Any, whole: Mapping[str, Any], is_strict: bool) -> str | None:
        """None for any text."""
        if not is_bare_string(own):
            if _is_any_boolean(own):  # templates write them as Python does
                return regex("[Tt]rue|[Ff]alse")
            shared = {key: whole[key] for key in ("$defs", "definitions") if key in whole}
            return self.json({**shared, **own} if isinstance(own, dict) else {}, not is_strict)
        choices = own.get("enum", [own["const"]] if "const" in own else None)
        if isinstance(choices, list) and set(map(type, choices)) == {str}:
            return self.structure({"choice": choices})
        if is_strict and (bounds := own.keys() & {"pattern", "format", "minLength", "maxLength"}):
            raise RequestError(f"this model's tool calls cannot be held to {min(bounds)}", "tools")
        return None


def _is_any_boolean(schema: Any) -> bool:
    is_boolean = isinstance(schema, dict) and schema.get("type") == "boolean"
    return is_boolean and schema.keys() <= {"type", "title", "description", "default"}


def _closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """An object with no arguments but those that it lists, unless it says otherwise."""
    listed = parameters.get("properties")
    is_complete = isinstance(listed, dict) and all(
        key in listed for key in required_keys(parameters)
    )
    is_complete &= parameters.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref"})
    return {**({"additionalProperties": False} if is_complete else {}), **parameters, **ANY_OBJECT}
