"""Reads a schema's regular expressions, which are ECMAScript's, into a small tree."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any, Literal

import regex  # type: ignore[import-untyped]

from stoker.text.structured_outputs.json_schema.limits import Deadline, UnenforceableError

Ranges = tuple[tuple[int, int], ...]  # of code points: inclusive, sorted and apart
ALL: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))  # half a surrogate pair is no character

_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_CLASSES = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(0x2000, 0x200A), *((ord(each), ord(each)) for each in _SPACES)],
}
_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_ESCAPE = r"\\[pP](?:\{[^}]*\}|\w)|\\[ux]\{[0-9a-fA-F]+\}|\\."
_POSIX = r"\[:\w+:\]"
_FOREIGN = re.compile(rf"{_ESCAPE}|\(\?<\w+>|\[(?:{_POSIX}|\\.|[^\]\\])*\]?", re.DOTALL)
_IN_CLASS = re.compile(rf"\\[dswDSW]-|{_ESCAPE}|{_POSIX}|[\[|~]|-(?=\\[dswDSW])", re.DOTALL)
_MAX_PATTERN_CHARACTERS = 2**19  # once each \p{...} is written out


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Branch:
    options: tuple["Pattern", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Pattern"
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookahead:
    body: "Pattern"
    is_positive: bool


Item = Characters | Branch | Repeat | Lookahead | Literal["^", "$"]
Pattern = tuple[Item, ...]


def parse(source: str) -> Pattern:
    """Python's parser does the reading. Its engine is never run, since it can take for ever."""
    size = len(source)

    def translate(found: re.Match[str]) -> str:
        nonlocal size
        if (size := size + len(text := _in_python(found[0]))) > _MAX_PATTERN_CHARACTERS:
            raise UnenforceableError("a pattern is too large")
        return text

    try:
        tree = _parser.parse(_FOREIGN.sub(translate, source))
        return _items(tree, tree.state.flags)
    except (re.error, regex.error, OverflowError, ValueError, UnenforceableError) as error:
        raise UnenforceableError(f"the pattern {source[:80]!r}: {error}") from None


def _in_python(piece: str) -> str:
    """Translates one escape, character class or group opening into Python's syntax."""
    if piece.startswith("("):
        return "(?:"
    if piece in ("[]", "[^]"):
        return r"[^\s\S]" if piece == "[]" else r"[\s\S]"
    if piece.startswith("["):
        if "&&" in piece:
            raise UnenforceableError("an intersection of classes is not supported")
        return "[" + _IN_CLASS.sub(lambda found: _in_class(found[0]), piece[1:])
    if piece[1] in "pP":
        return f"[{_in_class(piece)}]"
    return r"\Z" if piece == r"\z" else _in_class(piece)


def _in_class(piece: str) -> str:
    if len(piece) == 1:
        return re.escape(piece)
    if piece.startswith("[:"):
        return _unicode_property(rf"(?a:[{piece}])")
    if piece.endswith("-") and piece != r"\-":  # after a class, it cannot make a range
        return _in_class(piece[:-1]) + r"\-"
    if piece[1] in "pP":
        return _unicode_property(piece)
    return rf"\U{int(piece[3:-1], 16):08x}" if len(piece) > 2 else piece


@lru_cache(256)
def _unicode_property(escape: str) -> str:
    runs = regex.finditer(f"{escape}+", _every_character())
    return "".join(rf"\U{run.start():08x}-\U{run.end() - 1:08x}" for run in runs)


@cache
def _every_character() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


def _items(tree: Iterable[tuple[Any, Any]], flags: int) -> Pattern:
    return tuple(_item(code.name, value, flags) for code, value in tree)


def _item(code: str, value: Any, flags: int) -> Item:
    match code:
        case "LITERAL" | "NOT_LITERAL":
            return _characters([(value, value)], code == "NOT_LITERAL", flags)
        case "ANY":
            return Characters(ALL if flags & re.DOTALL else without(ALL, _LINE_ENDS))
        case "IN":
            ranges = [each for kind, own in value for each in _members(kind.name, own)]
            return _characters(ranges, value[0][0].name == "NEGATE", flags)
        case "BRANCH":
            return Branch(tuple(_items(option, flags) for option in value[1]))
        case "SUBPATTERN":
            return Branch((_items(value[3], (flags | value[1]) & ~value[2]),))
        case "MAX_REPEAT" | "MIN_REPEAT":
            most = None if value[1] is _parser.MAXREPEAT else value[1]
            return Repeat(_items(value[2], flags), value[0], most)
        case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
            return Lookahead(_items(value[1], flags), code == "ASSERT")
        case "AT" if "BOUNDARY" not in value.name:
            return "^" if "BEGINNING" in value.name else "$"
    raise UnenforceableError("look-behind, word boundaries and back-references are not supported")


def _members(code: str, value: Any) -> Iterable[tuple[int, int]]:
    if code == "CATEGORY":
        ranges = _CLASSES[value.name.rpartition("_")[2]]
        return without(ALL, ranges) if "NOT" in value.name else ranges
    return {"LITERAL": [(value, value)], "RANGE": [value]}.get(code, [])


def _characters(ranges: list[tuple[int, int]], is_negated: bool, flags: int) -> Characters:
    if flags & re.IGNORECASE:
        points = (
            point for low, high in ranges if high - low < 256 for point in range(low, high + 1)
        )
        others = [chr(point).swapcase() for point in points]
        ranges = ranges + [(ord(each), ord(each)) for each in others if len(each) == 1]
    rest = without(ALL, ranges)
    return Characters(rest if is_negated else without(ALL, rest))


def without(ranges: Ranges, removed: Iterable[tuple[int, int]]) -> Ranges:
    kept, holes, at = [], sorted(removed), 0
    for low, high in ranges:
        while low <= high and at < len(holes) and holes[at][0] <= high:
            start, end = holes[at]
            if start > low:
                kept.append((low, start - 1))
            low = max(low, end + 1)
            at += end <= high  # a hole that reaches further may cut the next range too
        if low <= high:
            kept.append((low, high))
    return tuple(kept)


def is_found(pattern: Pattern, text: str, deadline: Deadline) -> bool:
    """Like `re.search`, but it tracks sets of positions, and stops at the deadline."""

    def ends(items: Pattern, starts: set[int]) -> set[int]:
        for item in items:
            if starts:
                deadline.check()
                starts = step(item, starts)
        return starts

    def step(item: Item, starts: set[int]) -> set[int]:
        match item:
            case Characters(ranges):
                points = ((at, ord(text[at])) for at in starts if at < len(text))
                return {at + 1 for at, point in points if any(a <= point <= b for a, b in ranges)}
            case Branch(options):
                return {end for option in options for end in ends(option, starts)}
            case Lookahead(body, is_positive):
                return {at for at in starts if bool(ends(body, {at})) == is_positive}
            case Repeat(body, least, most):
                for _ in range(min(least, len(text) + 1)):
                    starts = ends(body, starts)
                reached = set(starts)
                for _ in range(len(text) if most is None else min(most - least, len(text))):
                    reached |= (starts := ends(body, starts) - reached)
                return reached
        return starts & {0 if item == "^" else len(text)}

    return bool(ends(pattern, set(range(len(text) + 1))))
