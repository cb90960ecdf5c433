"""Parses a large JSON text in slices, between which other threads can run.

A parser holds the GIL until it is done. So the text is cut at commas, each slice is made whole with
the brackets that are open at its two ends, and the parsed slices are joined along those brackets.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stoker.protocol.errors import TooLargeError

SLICE_BYTES = 2**16

# Keys and values that stand for the text before and after a slice. No client can know them.
_BEFORE, _AFTER = secrets.token_hex(16), secrets.token_hex(16)
_OPENING = {ord("["): b"[", ord("{"): f'{{"{_BEFORE}":'.encode()}
_CLOSING = {ord("["): f',"{_AFTER}"]'.encode(), ord("{"): f',"{_AFTER}":0}}'.encode()}
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_MAX_DEPTH = 1000  # parsers give up before it
_PLACE = re.compile(r" at line \d+ column \d+")


class Limits(NamedTuple):
    containers: int  # objects and arrays
    strings: int  # keys too


class _Cut(NamedTuple):
    at: int  # the offset of a comma
    open_brackets: bytes


def parse_in_slices(data: bytes, parse: Callable[[bytes], Any], limits: Limits) -> Any:
    """What `parse(data)` gives. Raises TooLargeError before anything is parsed."""
    start, root = _Cut(0, b""), None
    path: list[Any] = []  # the containers that are open at `start`, from the root
    for end in [*_cuts(data, limits), _Cut(len(data), b"")]:
        opening = b"".join(map(_OPENING.__getitem__, start.open_brackets)) + b"0" * bool(path)
        closing = b"".join(map(_CLOSING.__getitem__, reversed(end.open_brackets)))
        try:
            value = parse(opening + data[start.at : end.at] + closing)
        except ValueError as error:
            place = f" between bytes {start.at} and {end.at}"
            raise ValueError(_PLACE.sub(place, str(error)) if path else str(error)) from None
        left_open = _unmark(value, len(end.open_brackets))
        if not path:
            root = value
        for depth, container in enumerate(path):
            if depth < len(left_open) and left_open[depth] is value:
                left_open[depth] = container
            rest, value = value, value.pop(0 if isinstance(value, list) else _BEFORE)
            (container.extend if isinstance(container, list) else container.update)(rest)
        start, path = end, left_open
    return root


def _unmark(value: Any, depth: int) -> list[Any]:
    """Removes the `_AFTER` marks, and returns the containers that go on in the next slice."""
    path = []
    for _ in range(depth):
        path.append(value)
        value.pop(-1 if isinstance(value, list) else _AFTER)
        # A key that is repeated keeps its first place, so the open value need not be the last.
        children = reversed(value if isinstance(value, list) else value.values())
        value = next(filter(_is_marked, children), None) if len(path) < depth else None
    return path


def _is_marked(value: object) -> bool:
    if isinstance(value, list):
        return value[-1:] == [_AFTER]
    return isinstance(value, dict) and _AFTER in value


def _cuts(data: bytes, limits: Limits) -> Iterator[_Cut]:
    """A cut at each chunk's first comma outside strings, until the text is plainly invalid."""
    num_quotes = num_containers = 0
    stack = bytearray()
    for start, chunk in _chunks(data):
        parts, first = chunk.split(b'"'), num_quotes % 2
        outside = b"".join(parts[first::2])
        num_quotes += len(parts) - 1
        num_containers += outside.count(b"[") + outside.count(b"{")
        before, comma, after = outside.partition(b",")
        if not _follow(stack, before):
            return
        if comma and start and stack:
            index = next(at for at in range(first, len(parts), 2) if comma in parts[at])
            offset = sum(map(len, parts[:index])) + index + parts[index].index(comma)
            yield _Cut(start + offset, bytes(stack))
        if not _follow(stack, after):
            return
        if num_containers > limits.containers:
            raise _too_many(limits.containers, "objects and arrays")
        if num_quotes // 2 > limits.strings:
            raise _too_many(limits.strings, "strings and keys")


def _chunks(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Offsets and chunks. Escapes are blanked, so that every quote begins or ends a string."""
    start = 0
    while chunk := data[start : start + SLICE_BYTES]:
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            if chunk.endswith(b"\\"):
                chunk += b"_"
        yield start, chunk
        start += len(chunk)


def _follow(stack: bytearray, text: bytes) -> bool:
    """Updates the stack of open brackets. False if `text` closes too many, or nests too deeply."""
    for bracket in text.translate(None, _NOT_BRACKETS).replace(b"{}", b"").replace(b"[]", b""):
        if bracket in _OPENING and len(stack) < _MAX_DEPTH:
            stack.append(bracket)
        elif bracket in _OPENING or not stack:
            return False
        else:
            stack.pop()
    return True


def _too_many(limit: int, what: str) -> TooLargeError:
    return TooLargeError(f"the JSON has more than the limit of {limit} {what}")
