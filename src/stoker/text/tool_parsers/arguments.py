"""Streaming parsers of a tool call's arguments. Each turns text, split anywhere, into JSON."""

import json
import math
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.text.stop_strings import partial_match_start
from stoker.text.structured_outputs.json_schema.variants import (
    Arrays,
    Constants,
    Numbers,
    Objects,
    Strings,
    Variant,
    by_json_value,
    kind_of,
)
from stoker.text.tool_parsers.argument_grammars import parameter_variants
from stoker.text.tool_parsers.formats import END_ARG_VALUE, GEMMA_QUOTE, VALUE_ENDS

_JSON_SIGNS = re.compile(r'[{}"\\]')
_GEMMA_KEY_END = re.compile(r"[:}]|" + re.escape(GEMMA_QUOTE))
_GEMMA_SIGN = re.compile(r"[{}\[\],]|" + re.escape(GEMMA_QUOTE))
_KEYWORD_END = re.compile(r"[=)]")
_PYTHON_SIGN = re.compile(r"""[{}\[\],:)"']""")
_QUOTE_OR_ESCAPE = re.compile(r"""["'\\]""")
_HEX = "[0-9A-Fa-f]"
_ESCAPE = re.compile(rf"""\\(?:["'\\bfnrt]|x{_HEX}{{2}}|(?:u|U000{_HEX}|U0010){_HEX}{{4}})""")
# Only the next character can show what these are.
_UNDECIDED = re.compile(rf"""["']|\\(?:x{_HEX}?|u{_HEX}{{0,3}}|U{_HEX}{{0,7}})?""")


