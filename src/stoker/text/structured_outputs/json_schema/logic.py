"""Follows a schema's references and logic, which leaves a choice of cases that have neither.

Done strictly, the cases allow no value that the schema forbids. They may allow fewer where it must
*fail* a schema (`not`, `if`, the other options of a `oneOf`), since only some ways to fail are
tried. Done leniently, nothing need fail, so they allow every value that the schema does.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, Protocol

from stoker.text.structured_outputs.json_schema.limits import Deadline, UnenforceableError
from stoker.text.structured_outputs.json_schema.references import References
from stoker.text.structured_outputs.json_schema.variants import (
    KINDS,
    NONE_OF_VALUES,
    NOT_PATTERN,
    NUMBER_KINDS,
    OF_KINDS,
    Node,
    Parts,
    Schema,
    by_json_value,
    constant_schemas,
    items_of,
    kind_of,
    kinds_of,
    object_variant,
    required_keys,
)

_NUMBER = (int, float)
_FORMS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "prefixItems"), list),
    **dict.fromkeys(("properties", "patternProperties", "dependencies"), dict),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), dict),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _NUMBER),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "multipleOf"), _NUMBER),
    **dict.fromkeys(("minProperties", "maxProperties"), _NUMBER),
    "type": (str, list),
}
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_MAX_WAYS, _MAX_CASES = 6, 24  # to fail one schema, and to fail all the others of a `oneOf`
_MAX_LINKS = 2**14  # more than a schema of the largest size has


class Satisfiability(Protocol):
    """What strict mode asks the schema's reader, to drop the cases that no value satisfies."""

    def may_hold(self, case: Parts, schema: Schema) -> bool:
        """False only if no value of the case satisfies the schema."""

    def has_variants(self, node: Node) -> bool: ...

    def member(self, parts: Parts, key: str) -> Node: ...


