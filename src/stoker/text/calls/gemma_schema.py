"""Holds Gemma 4's arguments to a JSON schema.

They are not JSON, so llguidance cannot read the schema for us. Where a schema leaves a choice, the
rules may allow less than it does, but for a strict tool never more.
"""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import llguidance

from stoker.core.errors import RequestError
from stoker.text.calls.formats import GEMMA_QUOTE
from stoker.text.calls.rules import ANY_TEXT, Rules, literal, regex, required_keys

Schema = Mapping[str, Any]

_QUOTE = literal(GEMMA_QUOTE)
_NO_QUOTE = f"~{regex(ANY_TEXT + re.escape(GEMMA_QUOTE) + ANY_TEXT)}"
_COMMA, _COLON = regex(", ?"), regex(": ?")
_BARE_KEY = r"[^ \t\r\n:,{}\[\]<][^\r\n:,{}\[\]<]*"
_TYPES = ("object", "array", "string", "number", "boolean", "null")
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema"}
_UNENFORCED = {
    *("not", "if", "oneOf", "format", "uniqueItems", "contains", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "$dynamicRef"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_OBJECT_KEYWORDS = {"properties", "additionalProperties"}  # the second depends on the first
_MAX_EXPANDED_BYTES = 2**23  # choices within choices multiply
_BYTES_PER_VALUE = 64  # for the work that even an empty schema takes


class GemmaSchemas:
    """Adds rules for one request's tools, which share those that they have in common."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._known: dict[tuple[str, bool, int], str] = {}
        self._num_bytes = 0
        # Of the tool at hand:
        self._root: Schema = {}
        self._is_strict = False
        self._tool_number = 0

    def arguments(self, schema: Schema, is_strict: bool) -> str:
        self._root, self._is_strict = schema, is_strict
        self._tool_number += 1
        try:
            return self._value(schema)
        except RecursionError:
            raise RequestError("a tool's schema nests too deeply to be enforced", "tools") from None

    def _value(self, given: object) -> str:
        if given is False:
            self._pass_over("a schema that allows nothing")
        schema = _constraints(given)
        text = self._counted(schema)
        key = text, self._is_strict, self._tool_number if "$ref" in text else 0
        if key not in self._known:
            self._known[key] = self._rules.reserve()
            self._rules.define(self._known[key], " | ".join(self._cases(schema)))
        return self._known[key]

    def _counted(self, schema: Schema) -> str:
        """As text, whose size counts towards the limit."""
        text = json.dumps(schema)
        self._num_bytes += len(text) + _BYTES_PER_VALUE
        if self._num_bytes > _MAX_EXPANDED_BYTES:
            raise RequestError("the tools' schemas have too many cases to be enforced", "tools")
        return text

    def _cases(self, schema: dict[str, Any]) -> list[str]:
        for keyword in sorted(schema.keys() & _UNENFORCED):
            if schema[keyword] is not False or keyword != "uniqueItems":
                self._pass_over(keyword)
        if "$ref" in schema:
            target = self._resolve(schema.pop("$ref"))
            return [self._value(self._merge(schema, target))]
        if parts := _listed(schema.pop("allOf", None)):
            for part in parts:
                self._counted(schema := self._merge(schema, part))
            return [self._value(schema)]
        if options := _listed(schema.pop("anyOf", None)) or _listed(schema.pop("oneOf", None)):
            return [self._value(self._merge(schema, option)) for option in options]
        kinds = _listed(schema.get("type")) or [schema.get("type")]
        kinds = [kind for kind in kinds if kind in (*_TYPES, "integer")] or list(_TYPES)
        if values := [schema["const"]] if "const" in schema else _listed(schema.get("enum")):
            fitting = [value for value in values if _has_type(value, kinds)]
            return [self._constant(value) for value in fitting or values]
        return [self._typed(kind, schema) for kind in kinds]

    def _typed(self, kind: str, schema: Schema) -> str:
        match kind:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return self._string(schema)
            case "boolean":
                return '"true" | "false"'
            case "null":
                return '"null" | "None"'  # the first templates wrote Python's
        bounds = {key: schema[key] for key in _NUMBER_BOUNDS if key in schema}
        return self._rules.json({"type": kind, **bounds}, not self._is_strict)

    def _object(self, schema: Schema) -> str:
        listed = schema.get("properties")
        listed = listed if isinstance(listed, dict) else {}
        others, required = schema.get("additionalProperties", not listed), required_keys(schema)
        properties = dict.fromkeys(required, schema.get("additionalProperties")) | listed
        # Built from the end: what can come first, and what can follow another property.
        first = rest = ""
        if others is not False:
            other = self._rules.rule(
                f"{self._other_key(properties)} {_COLON} {self._value(others)}"
            )
            rest = self._rules.rule(f"({_COMMA} {other})*")
            first = self._rules.rule(f"{other} {rest}")
        # The template sorts them, so that is the order in which the model writes them.
        for key in sorted(properties, key=str.lower, reverse=True):
            is_optional = key not in required
            if properties[key] is False and is_optional:
                continue
            pair = self._rules.rule(f"{_key(key)} {_COLON} {self._value(properties[key])}")
            first = self._rules.rule(f"{pair} {rest}" + f" | {first}" * bool(is_optional and first))
            rest = self._rules.rule(f"({_COMMA} {pair}){'?' * is_optional} {rest}")
        return f'"{{" {first}{"?" * bool(first and not required)} "}}"'

    def _other_key(self, properties: Schema) -> str:
        if not properties:
            return f"({regex(_BARE_KEY)} | {self._string({})})"
        listed = " | ".join(map(literal, properties))
        return self._rules.terminal(f"{regex(_BARE_KEY)} & ~({listed})")

    def _array(self, schema: Schema) -> str:
        least, most = _count(schema, "minItems") or 0, _count(schema, "maxItems")
        given = schema.get("items")
        if prefix := _listed(schema.get("prefixItems")) or _listed(given):
            if least > len(prefix):
                self._pass_over("minItems beside prefixItems")
            return f'"[" {f" {_COMMA} ".join(map(self._value, prefix[:most]))} "]"'
        if given is False or most == 0:
            return '"[" "]"'
        item = self._value(given)
        times = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({_COMMA} {item}){times}"
        return f'"[" ({item} {more}){"?" * (not least)} "]"'

    def _string(self, schema: Schema) -> str:
        least, most = _count(schema, "minLength") or 0, _count(schema, "maxLength")
        conditions = [regex(f"(?s:.{{{least},{'' if most is None else most}}})"), _NO_QUOTE]
        if isinstance(pattern := schema.get("pattern"), str):
            if whole := _as_whole_match(pattern):
                conditions.append(f"/{llguidance.regex_to_lark(whole, 'dw')}/")
            else:
                self._pass_over("a pattern with ^ or $ inside it")
        return self._rules.terminal(f"{_QUOTE} ({' & '.join(conditions)}) {_QUOTE}")

    def _constant(self, value: object) -> str:
        if isinstance(value, dict):
            keys = sorted(value, key=str.lower)
            pairs = (f"{_key(key)} {_COLON} {self._constant(value[key])}" for key in keys)
            return f'"{{" {f" {_COMMA} ".join(pairs)} "}}"'
        if isinstance(value, list):
            return f'"[" {f" {_COMMA} ".join(map(self._constant, value))} "]"'
        return _quoted(value) if isinstance(value, str) else literal(json.dumps(value))

    def _resolve(self, reference: object) -> object:
        target: Any = self._root
        try:
            base, *path = unquote(str(reference)).split("/")
            for step in (each.replace("~1", "/").replace("~0", "~") for each in path):
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            base = ""
        if base != "#":
            raise RequestError(f"a tool's schema refers to {reference!r}, which it lacks", "tools")
        return target

    def _merge(self, outer: Schema, given: object) -> dict[str, Any]:
        """Where they disagree the inner one wins, but properties and `required` add up."""
        inner = _constraints(given)
        merged = {**outer, **inner}
        if outer.keys() & _OBJECT_KEYWORDS and inner.keys() & _OBJECT_KEYWORDS:
            self._pass_over("properties in two parts of a schema")
        for key in outer.keys() & inner.keys():
            if key == "required":
                merged[key] = sorted({*required_keys(outer), *required_keys(inner)})
            elif isinstance(outer[key], dict) and isinstance(inner[key], dict):
                self._pass_over(f"two values of {key}")
                merged[key] = outer[key] | inner[key]
            elif outer[key] != inner[key]:
                self._pass_over(f"two values of {key}")
        return merged

    def _pass_over(self, what: str) -> None:
        if self._is_strict:
            raise RequestError(f"this model's tool calls cannot be held to {what}", "tools")


def _constraints(schema: object) -> dict[str, Any]:
    pairs = schema.items() if isinstance(schema, Mapping) else ()
    return {key: value for key, value in pairs if key not in _ANNOTATIONS}


def _listed(given: object) -> list[Any]:
    return given if isinstance(given, list) else []


def _count(schema: Schema, keyword: str) -> int | None:
    given = schema.get(keyword)
    return int(given) if isinstance(given, int | float) and 0 <= given < 2**32 else None


def _has_type(value: object, kinds: list[str]) -> bool:
    names = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    own = names.get(type(value), "number")
    return own in kinds or (type(value) is int and "integer" in kinds)


def _key(key: str) -> str:
    return literal(key) if re.fullmatch(_BARE_KEY, key) else _quoted(key)


def _quoted(text: str) -> str:
    if GEMMA_QUOTE in text:
        raise RequestError(f"this model cannot write {GEMMA_QUOTE} inside a string", "tools")
    return literal(GEMMA_QUOTE + text + GEMMA_QUOTE)


def _as_whole_match(pattern: str) -> str | None:
    """A schema's pattern may match anywhere, unless it is anchored."""
    bare = re.sub(r"\\.|\[\^?(?:\\.|[^\]\\])*\]?", "x", pattern, flags=re.DOTALL)
    at_start, at_end = bare.startswith("^"), bare.endswith("$")
    if bare.count("^") > at_start or bare.count("$") > at_end:
        return None
    inner = pattern[at_start : len(pattern) - at_end]
    return f"{ANY_TEXT * (not at_start)}(?:{inner}){ANY_TEXT * (not at_end)}"
