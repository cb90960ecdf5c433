"""Grammars against `jsonschema`, value by value."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import sys
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.protocol.errors import RequestError
from stoker.text.structured_outputs import validator
from stoker.text.tool_parsers.grammar import build_grammar
from stoker.text.tool_parsers.parser import OutputSpec

BYTES = validator.index_tokens([*(bytes([n]) for n in range(255)), b"\xff<end>"], list)
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def allows(schema):
    def probe(grammar):
        return validator._probe(grammar), 0

    grammar = build_grammar(OutputSpec(is_structured=True), {"json": schema}, False, None, probe)
    start = validator.start_matcher(BYTES, grammar)
    assert not start.is_error(), start.get_error()

    def is_allowed(text):
        matcher, tokens = start.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return is_allowed


VALUES = [
    *(
        None,
        True,
        False,
        0,
        1,
        2,
        3,
        -1,
        7,
        0.5,
        -2.5,
        "",
        "a",
        "b",
        "ab",
        "aB1",
        "-a",
        "é",
        "a\nb",
    ),
    *([], [1], ["a"], [1, 2], [2, 1], [1, 1], [1, "a"], [1, 2, 3], {}, {"a": 1}, {"a": "a"}),
    *({"b": 1}, {"b": "a"}, {"a": 1, "b": 1}, {"a": 2, "b": "a"}, {"ab": 1}, {"a": {"a": 1}}),
]
AB = {"properties": {"a": {}, "b": {}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [{"not": {}}, TEXT]},
        {"not": {"enum": [1, "a", None]}},
        {"not": {"type": ["integer", "array"]}},
        TEXT | {"not": {"pattern": "^a"}},
        {"oneOf": [{"minimum": 2}, {"maximum": 3}]},
        {"oneOf": [{"type": "array", "items": each} for each in (TEXT, TEXT | {"maxLength": 0})]},
        AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        AB | {"not": {"required": ["a", "b"]}},
        AB | {"dependentRequired": {"a": ["b"]}},
        AB | {"if": {"properties": {"a": {"const": 1}}}, "then": {"properties": {"b": TEXT}}},
        AB | {"minProperties": 2, "additionalProperties": False},
        AB | {"minProperties": 1, "maxProperties": 1},
        {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
        {"propertyNames": {"minLength": 2}},
        {"propertyNames": TEXT, "additionalProperties": INTEGER},
        {"patternProperties": {"^a": INTEGER, "b$": TEXT}, "additionalProperties": False},
        {"patternProperties": {"^a$": INTEGER}, "properties": {"a": {"minimum": 2}}},
        {"items": {"enum": [1, 2, 3]}, "uniqueItems": True, "maxItems": 2},
        {"items": {"enum": list(range(20))}, "uniqueItems": True, "minItems": 3},
        {"prefixItems": [INTEGER, TEXT], "items": False, "minItems": 1},
        {"enum": [[1], {"a": 1}, "a", "ab", 1, 3], "maxLength": 1, "maximum": 2},
        {"enum": ["a", "b", "ab"], "pattern": "^(a|c)+(?!b)"},
        {"properties": {"a": {"$ref": "#", "type": ["object", "integer"]}}},
        {"$id": "urn:x", "$ref": "#n", "$defs": {"n": {"$anchor": "n", "type": "number"}}},
        {"type": "number", "multipleOf": 0.5, "exclusiveMinimum": 0, "maximum": 2**63},
        *(
            {"pattern": pattern}
            for pattern in (
                "^(?!-)[a-z-]+$",
                r"^(?=.*[A-Z])(?=.*\d).{3,}$",
                "^$|b$",
                "(?i)^AB",
                "^.$",
            )
        ),
    ],
    ids=json.dumps,
)
def test_a_grammar_allows_just_what_its_schema_does(schema):
    is_allowed, validator = allows(schema), jsonschema.Draft202012Validator(schema)
    assert [each for each in VALUES if is_allowed(json.dumps(each))] == [
        each for each in VALUES if validator.is_valid(each)
    ]


def _compound(inner):
    options, members = (
        st.lists(inner, min_size=1, max_size=3),
        st.dictionaries(st.sampled_from("ab"), inner),
    )
    keywords = {
        **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), options),
        **dict.fromkeys(("not", "if", "then", "else", "items", "additionalProperties"), inner),
        **dict.fromkeys(("properties", "dependentSchemas", "patternProperties"), members),
    }
    pairs = st.one_of([st.tuples(st.just(key), value) for key, value in keywords.items()])
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


_LEAVES = [True, False, TEXT, INTEGER, {"required": ["a"]}, {"required": ["b"]}, {"minimum": 2}]
_LEAVES += [{"maxLength": 1}, {"enum": [1, "a", [1]]}, {"minItems": 2}, {"maxProperties": 1}]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(_compound(st.recursive(st.sampled_from(_LEAVES), _compound, max_leaves=6)))
def test_no_mixture_of_logic_allows_an_invalid_value(schema):
    try:
        is_allowed = allows(schema)
    except RequestError:
        return
    validator = jsonschema.Draft202012Validator(schema)
    assert [v for v in VALUES if is_allowed(json.dumps(v)) and not validator.is_valid(v)] == []


def test_a_case_that_has_no_rule_still_counts_against_the_others():
    is_allowed = allows({"oneOf": [{"type": "number"}, INTEGER, {"minimum": 0}]})
    assert is_allowed('"a"') and not is_allowed("0.5")


_EDGES = [0, 1, -1, 0.1, 99.99, 1e-9, 1e20, 2**63 - 1, -(2**63), sys.float_info.max, -3.5e38]
_NUMBERS = st.one_of(st.sampled_from(_EDGES), st.integers(-1200, 1200).map(lambda n: n / 8))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(_NUMBERS, min_size=2, max_size=2, unique=True).map(sorted), st.booleans())
def test_numbers_are_held_to_their_bounds(bounds, is_exclusive):
    low, high = (decimal.Decimal(repr(each)) for each in bounds)
    names = ("exclusiveMinimum", "exclusiveMaximum") if is_exclusive else ("minimum", "maximum")
    is_allowed = allows({"type": "number", **dict(zip(names, bounds, strict=True))})
    for edge in (low, high, (low + high) / 2):
        for value in (
            edge,
            edge * decimal.Decimal("1.001"),
            edge * decimal.Decimal("0.999"),
            -edge,
        ):
            if value and abs(value) < 1e39:
                # A reader rounds to a double, which must not fall on an exclusive bound.
                is_apart = float(value) not in (float(low), float(high))
                is_inside = low <= value <= high and (is_apart or not is_exclusive)
                assert is_allowed(f"{value:f}") == is_inside
                assert is_inside or not is_allowed(f"{value:e}")


def test_wide_bounds_keep_every_digit_and_exponents():
    is_allowed = allows(INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1})
    edges = [-(2**63) - 1, -(2**63), 2**63 - 1, 2**63]
    assert [is_allowed(str(each)) for each in edges] == [False, True, True, False]
    assert all(map(allows({"minimum": 0}), ["1e-05", "6.02E23", "1e+300"]))


@pytest.mark.parametrize("text", ['São/"\\\n\x7f', "青😀<'\U0010ffff"])
@pytest.mark.parametrize(
    "make",
    [
        lambda text: {"additionalProperties": TEXT},
        lambda text: {"additionalProperties": {"maxLength": len(text), "minLength": len(text)}},
        lambda text: {"additionalProperties": {"pattern": r"^\p{L}[^0-9]+$"}},
        lambda text: {"properties": {text: {"enum": [text]}}, "additionalProperties": False},
    ],
    ids=["free", "length", "pattern", "constant"],
)
def test_any_character_may_be_raw_or_escaped(text, make):
    is_allowed = allows(make(text))
    raw, escaped = (json.dumps({text: text}, ensure_ascii=each) for each in (False, True))
    others = escaped.replace("e3", "E3").replace("/", r"\/").replace("<", r"\u003c")
    assert is_allowed(raw) and is_allowed(escaped) and is_allowed(others)


def test_an_escape_evades_nothing():
    assert not allows({"properties": {"a": INTEGER}})(r'{"\u0061": "x"}')
    assert not allows({"properties": {"é": INTEGER}})(r'{"\u00e9": "x"}')
    assert not allows({"pattern": "^[^é]$"})(r'"\u00E9"')
    assert not allows(TEXT)(r'"\ud83d"')


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-.]+$", "a-.", "a/"),
        ("^[[:alpha:]_]+$", "a_", "a:"),
        (r"^(?<year>\d{4})\/[^]$", "2024/\n", "٢٠٢٤/a"),
        (r"^\u{1F600}\P{L}$", "😀1", "😀a"),
    ],
)
def test_patterns_are_read_as_other_languages_write_them(pattern, good, bad):
    is_allowed = allows({"pattern": pattern})
    assert is_allowed(json.dumps(good)) and not is_allowed(json.dumps(bad))


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Twig(pydantic.BaseModel):
    kind: Literal["twig"] = "twig"
    tip: Annotated["Twig | Leaf", pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (pathlib.Path, "/tmp/é", 1),
        (bytes, "abc", None),
        (
            pydantic.UUID4,
            "9f1c2d3e-0000-4000-8000-00000000000a",
            "9f1c2d3e-0000-1000-8000-00000000000a",
        ),
        (pydantic.AnyUrl, "https://a.example:80/b%20c?d=e#f", "no scheme"),
        (pydantic.IPvAnyAddress, "fe80::1:2", "1::2::3"),
        (ipaddress.IPv4Address, "10.0.0.255", "10.0.0.256"),
        (datetime.date, "2024-02-29", "2023-02-29"),
        (datetime.datetime, "2000-02-29T23:59:00.5+01:00", "2000-04-31T00:00:00Z"),
        (datetime.timedelta, "P1DT2H", "P"),
        (decimal.Decimal, "-1.50", []),
        (set[Colour], ["blue", "red"], ["green"]),
        (dict[Colour, int], {"red": 1}, {"green": 1}),
        (Twig, {"tip": {"kind": "twig", "tip": {"kind": "leaf"}}}, {"tip": {}}),
    ],
)
def test_a_grammar_agrees_with_pydantic(kind, good, bad):
    adapter = pydantic.TypeAdapter(kind)
    adapter.validate_json(json.dumps(good))
    with pytest.raises(pydantic.ValidationError):
        adapter.validate_json(json.dumps(bad))
    is_allowed = allows(adapter.json_schema())
    assert is_allowed(json.dumps(good)) and not is_allowed(json.dumps(bad))