class SchemaLogic:
    def __init__(
        self, references: References, deadline: Deadline, checker: Satisfiability | None
    ) -> None:
        """Strict with a `checker`, and lenient without."""
        self._references, self._deadline, self._checker = references, deadline, checker
        self._made: dict[tuple[str, int], tuple[object, Any]] = {}

    def require(self, cases: list[Parts], schema: Schema) -> list[Parts]:
        """Narrows the cases to those in which `schema` holds too."""
        self._deadline.check()
        num_links = 0
        while isinstance(schema, dict) and schema.keys() == {"$ref"}:  # chains can be long
            schema = (self._target(schema) or [True])[0]
            if (num_links := num_links + 1) > _MAX_LINKS:
                raise UnenforceableError("it is defined by itself")
        if schema is True or schema is False or not cases:
            return cases if schema else []
        own = self._well_formed(schema)
        inherited = [*self._target(schema), *own.get("allOf", ())]
        # Properties keep the order in which they are written.
        order = [key for key in own if key in ("$ref", "allOf", "properties")]
        for each in inherited if order[:1] != ["properties"] else ():
            cases = self.require(cases, each)
        cases = [joined for case in cases if kinds_of(joined := (*case, own))]
        for each in inherited if order[:1] == ["properties"] else ():
            cases = self.require(cases, each)
        if "const" in own:
            cases = self._any(
                cases, self._once("const", own, lambda: constant_schemas([own["const"]]))
            )
        if "enum" in own:
            cases = self._any(cases, self._once("enum", own, lambda: constant_schemas(own["enum"])))
        if "anyOf" in own:
            cases = self._any(cases, own["anyOf"])
        if "oneOf" in own:
            cases = self._one(cases, own)
        return cases if self._checker is None else self._conditions(cases, own)

    def _any(self, cases: list[Parts], options: list[Schema]) -> list[Parts]:
        return [case for option in options for case in self.require(cases, option)]

    def _one(self, cases: list[Parts], schema: Mapping[str, Any]) -> list[Parts]:
        options, tag = schema["oneOf"], schema.get("discriminator")
        if isinstance(tag, dict) and isinstance(key := tag.get("propertyName"), str):
            cases = self.require(cases, {"required": [key]})  # pydantic needs it, default or not
        if self._checker is None:
            return self._any(cases, options)
        found = []
        for at, option in enumerate(options):
            chosen = self.require(cases, option)
            limit = max(len(chosen), _MAX_CASES)
            for other in (*options[:at], *options[at + 1 :]):
                chosen = self._forbid(chosen, other)[:limit]
            found += chosen
        return found

    def _conditions(self, cases: list[Parts], schema: Mapping[str, Any]) -> list[Parts]:
        if unknown := schema.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise UnenforceableError(f"{min(unknown)} is not supported")
        if "not" in schema:
            cases = self._forbid(cases, schema["not"])
        if "if" in schema:
            met = self.require(self.require(cases, schema["if"]), schema.get("then", True))
            cases = met + self.require(self._forbid(cases, schema["if"]), schema.get("else", True))
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for key, needs in schema.get(keyword, {}).items():
                present = self.require(cases, {"type": "object", "required": [key]})
                present = self.require(
                    present, {"required": needs} if isinstance(needs, list) else needs
                )
                cases = self.require(cases, {"properties": {key: False}}) + present
        return cases

    def _forbid(self, cases: list[Parts], schema: Schema) -> list[Parts]:
        assert self._checker is not None
        kept: list[Parts] = []
        for case in cases:
            if self._checker.may_hold(case, schema):
                ways = (
                    way for way in self._failures(case, schema) if self._checker.may_hold(way, True)
                )
                kept += islice(ways, _MAX_WAYS)
            else:
                kept.append(case)
        return kept

    def _failures(self, case: Parts, schema: Schema) -> Iterator[Parts]:
        """Narrower cases that fail the schema, those that ask least of the answer first."""
        if schema is True:
            return
        own = self._well_formed(schema)
        for way in _own_failures(own):
            yield from self.require([case], way)
        for each in (*self._target(schema), *own.get("allOf", ())):
            yield from self._forbid([case], each)
        for keyword in sorted(own.keys() & {"anyOf", "oneOf"}):
            cases = [case]
            for option in own[keyword]:
                cases = self._forbid(cases, option)[:_MAX_CASES]
            yield from cases
        if "not" in own:
            yield from self.require([case], own["not"])
        yield from self._inner_failures(case, own)

    def _inner_failures(self, case: Parts, schema: Mapping[str, Any]) -> Iterator[Parts]:
        assert self._checker is not None
        variant = object_variant((*case, schema))
        for key in dict.fromkeys(
            [*variant.required, *variant.keys] if "object" in kinds_of(case) else ()
        ):
            for own in self._checker.member((schema,), key):
                if own is not True and self._checker.has_variants(
                    (*self._checker.member(case, key), self._not(own))
                ):
                    members = {"required": [key], "properties": {key: self._not(own)}}
                    yield from self.require([case], {"type": "object", **members})
        prefix, rest = items_of(schema)
        for at, own in enumerate([*prefix, rest]):
            if own is not True:
                items = {"minItems": at + 1, "prefixItems": [*[True] * at, self._not(own)]}
                yield from self.require([case], {"type": "array", **items})

    def _not(self, schema: Schema) -> Schema:
        return self._once("not", schema, lambda: {"not": schema})

    def _once(self, purpose: str, source: object, make: Callable[[], Any]) -> Any:
        """Memoises derived schemas: a recursion ends when it meets the same `id` again."""
        if (key := (purpose, id(source))) not in self._made:
            self._made[key] = source, make()
        return self._made[key][1]

    def _target(self, schema: Schema) -> list[Schema]:
        try:
            return [self._references.target(schema)] if "$ref" in self._well_formed(schema) else []
        except UnenforceableError:
            if self._checker is None:
                return []
            raise

    def _well_formed(self, schema: Schema) -> Any:
        if not isinstance(schema, dict):
            faults, schema = [f"{schema!r:.40} is not a schema"], {}
        else:
            wrong = [key for key, value in schema.items() if not _is_well_formed(key, value)]
            faults = [f"its {key} cannot be {schema[key]!r:.40}" for key in wrong]
            schema = {key: schema[key] for key in schema if key not in wrong} if wrong else schema
        if faults and self._checker is not None:
            raise UnenforceableError(faults[0])
        return schema


def _is_well_formed(keyword: str, value: Any) -> bool:
    if keyword == "type":
        return all(each in _TYPES for each in (value if isinstance(value, list) else [value]))
    if isinstance(value, bool) and keyword in _FORMS:
        return keyword.startswith("exclusive")
    return isinstance(value, _FORMS.get(keyword, object))


def _own_failures(schema: Mapping[str, Any]) -> Iterator[dict[Any, Any]]:
    yield {OF_KINDS: KINDS - kinds_of((schema,))}
    for key in required_keys(schema):
        yield {"type": "object", "properties": {key: False}}
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        scalars = by_json_value(each for each in values if not isinstance(each, dict | list))
        containers = {"array", "object"} & {*map(kind_of, values)}
        yield {OF_KINDS: KINDS - containers, NONE_OF_VALUES: scalars}
    if "pattern" in schema:
        yield {"type": "string", NOT_PATTERN: schema["pattern"]}
    for keyword, opposite in _OPPOSITE_BOUNDS.items():
        if not isinstance(schema.get(keyword, False), bool):
            yield {OF_KINDS: NUMBER_KINDS, opposite: schema[keyword]}
    for noun, kind in _COUNTED.items():
        if schema.get(f"min{noun}", 0) > 0:
            yield {"type": kind, f"max{noun}": schema[f"min{noun}"] - 1}
        if f"max{noun}" in schema:
            yield {"type": kind, f"min{noun}": schema[f"max{noun}"] + 1}
