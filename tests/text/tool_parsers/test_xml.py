"""The XML calls of Qwen's coders and of GLM, as the models really write them."""

import jsonschema
import pytest
from support.calls import parse_under_every_split, summary, tool
from support.schemas import random_schema

from stoker.protocol.outputs import join_deltas
from stoker.protocol.structured_outputs import ToolUse, callable_tools
from stoker.text.tool_parsers.formats import GLM45, QWEN_XML
from stoker.text.tool_parsers.parser import OutputSpec

SIGNS = "<tool_call><function= </think>"
GLM_SIGNS = "<tool_call><arg_key><arg_value> </think>"
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
CALL = "<function=f>\n<parameter=v>\n1\n</parameter>\n</function>"
WRAPPED = f"<tool_call>\n{CALL}\n</tool_call>"


def check(ask, properties, script, expected, uses=(False, True)):
    """Through the parser at every split, and through the grammar with and without the schema."""
    tools = tool({"properties": properties, "$defs": {"e": {"enum": ["1", "2"]}}}, False)
    spec = OutputSpec("may", QWEN_XML, callable_tools(tools, ToolUse()))
    assert parse_under_every_split(spec, script) == expected
    for is_required in uses:
        deltas = ask(SIGNS, script, ToolUse(is_required), tools=tools)
        assert summary(deltas) == (
            *expected[:2],
            [("f", each) for each in expected[2]],
            "tool_calls",
        )


@pytest.mark.parametrize(
    ("script", "reasoning", "count"),
    [
        (CALL, "", 1),
        (f"{CALL}\n</tool_call>", "", 1),
        (f"{CALL}\n{CALL}\n{WRAPPED}\n", "", 3),
        (f"<tool_call>\n{CALL}\n{CALL}\n</tool_call>", "", 2),
        (WRAPPED.replace("\n", ""), "", 1),
        (f"<think>Hm\n{WRAPPED}", "Hm", 1),
        (f"<think>Hm\n{CALL}\n</think>\n", "Hm", 1),
        (f"<think>\n{CALL}", "", 1),
        (f"<think>{CALL}", "", 1),
        (f"<think>Use <tool_call> here</think>{WRAPPED}", "Use <tool_call> here", 1),
    ],
)
def test_a_call_is_found_however_it_is_wrapped(ask, script, reasoning, count):
    check(ask, {"v": INTEGER}, script, (reasoning, "", [{"v": 1}] * count))


def test_text_may_come_before_a_bare_call(ask):
    check(ask, {"v": INTEGER}, f"So.\n{CALL}", ("", "So.", [{"v": 1}]), uses=[False])


@pytest.mark.parametrize(
    ("schema", "said", "expected"),
    [
        (TEXT, "\n", ""),
        (TEXT, "", ""),
        (TEXT, "\n\n", ""),
        (TEXT, "\nfoo", "foo"),
        (TEXT, "foo\n", "foo"),
        (TEXT, "\n\n  é\\u00e9\n\n", "\n  é\\u00e9\n"),
        (TEXT, '\nend = "</parameter>" # <b>\n', 'end = "</parameter>" # <b>'),
        ({"$ref": "#/$defs/e"}, "\n1\n", "1"),
        ({"$ref": "#/properties/w"}, "\n90210\n", "90210"),
        ({"allOf": [TEXT]}, "\ntrue\n", "true"),
        ({"enum": ["1", 2]}, "\n1\n", "1"),
        ({"enum": ["1", 2]}, "\n2\n", 2),
        ({"anyOf": [TEXT, {"type": "null"}]}, "\n12\n", "12"),
        ({"anyOf": [TEXT, {"type": "null"}]}, '\n"Rome"\n', '"Rome"'),
        ({"anyOf": [TEXT, {"type": "null"}]}, "\nNone\n", None),
        ({"type": ["string", "integer"]}, "\n12 Main St\n", "12 Main St"),
        ({"type": ["string", "integer"]}, "\n12\n", 12),
        ({"type": "array", "items": TEXT}, '["\\u00e9", "é"]', ["é", "é"]),
        (TEXT | {"format": "date"}, "\n2024-02-29\n", "2024-02-29"),
        ({}, "\n[1]\n", [1]),
    ],
)
def test_a_value_is_what_its_schema_makes_it(ask, schema, said, expected):
    rest = "<parameter=w>\nb\n</parameter>\n</function>"
    script = f"<tool_call>\n<function=f>\n<parameter=v>{said}</parameter>\n{rest}\n</tool_call>"
    check(ask, {"v": schema, "w": TEXT}, script, ("", "", [{"v": expected, "w": "b"}]))


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": ["string", "integer"], "minimum": 5}, "3"),
        ({"type": ["string", "array"], "items": TEXT}, "[3]"),
        ({"not": {"type": "null"}}, "null"),
    ],
)
def test_a_strict_string_is_not_taken_for_an_invalid_value(ask, schema, said):
    whole = {"properties": {"v": schema}, "required": ["v"]}
    script = WRAPPED.replace("1", said)
    (answer,) = join_deltas(ask(SIGNS, script, tools=tool(whole), seed=0))
    assert answer.tool_calls[0].arguments != f'{{"v": {said}}}'


@pytest.mark.parametrize(
    ("schema", "said", "expected"),
    [
        (TEXT, "", ""),
        (TEXT, "\n a </arg_key></tool_call>\n", "\n a </arg_key></tool_call>\n"),
        (TEXT, "12", "12"),
        (TEXT | {"maxLength": 2}, "\n1", "\n1"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": "boolean"}, "true", True),
        ({"type": "object"}, '{"a": ["é"]}', {"a": ["é"]}),
    ],
)
def test_glms_value_is_all_that_lies_between_its_tags(ask, schema, said, expected):
    tools = tool({"properties": {"v": schema}}, False)
    script = f"\n<tool_call>f<arg_key>v</arg_key><arg_value>{said}</arg_value></tool_call>"
    spec = OutputSpec("no", GLM45, callable_tools(tools, ToolUse()))
    assert parse_under_every_split(spec, script) == ("", "", [{"v": expected}])
    for is_required in (False, True):
        deltas = ask(GLM_SIGNS, script, ToolUse(is_required), "</think>", tools=tools)
        assert summary(deltas) == ("", "", [("f", {"v": expected})], "tool_calls")


@pytest.mark.parametrize(
    ("signs", "seed"),
    [*((SIGNS, seed) for seed in range(25)), *((GLM_SIGNS, seed) for seed in range(10))],
)
def test_a_random_model_follows_a_random_schema(ask, signs, seed):
    inner = random_schema(seed)
    schema = {"$defs": inner.pop("$defs"), "properties": {"v": inner}, "required": ["v"]}
    _, _, [(_, arguments)], reason = summary(
        ask(
            signs,
            use=ToolUse(True, "f"),
            ending="</think>",
            tools=tool(schema),
            seed=seed,
            max_tokens=900,
        )
    )
    assert reason == "tool_calls"
    jsonschema.validate(arguments, schema)
