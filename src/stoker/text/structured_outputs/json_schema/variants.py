"""A schema without references and logic is a union of variants, each for one type of value."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

Schema = Any  # a mapping or a boolean
Node = tuple[Schema, ...]  # a value must satisfy them all
# Like a Node, but only each schema's own keywords count: `$ref`, `anyOf` and such are resolved.
Parts = tuple[Mapping[Any, Any], ...]
Scalar = str | int | float | bool | None

# Every value is of just one kind, so a "fraction" is a number that is no integer.
KINDS = frozenset(["null", "boolean", "integer", "fraction", "string", "array", "object"])
NUMBER_KINDS = frozenset(["integer", "fraction"])
# Keywords for the schemas that we make up. They are not strings, so a client cannot write them.
OF_KINDS, ONE_OF_VALUES, NONE_OF_VALUES, NOT_PATTERN = range(4)


@dataclass(frozen=True)
class Constants:
    values: tuple[Scalar, ...]


@dataclass(frozen=True)
class Numbers:
    is_integer: bool
    is_fraction: bool
    low: Fraction | None  # both are inclusive
    high: Fraction | None
    step: Fraction | None

    def admits(self, value: float) -> bool:
        number = exact(value)
        return (
            (self.low is None or self.low <= number)
            and (self.high is None or number <= self.high)
            and not (self.step and number % self.step)
        )

    @property
    def is_empty(self) -> bool:
        if self.low is None or self.high is None:
            return False
        unit = (
            _common_multiple(self.step or Fraction(1), Fraction(1))
            if self.is_integer
            else self.step
        )
        return (math.ceil(self.low / unit) * unit if unit else self.low) > self.high


@dataclass(frozen=True)
class Strings:
    least: int = 0
    most: int | None = None
    patterns: tuple[tuple[str, bool], ...] = ()  # each with whether it must be found, or must not
    excluded: tuple[str, ...] = ()


@dataclass(frozen=True)
class Arrays:
    prefix: tuple[Node, ...]
    item: Node  # each one after the prefix
    least: int
    most: int | None
    is_unique: bool


@dataclass(frozen=True)
class Objects:
    """Its members are worked out when they are needed, by the reader's `member` and `extras`."""

    parts: Parts
    required: tuple[str, ...]
    least: int
    most: int | None

    @property
    def keys(self) -> list[str]:
        listed = (key for part in self.parts for key in part.get("properties", ()))
        return list(dict.fromkeys([*listed, *self.required]))


Variant = Constants | Numbers | Strings | Arrays | Objects


def kind_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}
    return names.get(type(value), "null")


def kinds_of(parts: Parts) -> frozenset[str]:
    kinds = KINDS
    for part in parts:
        kinds &= part.get(OF_KINDS, KINDS)
        if (named := part.get("type")) is not None:
            names = {named} if isinstance(named, str) else {*named}
            kinds &= names | NUMBER_KINDS if "number" in names else names
    return kinds


def values_of(parts: Parts, keyword: object) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def counts(parts: Parts, noun: str) -> tuple[int, int | None]:
    """The tightest `min{noun}` and `max{noun}`. A maximum that no answer could reach is none."""
    most = min(values_of(parts, f"max{noun}"), default=math.inf)
    least = max([0, *values_of(parts, f"min{noun}")])
    return int(least), int(most) if most < 2**24 else None


def exact(number: float) -> Fraction:
    """The number that was written, where a float is only near it."""
    return Fraction(repr(number))


def number_range(parts: Parts, kinds: frozenset[str]) -> Numbers:
    is_integer = "fraction" not in kinds
    low, high = _bound(parts, "Minimum", 1, is_integer), _bound(parts, "Maximum", -1, is_integer)
    steps = [exact(abs(each)) for each in values_of(parts, "multipleOf") if each]
    step = reduce(_common_multiple, steps) if steps else None
    if step is not None:  # so that an exclusive bound needs no long decimals
        low = None if low is None else math.ceil(low / step) * step
        high = None if high is None else math.floor(high / step) * step
    return Numbers(is_integer, "integer" not in kinds, low, high, step)


def _bound(parts: Parts, name: str, inward: int, is_integer: bool) -> Fraction | None:
    bounds = []  # each times `inward`, so that the greatest is the tightest
    for part in parts:
        closed, opened = part.get(name.lower()), part.get(f"exclusive{name}")
        if isinstance(opened, bool):  # as draft 4 writes it
            opened = closed if opened else None
        if closed is not None:
            bounds.append(exact(closed * inward))
        if opened is not None and is_integer:
            bounds.append(Fraction(math.floor(opened * inward) + 1))
        elif opened is not None:  # a reader rounds to a double, which must still be inside
            nearest = math.nextafter(min(max(opened * inward, -1e308), 1e308), math.inf)
            bounds.append(exact(nearest if opened else 1e-40))
    if not bounds:
        return None
    return inward * (Fraction(math.ceil(max(bounds))) if is_integer else max(bounds))


def _common_multiple(first: Fraction, second: Fraction) -> Fraction:
    numerator = math.lcm(first.numerator, second.numerator)
    return Fraction(numerator, math.gcd(first.denominator, second.denominator))


def items_of(part: Mapping[Any, Any]) -> tuple[Sequence[Schema], Schema]:
    """The schemas of the first items, and that of the rest, by any draft's keywords."""
    if isinstance(items := part.get("items", True), list):
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", ()), items


def array_variant(parts: Parts) -> Arrays:
    each = [items_of(part) for part in parts]
    prefix = tuple(
        tuple(first[at] if at < len(first) else rest for first, rest in each)
        for at in range(max((len(first) for first, _ in each), default=0))
    )
    is_unique = any(values_of(parts, "uniqueItems"))
    return Arrays(prefix, tuple(rest for _, rest in each), *counts(parts, "Items"), is_unique)


def required_keys(schema: Mapping[str, Any]) -> list[str]:
    listed = schema.get("required")
    return list(map(str, listed)) if isinstance(listed, list) else []


def object_variant(parts: Parts) -> Objects:
    required = dict.fromkeys(key for part in parts for key in required_keys(part))
    return Objects(parts, tuple(required), *counts(parts, "Properties"))


def by_json_value(values: Iterable[Scalar]) -> dict[tuple[bool, Scalar], Scalar]:
    """The values, keyed as JSON compares them: 1 is 1.0, but not true."""
    return {(isinstance(value, bool), value): value for value in values}


def constant_schemas(values: Sequence[Any]) -> list[dict[Any, Any]]:
    """An `enum` as a choice of schemas: one for its scalars, and one for each other value."""
    scalars = by_json_value(each for each in values if not isinstance(each, dict | list))
    kinds = frozenset(map(kind_of, scalars.values()))
    options: list[dict[Any, Any]] = [{OF_KINDS: kinds, ONE_OF_VALUES: scalars}]
    for value in values:
        if isinstance(value, dict):
            members = {key: {"const": own} for key, own in value.items()}
            closed = {"required": list(value), "additionalProperties": False}
            options.append({"type": "object", "properties": members, **closed})
        elif isinstance(value, list):
            items = [{"const": own} for own in value]
            options.append(
                {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
            )
    return options
