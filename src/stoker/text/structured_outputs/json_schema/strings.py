"""Terminals for what lies between a string's quotes."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache

from stoker.text.structured_outputs.json_schema.limits import Deadline, UnenforceableError
from stoker.text.structured_outputs.json_schema.patterns import (
    ALL,
    Branch,
    Characters,
    Item,
    Lookahead,
    Pattern,
    Ranges,
    Repeat,
    without,
)
from stoker.text.structured_outputs.json_schema.rules import Rules, any_of, literal, repeat
from stoker.text.structured_outputs.json_schema.variants import Strings

_NOTHING = '""'
# By character, a pattern for what follows the backslash. JSON and Python share these.
SHORT_ESCAPES = {'"': '"', "\\": r"\\", **dict(zip("\b\f\n\r\t", "bfnrt", strict=True))}
# No writer of JSON escapes these. In keys and constants they must be raw, so that the grammar
# dictates whole tokens there, and so that a listed key cannot pass for another.
_PLAIN = ((32, 32), (45, 46), (48, 57), (65, 90), (95, 95), (97, 122))
_PLAIN_OR_NOT = re.compile(r"([ .0-9A-Z_a-z-]+)|(.)", re.DOTALL)
_FIRST_ASTRAL = 0x10000


class RawText:
    """Writes terminals for strings that have no escapes: each character stands for itself."""

    def __init__(self, rules: Rules, parse: Callable[[str], Pattern], deadline: Deadline) -> None:
        self._rules, self._deadline = rules, deadline
        self._characters = cache(lambda ranges: rules.terminal(self._character_pattern(ranges)))
        self._search = cache(lambda source: self._anywhere(parse(source), self._anything))
        self._anything = rules.terminal(f"{self._characters(ALL)}*")

    def constant(self, text: str) -> str:
        return literal(text)

    def body(self, variant: Strings, *, is_key: bool = False) -> str:
        conditions = [
            f"{'~' * (not is_found)}{self._search(each)}" for each, is_found in variant.patterns
        ]
        is_free = not any(is_found for _, is_found in variant.patterns)
        if is_free or is_key or variant.excluded or variant.least or variant.most is not None:
            one = self._plain_character() if is_key or variant.excluded else self._characters(ALL)
            conditions.insert(0, repeat(one, variant.least, variant.most))
        if variant.excluded:
            conditions.append(f"~{any_of(map(self.constant, variant.excluded))}")
        return self._rules.terminal(" & ".join(conditions))

    def _plain_character(self) -> str:
        """Any character, but only in the forms that `constant` allows for it."""
        return self._characters(ALL)

    def _character_pattern(self, ranges: Ranges) -> str:
        return f"/{_class(ranges)}/"

    def _anywhere(self, items: Pattern, rest: str) -> str:
        """A pattern may match at any place, but for those of its options that begin with ^."""
        match items:
            case ("^", *others):
                return self._followed(tuple(others), rest, at_start=True)
            case (Branch(options), *others) if any(map(_has_assertion, options)):
                after = self._followed(tuple(others), rest)
                return self._rules.terminal(any_of(self._anywhere(each, after) for each in options))
            case (Repeat(body, 0, 1), *others) if _has_assertion(body):
                return self._anywhere((Branch((body, ())), *others), rest)
        return self._rules.terminal(f"{self._anything} {self._followed(items, rest)}")

    def _followed(self, items: Pattern, rest: str, *, at_start: bool = False) -> str:
        """Built from the end, since an assertion is a condition on all that comes after it."""
        pieces = [rest]
        for at, item in reversed(list(enumerate(items))):
            self._deadline.check()
            if _has_assertion((item,)):
                after = self._rules.terminal(" ".join(reversed(pieces)))
                pieces = [self._asserted(item, after, at_start and not at)]
            else:
                pieces.append(self._piece(item))
        return self._rules.terminal(" ".join(reversed(pieces)))

    def _asserted(self, item: Item, rest: str, at_start: bool) -> str:
        match item:
            case "^" if at_start:
                return rest
            case "$":
                is_last = rest == self._rules.terminal(self._anything)
                return _NOTHING if is_last else f"({rest} & {_NOTHING})"
            case Lookahead(body, is_positive):
                ahead = self._followed(body, self._anything, at_start=at_start)
                return f"({rest} & {'~' * (not is_positive)}{ahead})"
            case Branch(options):
                return any_of(self._followed(each, rest, at_start=at_start) for each in options)
            case Repeat(body, 0 | 1 as least, 1):
                return self._asserted(Branch((body,) if least else (body, ())), rest, at_start)
        raise UnenforceableError("a pattern repeats an anchor or a look-ahead, or has ^ inside it")

    def _piece(self, item: Item) -> str:
        match item:
            case Characters(ranges):
                return self._characters(ranges)
            case Branch(options):
                return any_of(self._followed(each, _NOTHING) for each in options)
        assert isinstance(item, Repeat)
        return repeat(self._followed(item.body, _NOTHING), item.least, item.most)


class JsonText(RawText):
    """Writes terminals for JSON strings: each character is raw or escaped, as the model likes."""

    short_escapes: Mapping[str, str] = SHORT_ESCAPES | {"/": "\\/"}
    only_escaped: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))

    def constant(self, text: str) -> str:
        self._deadline.check()
        pieces = (
            json.dumps(plain) if plain else self._characters(((ord(other), ord(other)),))
            for plain, other in _PLAIN_OR_NOT.findall(text)
        )
        return " ".join(pieces) or _NOTHING

    def _plain_character(self) -> str:
        return self._rules.terminal(
            f"/{_class(_PLAIN)}/ | {self._characters(without(ALL, _PLAIN))}"
        )

    def _character_pattern(self, ranges: Ranges) -> str:
        self._deadline.check()
        options = [_class(without(ranges, self.only_escaped))]
        options += (
            rf"\\{letter}"
            for each, letter in self.short_escapes.items()
            if any(low <= ord(each) <= high for low, high in ranges)
        )
        if escapes := [each for low, high in ranges for each in _escapes(low, high)]:
            options.append(rf"\\u(?:{'|'.join(escapes)})")
        return f"/{'|'.join(options)}/"


def _has_assertion(items: Pattern) -> bool:
    return any(
        isinstance(item, str | Lookahead)
        or (isinstance(item, Branch) and any(map(_has_assertion, item.options)))
        or (isinstance(item, Repeat) and _has_assertion(item.body))
        for item in items
    )


def _class(ranges: Ranges) -> str:
    listed = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
    return f"[{listed}]" if listed else r"[^\s\S]"


def _escapes(low: int, high: int) -> list[str]:
    r"""Patterns for what follows `\u`. Past the first plane, that is a pair of surrogates."""
    found = _spans(low, min(high, _FIRST_ASTRAL - 1), 16, 4)
    options = ["".join(_hex_digit(*span) for span in spans) for spans in found]
    for lead, trail in _spans(max(low - _FIRST_ASTRAL, 0), high - _FIRST_ASTRAL, 0x400, 2):
        leads = _escapes(0xD800 + lead[0], 0xD800 + lead[1])
        trails = _escapes(0xDC00 + trail[0], 0xDC00 + trail[1])
        options.append(rf"(?:{'|'.join(leads)})\\u(?:{'|'.join(trails)})")
    return options


def _spans(low: int, high: int, base: int, width: int) -> list[Ranges]:
    """Splits a range of numbers into runs, each of which has one range for each digit."""
    if low > high or not width:
        return [()] * (low <= high)
    unit = base ** (width - 1)
    first, last = -(-low // unit), (high + 1) // unit - 1  # leading digits with every ending
    found: list[Ranges] = [((first, last), *[(0, base - 1)] * (width - 1))] * (first <= last)
    for digit in sorted({low // unit, high // unit}):
        if not first <= digit <= last:
            start, end = max(low - digit * unit, 0), min(high - digit * unit, unit - 1)
            found += (((digit, digit), *rest) for rest in _spans(start, end, base, width - 1))
    return found


def _hex_digit(low: int, high: int) -> str:
    digits = "0123456789abcdef"[low : high + 1]
    return f"[{''.join(dict.fromkeys(digits + digits.upper()))}]"
