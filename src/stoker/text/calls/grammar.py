"""Builds llguidance's grammar for an answer: its thinking, its structure and its calls."""

import json
import re
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

import llguidance
import msgspec

from stoker.core.errors import RequestError
from stoker.core.structure import MAX_STRUCTURE_BYTES, Tool
from stoker.text.calls.arguments import END_PARAMETER, is_bare_string
from stoker.text.calls.formats import END_THINK, GAP, THINK, CallFormat
from stoker.text.calls.parser import AnswerForm

_ANY = r"(?s:.*)"
_NEWLINE = r'"\n"'
_ANY_OBJECT = {"type": "object"}
_HEAD_PIECE = re.compile(r'\\\{|"[^"]*"|[:,] \?|\(\?:|\)\?')
# One space at most, since a model that is given the choice can go on with whitespace for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_HAS_ESCAPE_OPTION = not version("llguidance").startswith("1.7.")
# A rule with one of these cannot be rolled back, as a draft needs.
_IRREVERSIBLE = re.compile(r"^[ \t]*[\w?!-]+[ \t]*\[[^\n]*?\b(stop|max_tokens) *=", re.MULTILINE)


def build_grammar(
    form: AnswerForm,
    structure: Mapping[str, Any] | None,
    is_parallel: bool,
    to_lark: Callable[[str], str],
) -> str:
    builder = _Builder(to_lark)
    options = []
    if structure is not None and not form.must_call:
        options.append(builder.structure(structure))
    if form.calls is not None:
        options += builder.calls(form, form.calls, is_parallel)
    answer = builder.rule(" | ".join(options))
    if form.thinking == "no":
        return builder.finish(answer)
    # The parser drops the newlines that follow the tag.
    rest = f"{builder.lazy(_ANY + END_THINK)} {_NEWLINE}? {_NEWLINE}? {answer}"
    if form.thinking == "is":
        return builder.finish(rest)
    return builder.finish(f"{builder.lazy(GAP + THINK)} {rest} | {answer}")


