"""Grammars for tool arguments that are not JSON: Gemma 4's, Python's, and Qwen's and GLM's XML."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from stoker.text.structured_outputs.json_schema.grammar import COLON, COMMA, JsonGrammar
from stoker.text.structured_outputs.json_schema.limits import (
    Deadline,
    OutOfTimeError,
    UnenforceableError,
)
from stoker.text.structured_outputs.json_schema.reader import SchemaReader
from stoker.text.structured_outputs.json_schema.rules import (
    ANY_TEXT,
    Rules,
    any_of,
    is_terminal,
    literal,
    regex,
)
from stoker.text.structured_outputs.json_schema.strings import SHORT_ESCAPES, JsonText, RawText
from stoker.text.structured_outputs.json_schema.variants import (
    Arrays,
    Constants,
    Node,
    Numbers,
    Objects,
    Scalar,
    Strings,
    Variant,
    values_of,
)
from stoker.text.tool_parsers.formats import END_ARG_VALUE, END_PARAMETER, GEMMA_QUOTE

_BARE_KEY = r"[^ \t\r\n:,{}\[\]<][^\r\n:,{}\[\]<]*"
_XML_KEY = "[^<>]{1,128}"
_NEXT_TAG = regex(r"(?:\n[ \n]{0,8}| ?)<")  # from one tag's end into the next
_ANY_KEYWORD = "[A-Za-z0-9_.$@-]{1,128}"
_NUMBER = "-?[0-9][0-9.eE+-]*"
_LOOKS = {
    Constants: f"{_NUMBER}|[Tt]rue|[Ff]alse|null|None",
    Numbers: _NUMBER,
    Arrays: r"\[.*\]",
    Objects: r"\{.*\}",
}
_MAX_SCHEMA_SECONDS = 0.1  # it runs between the engine's steps


def _lacking(text: str) -> str:
    return f"~{regex(ANY_TEXT + re.escape(text) + ANY_TEXT)}"


class GemmaGrammar(JsonGrammar):
    """Like JSON, but keys are bare, and strings lie between two `<|"|>` with nothing escaped."""

    quote = literal(GEMMA_QUOTE)
    text_type = RawText

    def _constant(self, value: Scalar) -> str:
        if isinstance(value, str) and GEMMA_QUOTE in value:
            raise UnenforceableError(f"this model cannot write {GEMMA_QUOTE} inside a string")
        # The first templates wrote Python's null.
        return '("null" | "None")' if value is None else super()._constant(value)

    def _string(self, variant: Strings, *, is_key: bool = False) -> str:
        body = f"({self._text.body(variant)} & {_lacking(GEMMA_QUOTE)})"
        return self._rules.terminal(f"{self.quote} {body} {self.quote}")

    def _keys(self, variant: Objects) -> Iterable[str]:
        """The template sorts them, so that is the order in which the model writes them."""
        return sorted(super()._keys(variant), key=str.lower)

    def _extras(self, variant: Objects) -> list[tuple[Strings, Node]]:
        """Keys that a schema does not ask for are left out, as a tool would not expect them."""
        keywords = ("additionalProperties", "patternProperties", "minProperties")
        is_open = any(values_of(variant.parts, each) for each in keywords)
        return (
            super()._extras(variant)
            if is_open or not any(values_of(variant.parts, "properties"))
            else []
        )

    def _pair(self, key: str | Strings, node: Node) -> str:
        if isinstance(key, Strings):
            name = f"({regex(_BARE_KEY)} & {self._text.body(key)}) | {self._string(key)}"
        else:
            name = literal(key) if re.fullmatch(_BARE_KEY, key) else self._constant(key)
        return f"{self._rules.terminal(name)} {COLON} {self._value(node)}"


class _DoubleQuoted(JsonText):
    short_escapes = SHORT_ESCAPES | {"'": "'"}
    only_escaped = ((0x22, 0x22), (0x5C, 0x5C))


class _SingleQuoted(_DoubleQuoted):
    only_escaped = ((0x27, 0x27), (0x5C, 0x5C))


class PythonGrammar(JsonGrammar):
    """Keyword arguments and the closing parenthesis. Values are Python's literals or JSON's."""

    text_type = _DoubleQuoted

    def __init__(self, rules: Rules, reader: SchemaReader) -> None:
        super().__init__(rules, reader)
        self._texts = {'"': self._text, "'": _SingleQuoted(rules, reader.parse, reader.deadline)}
        self._raw = RawText(rules, reader.parse, reader.deadline)
        self._is_top = False

    def _root(self, node: Node) -> str:
        roots = (each for each in self._reader.variants(node) if isinstance(each, Objects))
        self._is_top = True
        options = [f'{self._members(each, COMMA)} ")"' for each in roots]
        self._is_top = False
        return self._rules.rule(any_of(options))

    def _pair(self, key: str | Strings, node: Node) -> str:
        if not self._is_top:
            return super()._pair(key, node)
        if isinstance(key, Strings):
            name = f"({regex(_ANY_KEYWORD)} & {self._raw.body(key)})"
        elif re.fullmatch("[^ =)][^=)]*", key):
            name = literal(key)
        else:
            raise UnenforceableError(f"this model cannot write the parameter {key!r:.40}")
        keyword = self._rules.terminal(f'{name} "="')
        return f"{keyword} {self._value(node)}"

    def _constant(self, value: Scalar) -> str:
        if isinstance(value, str):
            return self._quoted(lambda text: text.constant(value))
        return any_of([super()._constant(value), literal(repr(value))])

    def _string(self, variant: Strings, *, is_key: bool = False) -> str:
        if variant != Strings():
            body = self._quoted(lambda text: text.body(variant, is_key=is_key))
        else:  # with the stray backslashes and apostrophes that `PythonParser` takes
            body = any_of(regex(rf"{q}(?s:[^{q}\\]|\\.|{q}[A-Za-z])*{q}") for q in self._texts)
        return self._rules.terminal(body)

    def _quoted(self, body: Callable[[RawText], str]) -> str:
        quoted = (f"{literal(q)} {body(text)} {literal(q)}" for q, text in self._texts.items())
        return any_of(quoted)


class XmlGrammar(JsonGrammar):
    """`<parameter=KEY>` and a value, which is JSON unless it is a string. It ends `</function>`."""

    # The tags that follow `_NEXT_TAG` lack its "<".
    before_key, after_key, end_call = '"parameter="', '">"', '"/function>"'
    end_value = END_PARAMETER
    padding = literal("\n")  # on both sides of a value
    barred_in_keys = ">"

    def __init__(self, rules: Rules, reader: SchemaReader) -> None:
        super().__init__(rules, reader)
        self._raw = RawText(rules, reader.parse, reader.deadline)
        self._roots: list[Variant] = []  # as the parser sees them
        self._is_top = False

    def _root(self, node: Node) -> str:
        self._roots = self._reader.lenient.variants(node)
        roots = (each for each in self._reader.variants(node) if isinstance(each, Objects))
        self._is_top = True
        options = [f"{self._members(each, '')} {self.end_call}" for each in roots]
        self._is_top = False
        return self._rules.rule(f"{_NEXT_TAG} {any_of(options)}")

    def _pair(self, key: str | Strings, node: Node) -> str:
        if not self._is_top:
            return super()._pair(key, node)
        variants = rivals = self._reader.variants(node)
        if isinstance(key, Strings):
            name = f"({regex(_XML_KEY)} & {self._raw.body(key)})"
        elif barred := set(key) & set(self.barred_in_keys):
            raise UnenforceableError(
                f"this model cannot write {min(barred)} in the name of a parameter"
            )
        else:
            name, rivals = literal(key), _member_variants(self._reader.lenient, self._roots, key)
        opening = self._rules.terminal(f"{self.before_key} {name} {self.after_key}")
        if Strings() in variants and (not self._reader.is_strict or not self._reader.key(node)):
            return f"{opening} {self._any_text()}"
        others = _misreadings(rivals, variants) if self._reader.is_strict else []
        return f"{opening} {any_of(self._parameter(each, others) for each in variants)}"

    def _any_text(self) -> str:
        """Up to the first of `formats.VALUE_ENDS`, and into the next tag."""
        at_line = self._rules.lazy(rf"{ANY_TEXT}(?:\n{END_PARAMETER}|{END_PARAMETER}\n)")
        inline = self._rules.lazy(f"{ANY_TEXT}{END_PARAMETER} ?<")
        gap = regex(r"[ \n]{0,9}<")
        return f"({at_line} {gap} | {inline})"

    def _parameter(self, variant: Variant, others: list[str]) -> str:
        """A parameter's value and closing tag. `others` are further conditions on a string."""
        padding, end = self.padding, literal(self.end_value)
        if isinstance(variant, Strings):
            if variant == Strings() and not others:
                return self._any_text()
            conditions = " & ".join([self._raw.body(variant), _lacking(self.end_value), *others])
            value = f"{padding} ({conditions}) {padding} {end}"
            return f"{self._rules.terminal(value)} {_NEXT_TAG}"
        if isinstance(variant, Constants):
            value = self._rules.terminal(any_of(map(self._bare, variant.values)))
        else:
            self._is_top = False
            value, self._is_top = self._variant(variant), True
        gap = padding and f"{padding}?"
        if is_terminal(value):  # in one piece, or a string that begins alike would shut it out
            return f"{self._rules.terminal(f'{gap} {value} {gap} {end}')} {_NEXT_TAG}"
        return f"{gap} {value} {self._rules.terminal(f'{gap} {end}')} {_NEXT_TAG}"

    def _bare(self, value: Scalar) -> str:
        if not isinstance(value, str):  # templates write booleans and null as Python does
            return any_of([self._constant(value), literal(repr(value))])
        if self.end_value in value or (self.padding and value != value.strip("\n")):
            raise UnenforceableError(f"this model cannot write the value {value!r:.40}")
        return literal(value)


