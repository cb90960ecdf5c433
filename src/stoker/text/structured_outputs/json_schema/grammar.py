"""Writes a schema's variants as Lark rules: for JSON, and as the base of the other syntaxes."""

import json
from collections.abc import Iterable
from functools import cache

from stoker.text.structured_outputs.json_schema.limits import UnenforceableError
from stoker.text.structured_outputs.json_schema.numbers import number_rule
from stoker.text.structured_outputs.json_schema.reader import SchemaReader
from stoker.text.structured_outputs.json_schema.rules import Rules, any_of, literal, regex, repeat
from stoker.text.structured_outputs.json_schema.strings import JsonText, RawText
from stoker.text.structured_outputs.json_schema.variants import (
    Arrays,
    Constants,
    Node,
    Numbers,
    Objects,
    Scalar,
    Strings,
    Variant,
    by_json_value,
    kind_of,
)

# One space at most, since a model that is given the choice can go on with whitespace for ever.
COMMA, COLON = regex(", ?"), regex(": ?")
_MAX_UNORDERED = 8  # a set of more values than this is written in their order: 2**n rules otherwise


class JsonGrammar:
    """Writes one schema. Each method returns a Lark expression, or the name of a rule."""

    quote = literal('"')
    comma = COMMA
    line_break = ""  # what may follow an opening bracket, or precede a closing one
    text_type: type[RawText] = JsonText

    def __init__(self, rules: Rules, reader: SchemaReader) -> None:
        self._rules, self._reader = rules, reader
        self._text = self.text_type(rules, reader.parse, reader.deadline)
        self._names: dict[tuple[int, ...], str] = {}
        self._pending: list[tuple[str, Node]] = []  # schemas can nest too deeply for recursion

    def start(self, node: Node) -> str:
        if not self._reader.is_possible(node):
            raise UnenforceableError("no value can be found that satisfies it")
        start = self._root(node)
        while self._pending:
            name, node = self._pending.pop()
            self._rules.define(name, any_of(map(self._variant, self._reader.variants(node))))
        return start

    def _root(self, node: Node) -> str:
        return self._value(node)

    def _value(self, node: Node) -> str:
        if (key := self._reader.key(node)) not in self._names:
            self._names[key] = self._rules.reserve()
            self._pending.append((self._names[key], node))
        return self._names[key]

    def _variant(self, variant: Variant) -> str:
        self._reader.deadline.check()
        match variant:
            case Constants(values):
                return self._rules.terminal(any_of(map(self._constant, values)))
            case Numbers():
                return number_rule(self._rules, variant)
            case Strings():
                return self._string(variant)
            case Arrays():
                return f'"[" {self.line_break} {self._items(variant)} {self.line_break} "]"'
        members = self._members(variant, self.comma)
        return f'"{{" {self.line_break} {members} {self.line_break} "}}"'

    def _constant(self, value: Scalar) -> str:
        if isinstance(value, str):
            return f"{self.quote} {self._text.constant(value)} {self.quote}"
        if isinstance(value, float) and kind_of(value) == "integer":
            return any_of([literal(json.dumps(value)), literal(str(int(value)))])
        return literal(json.dumps(value))

    def _string(self, variant: Strings, *, is_key: bool = False) -> str:
        body = self._text.body(variant, is_key=is_key)
        return self._rules.terminal(f"{self.quote} {body} {self.quote}")

    def _items(self, variant: Arrays) -> str:
        nodes = (*variant.prefix, variant.item)
        most = next(
            (at for at, node in enumerate(nodes) if not self._reader.is_possible(node)), None
        )
        most = min((each for each in (most, variant.most) if each is not None), default=None)
        if most == 0:
            return ""
        if variant.is_unique and most != 1:
            with self._reader.ignoring_if_lenient():
                return self._set(variant, most)
        firsts = (variant.prefix or nodes)[:most]
        rest, more = "", None if most is None else most - len(firsts)
        if more != 0:
            rest = repeat(
                f"{self.comma} {self._value(variant.item)}",
                max(variant.least - len(firsts), 0),
                more,
            )
        for at, node in reversed(list(enumerate(firsts))):
            rest = self._rules.rule(f"{self.comma * bool(at)} {self._value(node)} {rest}")
            rest += "?" * (at >= variant.least)
        return rest

    def _set(self, variant: Arrays, most: int | None) -> str:
        options = self._reader.variants(variant.item)
        listed = [each.values for each in options if isinstance(each, Constants)]
        if variant.prefix or len(listed) < len(options):
            raise UnenforceableError("uniqueItems is supported only where the items are an enum")
        values = by_json_value(value for each in listed for value in each).values()
        items = [self._rules.terminal(self._constant(value)) for value in values]
        if variant.least > len(items):
            raise UnenforceableError("uniqueItems leaves fewer items than minItems")
        if len(items) > _MAX_UNORDERED:
            entries = [(each, False) for each in items]
            return self._in_order(entries, "", variant.least, most, self.comma)

        @cache
        def after(used: frozenset[str]) -> str:
            if len(used) in (most, len(items)):
                return ""
            ways = any_of(f"{each} {after(used | {each})}" for each in items if each not in used)
            is_enough = len(used) >= variant.least
            return self._rules.rule(f"{self.comma * bool(used)} {ways}") + "?" * is_enough

        return after(frozenset())

    def _members(self, variant: Objects, comma: str) -> str:
        nodes = ((key, self._reader.member(variant.parts, key)) for key in self._keys(variant))
        required = set(variant.required)
        pairs = [
            (self._pair(key, node), key in required)
            for key, node in nodes
            if self._reader.is_possible(node)
        ]
        extras = [self._pair(keys, node) for keys, node in self._extras(variant)]
        extra = self._rules.rule(any_of(extras)) if extras else ""
        return self._in_order(pairs, extra, variant.least, variant.most, comma)

    def _keys(self, variant: Objects) -> Iterable[str]:
        return self._reader.named_keys(variant)

    def _extras(self, variant: Objects) -> list[tuple[Strings, Node]]:
        return self._reader.extras(variant)

    def _pair(self, key: str | Strings, node: Node) -> str:
        if isinstance(key, str):
            return f"{self._rules.terminal(self._constant(key))} {COLON} {self._value(node)}"
        return f"{self._string(key, is_key=bool(key.excluded))} {COLON} {self._value(node)}"

    def _in_order(
        self, entries: list[tuple[str, bool]], extra: str, least: int, most: int | None, comma: str
    ) -> str:
        """The entries, each required or not, and then any extra ones: `least` to `most` in all."""
        if most is not None and not extra and most >= len(entries):
            most = None
        top = min(least if most is None else most, len(entries))  # counts above it are all alike
        # Built from the end. By how many are written: a rule for one or more of the rest.
        remaining: dict[int, str] = {}
        for count in range(top + 1):
            if extra and count != most:
                more = None if most is None else most - count - 1
                others = repeat(f"{comma} {extra}", max(least - count - 1, 0), more)
                remaining[count] = self._rules.rule(f"{extra} {others}")
        may_end = True
        for at, (entry, is_required) in reversed(list(enumerate(entries))):
            earlier = {}
            for count in range(min(top, at) + 1):
                self._reader.deadline.check()
                ways, rest = [], remaining.get(min(count + 1, top))
                is_enough = may_end and count + 1 >= least
                if count != most and (rest or is_enough):
                    ways.append(f"{entry} ({comma} {rest}){'?' * is_enough}" if rest else entry)
                if not is_required and count in remaining:
                    ways.append(remaining[count])
                if ways:
                    earlier[count] = self._rules.rule(" | ".join(ways))
            remaining, may_end = earlier, may_end and not is_required
        if 0 not in remaining and (least or not may_end):
            raise UnenforceableError("an object cannot have as many properties as it must")
        return remaining[0] + "?" * (may_end and not least) if 0 in remaining else ""


class IndentedJsonGrammar(JsonGrammar):
    """Allows line breaks, for objects with free keys: a model denied one writes a wrong key."""

    line_break = regex(r"\n[ \t]{0,32}") + "?"
    comma = f"{COMMA} {line_break}"
