"""Reduces a JSON schema to variants, and drops those that no value satisfies.

A grammar must never open a value that cannot be finished: no token would be allowed in mid-answer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import combinations

from stoker.text.structured_outputs.json_schema import patterns
from stoker.text.structured_outputs.json_schema.limits import Deadline, UnenforceableError
from stoker.text.structured_outputs.json_schema.logic import SchemaLogic
from stoker.text.structured_outputs.json_schema.references import References
from stoker.text.structured_outputs.json_schema.rules import Rules
from stoker.text.structured_outputs.json_schema.string_formats import FORMATS
from stoker.text.structured_outputs.json_schema.strings import RawText
from stoker.text.structured_outputs.json_schema.variants import (
    NONE_OF_VALUES,
    NOT_PATTERN,
    NUMBER_KINDS,
    ONE_OF_VALUES,
    Arrays,
    Constants,
    Node,
    Numbers,
    Objects,
    Parts,
    Scalar,
    Schema,
    Strings,
    Variant,
    array_variant,
    by_json_value,
    counts,
    kind_of,
    kinds_of,
    number_range,
    object_variant,
    values_of,
)

# Whether a grammar allows any text, and the CPU seconds that it took to learn that.
GrammarProbe = Callable[[str], tuple[bool, float]]

_UNSUPPORTED = {"array": ("contains", "unevaluatedItems"), "object": ("unevaluatedProperties",)}
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}
_ANY_STRING = {"type": "string"}
_ANY_FRACTION = Numbers(is_integer=False, is_fraction=True, low=None, high=None, step=None)
_FORMAT_VARIANTS = {Strings(patterns=((source, True),)) for source in FORMATS.values()}
_MAX_OVERLAPPING_PATTERNS = 3  # past it, a key that is not listed may match only one


class SchemaReader:
    """For a keyword that no grammar can enforce, a strict reader raises and a lenient one skips."""

    def __init__(
        self, root: Schema, is_strict: bool, deadline: Deadline, probe: GrammarProbe | None
    ) -> None:
        self.is_strict, self.deadline, self._probe = is_strict, deadline, probe
        self.parse = cache(patterns.parse)
        self.lenient: SchemaReader = (
            SchemaReader(root, False, deadline, probe) if is_strict else self
        )
        self._logic = SchemaLogic(References(root), deadline, self if is_strict else None)
        # By `key`. The node is kept so that its ids stay its own. None while it is worked out.
        self._variants: dict[tuple[int, ...], tuple[Node, list[Variant] | None]] = {}
        self._possible: dict[tuple[int, ...], bool] = {}
        self._open: set[tuple[int, ...]] = set()
        self._num_cycles = 0
        self._is_usable = cache(self._try_pattern)
        self._has_strings = cache(self._probe_strings)
        self._is_found = cache(
            lambda source, text: patterns.is_found(self.parse(source), text, deadline)
        )

    @staticmethod
    def key(node: Node) -> tuple[int, ...]:
        """Identifies a node by the schemas in it that constrain anything."""
        binding = (each for each in node if not _says_nothing(each))
        return tuple(dict.fromkeys(map(id, binding)))

    def variants(self, node: Node) -> list[Variant]:
        """The node's variants that some value satisfies."""
        return [variant for variant in self._all_variants(node) if self._can_be(variant)]

    def is_possible(self, node: Node) -> bool:
        if (key := self.key(node)) in self._possible:
            return self._possible[key]
        if key in self._open:  # a value cannot need itself
            self._num_cycles += 1
            return False
        num_cycles = self._num_cycles
        self._open.add(key)
        found = any(map(self._can_be, self._all_variants(node)))
        self._open.remove(key)
        if found or num_cycles == self._num_cycles or not self._open:
            self._possible[key] = found
        return found

    def may_hold(self, case: Parts, schema: Schema) -> bool:
        lenient = self.lenient
        cases = lenient._logic.require([case], schema)
        return any(lenient._can_be(variant) for each in cases for variant in lenient._split(each))

    def has_variants(self, node: Node) -> bool:
        is_under_way = self._variants.get(self.key(node), (node, []))[1] is None
        return is_under_way or bool(self._all_variants(node))

    def member(self, parts: Parts, key: str) -> Node:
        """What the value of a key must satisfy."""
        node: list[Schema] = []
        for part in parts:
            own = [part["properties"][key]] if key in part.get("properties", ()) else []
            with self.ignoring_if_lenient():
                by_pattern = part.get("patternProperties", {}).items()
                own += (schema for source, schema in by_pattern if self._is_found(source, key))
                own = own or [part.get("additionalProperties", True)]
            node += own
            if "propertyNames" in part and not self.is_possible(
                (part["propertyNames"], {"const": key})
            ):
                return (False,)
        return tuple(node)

    def named_keys(self, variant: Objects) -> list[str]:
        """The keys under `properties` and `required`, and those that `propertyNames` lists."""
        named = (each.values for each in self._names(variant) if isinstance(each, Constants))
        return list(
            dict.fromkeys([*variant.keys, *(str(key) for values in named for key in values)])
        )

    def extras(self, variant: Objects) -> list[tuple[Strings, Node]]:
        """The keys that are not named, by the patterns that they match, with their values' node."""
        listed = values_of(variant.parts, "patternProperties")
        sources = list(dict.fromkeys(source for each in listed for source in each))
        if not all(map(self._is_usable, sources)):
            return [(Strings(excluded=tuple(variant.keys)), ())]
        most = len(sources) if len(sources) <= _MAX_OVERLAPPING_PATTERNS else 1
        found = []
        for matched in (each for size in range(most + 1) for each in combinations(sources, size)):
            node: list[Schema] = []
            for part in variant.parts:
                own = [
                    each
                    for key, each in part.get("patternProperties", {}).items()
                    if key in matched
                ]
                node += own or [part.get("additionalProperties", True)]
            if not self.is_possible(tuple(node)):
                continue
            conditions = tuple((source, source in matched) for source in sources)
            for name in self._names(variant):
                if isinstance(name, Strings):
                    excluded = (*name.excluded, *self.named_keys(variant))
                    keys = replace(name, patterns=name.patterns + conditions, excluded=excluded)
                    found += [(keys, tuple(node))] * self._can_be(keys)
        return found

    @contextmanager
    def ignoring_if_lenient(self) -> Iterator[None]:
        try:
            yield
        except UnenforceableError:
            if self.is_strict:
                raise

    def _names(self, variant: Objects) -> list[Variant]:
        return self.variants((_ANY_STRING, *values_of(variant.parts, "propertyNames")))

    def _all_variants(self, node: Node) -> list[Variant]:
        if (key := self.key(node)) not in self._variants:
            self._variants[key] = node, None
            cases: list[Parts] = [()]
            for schema in {id(each): each for each in node}.values():
                cases = self._logic.require(cases, schema)
            self._variants[key] = node, [variant for case in cases for variant in self._split(case)]
        return self._variants[key][1] or []

    def _split(self, parts: Parts) -> Iterator[Variant]:
        """A variant for each JSON type that the case allows."""
        self.deadline.check()
        kinds, listed = kinds_of(parts), values_of(parts, ONE_OF_VALUES)
        excluded = {
            key: own for each in values_of(parts, NONE_OF_VALUES) for key, own in each.items()
        }
        numbers = number_range(parts, kinds) if kinds & NUMBER_KINDS else None
        strings = self._strings(parts) if "string" in kinds else None
        candidates = min(listed, key=len) if listed else by_json_value([None, True, False])
        values = tuple(
            value
            for key, value in candidates.items()
            if kind_of(value) in kinds
            and key not in excluded
            and all(key in each for each in listed)
            and self._admits(value, numbers, strings)
        )
        if values:
            yield Constants(values)
        if listed:
            return
        if strings:
            texts = tuple(each for each in excluded.values() if isinstance(each, str))
            yield replace(strings, excluded=texts)
        if numbers:
            holes = sorted(each for each in excluded.values() if kind_of(each) in NUMBER_KINDS)
            for low, high in zip([None, *holes], [*holes, None], strict=True):
                gap = {"exclusiveMinimum": low, "exclusiveMaximum": high}
                between = number_range((*parts, gap), kinds)
                # No rule is written for numbers that have bounds and must not be integers.
                if not (self.is_strict and between.is_fraction) or between == _ANY_FRACTION:
                    yield between
        for kind, make in (("array", array_variant), ("object", object_variant)):
            if kind in kinds:
                if self.is_strict:
                    _check_supported(parts, kind)
                yield make(parts)

    def _strings(self, parts: Parts) -> Strings:
        formats = [FORMATS[name] for name in values_of(parts, "format") if name in FORMATS]
        conditions = [(each, True) for each in (*formats, *values_of(parts, "pattern"))]
        conditions += ((each, False) for each in values_of(parts, NOT_PATTERN))
        usable = (each for each in dict.fromkeys(conditions) if self._is_usable(each[0]))
        return Strings(*counts(parts, "Length"), tuple(usable))

    def _try_pattern(self, source: str) -> bool:
        with self.ignoring_if_lenient():
            if not self.is_strict:  # a strict reader fails later, with the cause
                text = RawText(Rules(), self.parse, self.deadline)
                text.body(Strings(patterns=((source, True),)))
            return True
        return False

    def _admits(self, value: Scalar, numbers: Numbers | None, strings: Strings | None) -> bool:
        if isinstance(value, str) and strings:
            most = len(value) if strings.most is None else strings.most
            found = (self._is_found(each, value) == must for each, must in strings.patterns)
            return strings.least <= len(value) <= most and all(found)
        return isinstance(value, bool | str | None) or numbers is None or numbers.admits(value)

    def _can_be(self, variant: Variant) -> bool:
        if isinstance(variant, Constants | Numbers):
            return isinstance(variant, Constants) or not variant.is_empty
        if variant.most is not None and variant.least > variant.most:
            return False
        if isinstance(variant, Strings):
            return self._has_strings(variant)
        if isinstance(variant, Arrays):
            return all(map(self.is_possible, (*variant.prefix, variant.item)[: variant.least]))
        if variant.most is not None and len(variant.required) > variant.most:
            return False
        if not all(self.is_possible(self.member(variant.parts, key)) for key in variant.required):
            return False
        if variant.least <= len(variant.required) or self.extras(variant):
            return True
        members = (self.member(variant.parts, key) for key in self.named_keys(variant))
        return sum(map(self.is_possible, members)) >= variant.least

    def _probe_strings(self, variant: Strings) -> bool:
        if not variant.patterns and (variant.most is None or not variant.excluded):
            return True
        if self._probe is None or variant in _FORMAT_VARIANTS:
            return True
        rules = Rules()
        body = RawText(rules, self.parse, self.deadline).body(variant)
        found, seconds = self._probe(rules.finish(rules.terminal(f'{body} "."')))
        self.deadline.spend(seconds)
        return found


def _check_supported(parts: Parts, kind: str) -> None:
    for keyword in _UNSUPPORTED[kind]:
        if any(keyword == "contains" or each is not True for each in values_of(parts, keyword)):
            raise UnenforceableError(f"{keyword} is not supported")


def _says_nothing(schema: Schema) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= _ANNOTATIONS)