class GlmGrammar(XmlGrammar):
    """`<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`. It ends `</tool_call>`."""

    before_key, after_key = '"arg_key>"', regex(r"</arg_key>\n?<arg_value>")
    end_call, end_value = '"/tool_call>"', END_ARG_VALUE
    padding = ""
    barred_in_keys = "<>"

    def _any_text(self) -> str:
        return f"{self._rules.lazy(ANY_TEXT + END_ARG_VALUE)} {_NEXT_TAG}"


def _misreadings(rivals: list[Variant], allowed: list[Variant]) -> list[str]:
    """Conditions that keep the parser from taking a string for a value that is not allowed.

    The parser prefers any of `rivals` that the text reads as, and looks inside no array or object.
    """
    risky = {
        type(each) for each in rivals if isinstance(each, Arrays | Objects) or each not in allowed
    }
    return ["~" + regex(rf"(?s)\s*(?:{look})\s*") for kind, look in _LOOKS.items() if kind in risky]


def _member_variants(reader: SchemaReader, roots: Iterable[Variant], key: str) -> list[Variant]:
    objects = (each for each in roots if isinstance(each, Objects))
    return [
        variant for each in objects for variant in reader.variants(reader.member(each.parts, key))
    ]


def parameter_variants(schema: Mapping[str, Any], key: str) -> list[Variant]:
    """What a parameter may be. Empty if the schema does not say."""
    reader = SchemaReader(schema, False, Deadline(_MAX_SCHEMA_SECONDS), None)
    with suppress(OutOfTimeError, UnenforceableError, RecursionError):
        roots = [each for each in reader.variants((schema,)) if isinstance(each, Objects)]
        typed = [each for each in roots if reader.key(reader.member(each.parts, key))]
        return _member_variants(reader, typed, key)
    return []
