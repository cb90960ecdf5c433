"""Bucket files, in Gaudi's syntax: a `(batch, query, blocks)` on each line."""

import ast
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from itertools import product

from stoker.backends.bucketing.shapes import Bucket
from stoker.protocol.errors import StokerError

FILE_VERSION = 1
MAX_BUCKETS = 20_000

_MAX_SIZE = 2**24
_MAX_LINE_LENGTH = 2**16
_HEADER = "# Stoker buckets, version "


def parse_buckets(text: str, origin: object) -> list[Bucket]:
    """An item is an integer, a list or a `range(...)`, and they multiply out. Nothing is run."""
    if (header := re.match(rf"{_HEADER}(\d{{1,9}})", text)) and int(header[1]) > FILE_VERSION:
        raise StokerError(f"{origin} is of version {header[1]}, which needs a later Stoker")
    buckets: list[Bucket] = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := line.partition("#")[0].strip().removesuffix(",")):
            continue
        try:
            items = _items(line)
            if len(buckets) + math.prod(map(len, items)) > MAX_BUCKETS:
                raise ValueError(f"the file has more than {MAX_BUCKETS} buckets")
            if 0 in (*items[0], *items[1]):
                raise ValueError("a batch and a query must be at least 1")
        except ValueError as error:
            raise StokerError(f"{origin}, line {number}: {error}: {line[:60]!r}") from None
        buckets += map(Bucket._make, product(*items))
    if not buckets:
        raise StokerError(f"{origin} holds no buckets")
    return buckets


def format_buckets(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in (f"{_HEADER}{FILE_VERSION}", *lines))


def _items(line: str) -> list[Sequence[int]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(line, mode="eval").body if len(line) <= _MAX_LINE_LENGTH else None
    except (SyntaxError, RecursionError, MemoryError):
        tree = None
    if not isinstance(tree, ast.Tuple) or len(tree.elts) != len(Bucket._fields):
        raise ValueError("expected (batch, query, blocks)")
    return [_sizes(node) for node in tree.elts]


def _sizes(node: ast.expr) -> Sequence[int]:
    sizes: Sequence[int]
    match node:
        case ast.List(elts=items):
            sizes = list(map(_size, items))
        case ast.Call(func=ast.Name(id="range"), args=[_, _] | [_, _, _] as items, keywords=[]):
            sizes = range(*map(_size, items))
        case _:
            sizes = [_size(node)]
    if not sizes:
        raise ValueError("a list or a range is empty")
    return sizes


def _size(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int and node.value <= _MAX_SIZE:
        return node.value
    raise ValueError(f"each item must be an integer from 0 to {_MAX_SIZE}, a list or a range")
