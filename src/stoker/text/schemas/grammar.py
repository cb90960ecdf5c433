"""Writes a schema's shapes as rules: for JSON, and as the base of the other syntaxes."""

import json
from collections.abc import Iterable
from functools import cache

from stoker.text.schemas.limits import UnenforceableError
from stoker.text.schemas.numbers import number_rule
from stoker.text.schemas.reader import Reader
from stoker.text.schemas.rules import Rules, any_of, literal, regex, repeat
from stoker.text.schemas.shapes import (
    Arrays,
    Constants,
    Node,
    Numbers,
    Objects,
    Scalar,
    Shape,
    Strings,
    by_identity,
    kind_of,
)
from stoker.text.schemas.strings import JsonText, RawText

# One space at most, since a model that is given the choice can go on with whitespace for ever.
COMMA, COLON = regex(", ?"), regex(": ?")
_MAX_UNORDERED = 8  # a set of more values than this is written in their order: 2**n rules otherwise


class JsonGrammar:
    """For one schema. Each method returns the body of a rule, or a name."""

    quote = literal('"')
    comma = COMMA
    line_break = ""  # what may follow an opening bracket, or precede a closing one
    text_type: type[RawText] = JsonText

    def __init__(self, rules: Rules, reader: Reader) -> None:
        self._rules, self._reader = rules, reader
        self._text = self.text_type(rules, reader.parse, reader.deadline)
        self._names: dict[tuple[int, ...], str] = {}
        self._pending: list[tuple[str, Node]] = []  # a list, since schemas nest deeper than calls

    def start(self, node: Node) -> str:
        if not self._reader.is_possible(node):
            raise UnenforceableError("no value can be found that satisfies it")
        start = self._root(node)
        while self._pending:
            name, node = self._pending.pop()
            self._rules.define(name, any_of(map(self._shape, self._reader.shapes(node))))
        return start

    def _root(self, node: Node) -> str:
        return self._value(node)

    def _value(self, node: Node) -> str:
        if (key := self._reader.key(node)) not in self._names:
            self._names[key] = self._rules.reserve()
            self._pending.append((self._names[key], node))
        return self._names[key]

    def _shape(self, shape: Shape) -> str:
        self._reader.deadline.check()
        match shape:
            case Constants(values):
                return self._rules.terminal(any_of(map(self._constant, values)))
            case Numbers():
                return number_rule(self._rules, shape)
            case Strings():
                return self._string(shape)
            case Arrays():
                return f'"[" {self.line_break} {self._items(shape)} {self.line_break} "]"'
        members = self._members(shape, self.comma)
        return f'"{{" {self.line_break} {members} {self.line_break} "}}"'

    def _constant(self, value: Scalar) -> str:
        if isinstance(value, str):
            return f"{self.quote} {self._text.constant(value)} {self.quote}"
        if isinstance(value, float) and kind_of(value) == "integer":
            return any_of([literal(json.dumps(value)), literal(str(int(value)))])
        return literal(json.dumps(value))

    def _string(self, shape: Strings, *, is_key: bool = False) -> str:
        body = self._text.body(shape, is_key=is_key)
        return self._rules.terminal(f"{self.quote} {body} {self.quote}")

    def _items(self, shape: Arrays) -> str:
        nodes = (*shape.prefix, shape.item)
        most = next(
            (at for at, node in enumerate(nodes) if not self._reader.is_possible(node)), None
        )
        most = min((each for each in (most, shape.most) if each is not None), default=None)
        if most == 0:
            return ""
        if shape.is_unique and most != 1:
            with self._reader.passing_over():
                return self._set(shape, most)
        firsts = (shape.prefix or nodes)[:most]
        rest, more = "", None if most is None else most - len(firsts)
        if more != 0:
            rest = repeat(
                f"{self.comma} {self._value(shape.item)}", max(shape.least - len(firsts), 0), more
            )
        for at, node in reversed(list(enumerate(firsts))):
            rest = self._rules.rule(f"{self.comma * bool(at)} {self._value(node)} {rest}")
            rest += "?" * (at >= shape.least)
        return rest

    def _set(self, shape: Arrays, most: int | None) -> str:
        options = self._reader.shapes(shape.item)
        listed = [each.values for each in options if isinstance(each, Constants)]
        if shape.prefix or len(listed) < len(options):
            raise UnenforceableError("uniqueItems is supported only where the items are an enum")
        values = by_identity(value for each in listed for value in each).values()
        items = [self._rules.terminal(self._constant(value)) for value in values]
        if shape.least > len(items):
            raise UnenforceableError("uniqueItems leaves fewer items than minItems")
        if len(items) > _MAX_UNORDERED:
            entries = [(each, False) for each in items]
            return self._in_order(entries, "", shape.least, most, self.comma)

        @cache
        def after(used: frozenset[str]) -> str:
            if len(used) in (most, len(items)):
                return ""
            ways = any_of(f"{each} {after(used | {each})}" for each in items if each not in used)
            return self._rules.rule(f"{self.comma * bool(used)} {ways}") + "?" * (
                len(used) >= shape.least
            )

        return after(frozenset())

    def _members(self, shape: Objects, comma: str) -> str:
        nodes = ((key, self._reader.member(shape.parts, key)) for key in self._keys(shape))
        required = set(shape.required)
        pairs = [
            (self._pair(key, node), key in required)
            for key, node in nodes
            if self._reader.is_possible(node)
        ]
        extras = [self._pair(keys, node) for keys, node in self._extras(shape)]
        extra = self._rules.rule(any_of(extras)) if extras else ""
        return self._in_order(pairs, extra, shape.least, shape.most, comma)

    def _keys(self, shape: Objects) -> Iterable[str]:
        return self._reader.named_keys(shape)

    def _extras(self, shape: Objects) -> list[tuple[Strings, Node]]:
        return self._reader.extras(shape)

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
    """Where no key is dictated: a model that is denied its newline writes a wrong one."""

    line_break = regex(r"\n[ \t]{0,32}") + "?"
    comma = f"{COMMA} {line_break}"