class JsonParser:
    """Passes an object through, and finds its end."""

    def __init__(self) -> None:
        self.is_done = False
        self._depth = 0
        self._in_string = self._is_escaped = False

    def read(self, text: str) -> tuple[str, str]:
        """Returns the next piece of JSON, and the part of `text` to pass in again with more."""
        text = text if self._depth else text.lstrip()
        if not text:
            return "", ""
        at, self._is_escaped = int(self._is_escaped), False
        while sign := _JSON_SIGNS.search(text, at):
            at = sign.end()
            if sign[0] == "\\":
                at += 1
                self._is_escaped = at > len(text)
            elif sign[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if sign[0] == "{" else -1
                if not self._depth:
                    self.is_done = True
                    return text[:at], text[at:]
        return text, ""


class XmlParser:
    """`<parameter=KEY>` and a value, which is a bare string unless the schema says otherwise."""

    next_tag = re.compile(r"<parameter=([^>]*)>|</function>")  # a key as group 1, or the end
    value_ends: tuple[str, ...] = VALUE_ENDS
    padding = "\n"  # may come between the opening tag and the value

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.is_done = False
        self._value_end = re.compile("|".join(map(re.escape, self.value_ends)))
        self._schema = schema
        self._separator = "{"
        self._key: str | None = None  # of the value being read
        self._variants: list[Variant] = []  # that the schema allows for that value
        self._is_at_start = False

    def read(self, text: str) -> tuple[str, str]:
        out = ""
        while not self.is_done:
            if self._key is None:
                if not (tag := self.next_tag.search(text)):
                    break
                self._key, text = tag[1], text[tag.end() :]
                out += self._begin_value(self._key) if self._key is not None else self._end()
                continue
            is_string = _is_text(self._variants)
            if found := self._value_end.search(text):
                value, text = self._unwrapped(text[: found.start()]), text[found.start() :]
                out += _escaped(value) + '"' if is_string else _as_json(value, self._variants)
                self._key = None
                continue
            ends = self.value_ends
            safe = min(partial_match_start(text, end) for end in ends) if is_string else 0
            return out + _escaped(self._unwrapped(text[:safe])), text[safe:]
        return out, text

    def _unwrapped(self, piece: str) -> str:
        """A piece of a value, without the padding that follows the opening tag."""
        if piece and self._is_at_start:
            self._is_at_start = False
            return piece.removeprefix(self.padding)
        return piece

    def _begin_value(self, key: str) -> str:
        separator, self._separator = self._separator, ", "
        self._variants, self._is_at_start = parameter_variants(self._schema, key), True
        quote = '"' if _is_text(self._variants) else ""
        return f"{separator}{json.dumps(key, ensure_ascii=False)}: {quote}"

    def _end(self) -> str:
        self.is_done = True
        return "{}" if self._separator == "{" else "}"


class GlmParser(XmlParser):
    """`<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`, with values as in `XmlParser`."""

    next_tag = re.compile(r"<arg_key>([^<>]*)</arg_key>\n?<arg_value>|</tool_call>")
    value_ends = (END_ARG_VALUE,)
    padding = ""


class GemmaParser:
    """Like JSON, but keys are bare, and strings lie between two `<|"|>` with nothing escaped."""

    def __init__(self) -> None:
        self.is_done = False
        self._brackets: list[str] = []  # those that are open
        self._in_string = self._in_key = False

    def read(self, text: str) -> tuple[str, str]:
        out = ""
        while not self.is_done:
            if self._in_string:
                value, found, rest = text.partition(GEMMA_QUOTE)
                if not found:
                    safe = partial_match_start(text, GEMMA_QUOTE)
                    return out + _escaped(text[:safe]), text[safe:]
                out, text, self._in_string = f'{out}{_escaped(value)}"', rest, False
                continue
            if not (sign := (_GEMMA_KEY_END if self._in_key else _GEMMA_SIGN).search(text)):
                break
            word, text = text[: sign.start()].lstrip(" "), text[sign.end() :]
            if word:
                out += json.dumps(word, ensure_ascii=False) if self._in_key else _as_json(word, ())
            out += self._follow(sign[0])
        return out, text

    def _follow(self, sign: str) -> str:
        """Updates the state for one bracket, quote or separator, and returns it as JSON has it."""
        if sign == GEMMA_QUOTE:
            self._in_string = True
            return '"'
        if sign in "{[":
            self._brackets.append(sign)
        elif sign in "}]":
            del self._brackets[-1:]
            self.is_done = not self._brackets
        self._in_key = sign in "{," and self._brackets[-1:] == ["{"]
        return f"{sign} " if sign in ":," else sign


class PythonParser:
    """`KEY=VALUE, ...)`, with Python's literals or JSON's. It only respells: nothing is evaluated.

    As in Python, a backslash that begins no escape stands for itself. A quote before a letter is an
    apostrophe, since some templates teach their models to escape nothing.
    """

    def __init__(self) -> None:
        self.is_done = False
        self._separator = "{"
        self._depth = 0  # of brackets within a value
        self._in_keyword = True
        self._quote = ""  # that will end the string being read

    def read(self, text: str) -> tuple[str, str]:
        out = ""
        while not self.is_done:
            if self._quote:
                piece, text = self._read_string(text)
                out += piece
                if self._quote:
                    break
            elif sign := (_KEYWORD_END if self._in_keyword else _PYTHON_SIGN).search(text):
                word, text = text[: sign.start()].lstrip(" "), text[sign.end() :]
                if sign[0] == "=":
                    out += f'{self._separator}"{_escaped(word)}": '
                    self._separator, self._in_keyword = ", ", False
                else:
                    out += (word and _as_json(word, ())) + self._follow(sign[0])
            else:
                break
        return out, text

    def _follow(self, sign: str) -> str:
        """Updates the state for one bracket, quote or separator, and returns it as JSON has it."""
        if sign == ")":
            self.is_done = True
            return "{}" if self._separator == "{" else "}"
        if sign in "\"'":
            self._quote = sign
            return '"'
        if sign == "," and not self._depth:
            self._in_keyword = True
            return ""
        self._depth += (sign in "{[") - (sign in "}]")
        return f"{sign} " if sign in ":," else sign

    def _read_string(self, text: str) -> tuple[str, str]:
        out, at = "", 0
        while sign := _QUOTE_OR_ESCAPE.search(text, at):
            out, at = out + _escaped(text[at : sign.start()]), sign.end()
            if _UNDECIDED.fullmatch(text, sign.start()):
                return out, text[sign.start() :]
            if sign[0] == self._quote and text[at] not in string.ascii_letters:
                self._quote = ""
                return out + '"', text[at:]
            if escape := _ESCAPE.match(text, sign.start()):
                out, at = out + _as_json_escape(escape[0]), escape.end()
            else:
                out += _escaped(sign[0])
        return out + _escaped(text[at:]), ""


ArgumentsParser = JsonParser | XmlParser | GemmaParser | PythonParser


def _as_json_escape(escape: str) -> str:
    if escape[1] in "xU":
        return json.dumps(chr(int(escape[2:], 16)))[1:-1]
    return "'" if escape[1] == "'" else escape


def _is_text(variants: Sequence[Variant]) -> bool:
    """Whether a value can only be a string, so that it can be passed on as it comes."""
    return bool(variants) and all(
        isinstance(each, Strings)
        or (isinstance(each, Constants) and {*map(type, each.values)} == {str})
        for each in variants
    )


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _as_json(value: str, variants: Sequence[Variant]) -> str:
    """A bare value as JSON: a string if it does not parse, or if only a string fits the schema."""
    as_string = json.dumps(value, ensure_ascii=False)
    # Templates write booleans and null as Python does.
    text = {"True": "true", "False": "false", "None": "null"}.get(value.strip(), value.strip())
    try:
        parsed = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return as_string
    may_be_text = any(_fits(value, each) for each in variants)
    is_other = not isinstance(parsed, str) and any(_fits(parsed, each) for each in variants)
    return as_string if may_be_text and not is_other else text


def _fits(value: Any, variant: Variant) -> bool:
    kind = kind_of(value)
    if isinstance(variant, Constants):
        is_scalar = kind not in ("array", "object")
        return is_scalar and by_json_value([value]).keys() <= by_json_value(variant.values).keys()
    if isinstance(variant, Numbers):
        is_fraction = kind == "fraction" and math.isfinite(value) and not variant.is_integer
        return (kind == "integer" or is_fraction) and variant.admits(value)
    return kind == {Strings: "string", Arrays: "array", Objects: "object"}[type(variant)]