class _Builder:
    def __init__(self, to_lark: Callable[[str], str]) -> None:
        self._to_lark = to_lark
        self._rules: list[str] = []
        self._grammars: dict[str, dict[str, Any]] = {}  # tools often share one

    def finish(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._grammars.values()]})

    def rule(self, body: str, attribute: str = "") -> str:
        self._rules.append(f"{(name := f'r{len(self._rules)}')}{attribute}: {body}")
        return name

    def lazy(self, pattern: str) -> str:
        """Ends at its first match, even where another pattern could go on."""
        return self.rule(_regex(pattern), "[lazy]")

    def structure(self, structure: Mapping[str, Any]) -> str:
        ((kind, value),) = structure.items()
        if kind == "choice":
            return self.rule(" | ".join(map(_literal, value)))
        if kind == "regex":
            if (len(value) - len(value.rstrip("\\"))) % 2:  # which llguidance would pass over
                raise RequestError("the regex cannot be enforced: it ends in a lone backslash")
            return f"/{llguidance.regex_to_lark(value)}/"
        if kind != "grammar":
            return self._json(value if kind == "json" else _ANY_OBJECT)
        if found := _IRREVERSIBLE.search(value):
            raise RequestError(f"a rule's {found[1]}= is not supported", "structured_outputs")
        return self._nested(lark_grammar=self._to_lark(value))

    def calls(self, form: AnswerForm, calls: CallFormat, is_parallel: bool) -> list[str]:
        """The ways in which the answer can go."""
        bodies = {
            tool.name: f"{self._arguments(tool, calls, form.must_call)} {_regex(calls.tail)}"
            for tool in form.tools
        }
        heads = (f"{_regex(calls.head_for(name))} {body}" for name, body in bodies.items())
        call = self.rule(" | ".join(heads))
        ending = _regex(calls.end)
        if is_parallel:  # a newline after a call must not commit the model to another
            ending = f"({_regex(calls.separator)} {call})* {ending or _regex(GAP)}"
        if form.must_call:
            return [f"{_regex(re.escape(calls.marker) + calls.lead)} {call} {ending}"]

        # Free text goes on until it spells the beginning of a call.
        ways = [] if form.is_structured else [_regex(_ANY)]
        opener = self.lazy(("" if form.is_structured else _ANY) + re.escape(calls.tag))
        ways.append(f"{opener} {_regex(calls.lead if calls.marker else GAP)} {call} {ending}")
        if not calls.marker:
            for name, body in bodies.items():
                ways.append(f"{self._bare_head(calls, name, form.is_structured)} {body} {ending}")
        return ways

    def _bare_head(self, calls: CallFormat, name: str, is_structured: bool) -> str:
        head = calls.head_for(name)
        if not is_structured:
            return self.lazy(r"[ \n]*" + head.removesuffix(" ?")) + ' " "?'
        # The lexer never backs up, so a piece longer than JSON's own would rule out the structure.
        pieces = _HEAD_PIECE.findall(head)
        return " ".join({"(?:": "(", ")?": ")?"}.get(each) or _regex(each) for each in pieces)

    def _arguments(self, tool: Tool, calls: CallFormat, must_call: bool) -> str:
        # A grammar fixes the order of properties, which would cost a model that chooses for
        # itself any that it names out of order. So there the schema binds only if it is strict.
        schema = _closed(tool.parameters) if must_call or tool.is_strict else _ANY_OBJECT
        if len(msgspec.json.encode(schema)) > MAX_STRUCTURE_BYTES:
            raise RequestError(
                f"the schema of {tool.name} is over {MAX_STRUCTURE_BYTES} bytes, "
                "so it cannot be enforced",
                "tools",
            )
        if not calls.has_xml_arguments:
            return self._json(schema, is_lenient=not tool.is_strict)
        text = self.lazy(_ANY + END_PARAMETER.replace("\n", r"\n"))
        if not isinstance(properties := schema.get("properties"), dict):
            return f"({_regex('<parameter=[^<>]{1,128}>')} {_NEWLINE} {text} {_NEWLINE})*"
        parts = []
        for key, own in properties.items():
            value = self._xml_value(own, schema, tool.is_strict)
            ended = text if value is None else f"{value} {_literal(END_PARAMETER)}"
            opened = _literal(f"<parameter={key}>\n")
            is_optional = key not in _required(schema)
            parts.append(f"({opened} {ended} {_NEWLINE}){'?' * is_optional}")
        return " ".join(parts)

    def _xml_value(self, own: Any, whole: Mapping[str, Any], is_strict: bool) -> str | None:
        """None for any text."""
        if not is_bare_string(own):
            shared = {key: whole[key] for key in ("$defs", "definitions") if key in whole}
            return self._json({**shared, **own} if isinstance(own, dict) else {}, not is_strict)
        choices = own.get("enum", [own["const"]] if "const" in own else None)
        if isinstance(choices, list) and set(map(type, choices)) == {str}:
            return self.structure({"choice": choices})
        if is_strict and (bounds := own.keys() & {"pattern", "format", "minLength", "maxLength"}):
            raise RequestError(f"this model's tool calls cannot be held to {min(bounds)}", "tools")
        return None

    def _json(self, schema: Mapping[str, Any], is_lenient: bool = False) -> str:
        options = {**_JSON_OPTIONS, "lenient": is_lenient, "coerce_one_of": is_lenient}
        # Without it, a model that begins to escape "é" must finish it as a control character.
        # With it, an escaped key would evade its property's schema.
        if _HAS_ESCAPE_OPTION and schema == _ANY_OBJECT:
            options["json_allow_general_unicode_escapes"] = True
        return self._nested(json_schema={**schema, "x-guidance": options})

    def _nested(self, **grammar: Any) -> str:
        named = {"name": f"g{len(self._grammars)}", **grammar}
        return f"@{self._grammars.setdefault(json.dumps(grammar), named)['name']}"


def _closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """An object with no arguments but those that it lists, unless it says otherwise."""
    listed = parameters.get("properties")
    is_complete = isinstance(listed, dict) and all(key in listed for key in _required(parameters))
    is_complete &= parameters.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref"})
    return {**({"additionalProperties": False} if is_complete else {}), **parameters, **_ANY_OBJECT}


def _required(schema: Mapping[str, Any]) -> list[str]:
    listed = schema.get("required")
    return list(map(str, listed)) if isinstance(listed, list) else []


def _regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, '')}/" if pattern else ""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
