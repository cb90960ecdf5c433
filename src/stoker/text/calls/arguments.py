"""Readers of one call's arguments. Each turns text, split anywhere, into pieces of JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from stoker.text.calls.formats import GEMMA_QUOTE
from stoker.text.stop_strings import partial_match_start

END_PARAMETER = "\n</parameter>"

_JSON_SIGNS = re.compile(r'[{}"\\]')
_NEXT_PARAMETER = re.compile(r"<parameter=([^>]*)>\n|</function>")
_GEMMA_KEY_END = re.compile(r"[:}]|" + re.escape(GEMMA_QUOTE))
_GEMMA_SIGN = re.compile(r"[{}\[\],]|" + re.escape(GEMMA_QUOTE))


class JsonArguments:
    """Passes an object through, and finds its end."""

    def __init__(self) -> None:
        self.is_done = False
        self._depth = 0
        self._in_string = self._is_escaped = False

    def read(self, text: str) -> tuple[str, str]:
        """The JSON, and the text that is not used yet."""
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


class XmlArguments:
    """`<parameter=KEY>` and a value, which is a bare string unless the schema says otherwise."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.is_done = False
        self._schema = schema
        self._separator = "{"
        self._key: str | None = None  # of the value being read

    def read(self, text: str) -> tuple[str, str]:
        out = ""
        while not self.is_done:
            if self._key is None:
                if not (tag := _NEXT_PARAMETER.search(text)):
                    break
                self._key, text = tag[1], text[tag.end() :]
                out += self._begin_value() if self._key is not None else self._end()
                continue
            is_string = is_bare_string(self._property())
            value, found, rest = text.partition(END_PARAMETER)
            if found:
                out += _escaped(value) + '"' if is_string else _typed(value, self._property())
                self._key, text = None, rest
                continue
            safe = partial_match_start(text, END_PARAMETER) if is_string else 0
            return out + _escaped(text[:safe]), text[safe:]
        return out, text

    def _property(self) -> Any:
        properties = self._schema.get("properties")
        return properties.get(self._key) if isinstance(properties, dict) else None

    def _begin_value(self) -> str:
        separator, self._separator = self._separator, ", "
        quote = '"' if is_bare_string(self._property()) else ""
        return f"{separator}{json.dumps(self._key, ensure_ascii=False)}: {quote}"

    def _end(self) -> str:
        self.is_done = True
        return "{}" if self._separator == "{" else "}"


class GemmaArguments:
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
                out += json.dumps(word, ensure_ascii=False) if self._in_key else _typed(word, None)
            out += self._follow(sign[0])
        return out, text

    def _follow(self, sign: str) -> str:
        """Returns the sign as JSON has it."""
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


Arguments = JsonArguments | XmlArguments | GemmaArguments


def is_bare_string(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "string"


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _typed(value: str, schema: Any) -> str:
    """Templates write booleans and null as Python does."""
    text = {"True": "true", "False": "false", "None": "null"}.get(value.strip(), value.strip())
    try:
        parsed = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return json.dumps(value, ensure_ascii=False)
    kinds = _types(schema)
    is_only_text = "string" in kinds and kinds <= {"string", "null"}
    if is_only_text and not isinstance(parsed, str | None):
        return json.dumps(value, ensure_ascii=False)
    return text


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    own, options = schema.get("type", "any"), schema.get("anyOf")
    if isinstance(options, list):
        return set().union(*map(_types, options))
    return set(map(str, own if isinstance(own, list) else [own]))
