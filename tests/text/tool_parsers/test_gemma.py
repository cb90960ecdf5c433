"""Gemma 4's thought channel, and its arguments, which are not JSON."""

import jsonschema
import pytest
from support.calls import CALLS, TOOLS, parse_under_every_split, summary, tool
from support.schemas import random_schema

from stoker.protocol.outputs import join_deltas
from stoker.protocol.request import Progress
from stoker.protocol.structured_outputs import ToolUse, callable_tools
from stoker.text.tool_parsers.formats import GEMMA4, THOUGHT_CHANNEL
from stoker.text.tool_parsers.parser import OutputSpec

SIGNS = '<|tool_call> <|"|> <channel|>'
OPEN = "<|channel>thought\n"
NOW = "<|tool_call>call:now{}<tool_call|>"
SPEC = OutputSpec("may", GEMMA4, callable_tools(TOOLS, ToolUse()), reasoning=THOUGHT_CHANNEL)
ONCE = ToolUse(True, "f")


def call(arguments):
    """Backticks stand for the model's quotes."""
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("`", '<|"|>')


@pytest.mark.parametrize(
    ("ending", "script"),
    [
        ("", f"{OPEN}Hm\n<channel|>{NOW}"),
        (OPEN, f"Hm<channel|>{NOW}"),
        ("", f"{OPEN}Hm\n{NOW}"),
    ],
    ids=["closed", "opened by the prompt", "ended by the call"],
)
def test_reasoning_comes_apart_from_a_call(ask, ending, script):
    for use in (ToolUse(), ToolUse(True)):
        deltas = ask(SIGNS, f"{script}<|tool_response>more", use, ending)
        assert summary(deltas) == ("Hm", "", CALLS[1:], "tool_calls")
    assert parse_under_every_split(SPEC, ending + script) == ("Hm", "", [{}])


def test_a_schema_binds_only_what_follows_the_reasoning(ask):
    deltas = ask(SIGNS, f"{OPEN}Hm<channel|>No", None, structured_outputs={"choice": ["Yes"]})
    assert summary(deltas) == ("Hm", "Yes", [], "stop")
    assert summary(ask(SIGNS, "a<|tool_response>b", None)) == ("", "a", [], "stop")


def test_arguments_become_json_and_continue_from_any_token(ask):
    said = call('{a b:`"\\\n{,}: <|"`,c:[-1.5e3,true,None,null,[],{}], `d:`: {e:[``,{é:0}]}}')
    nested = {"e": ["", {"é": 0}]}
    expected = {"a b": '"\\\n{,}: <|"', "c": [-1500, True, None, None, [], {}], "d:": nested}
    assert parse_under_every_split(SPEC, said) == ("", "", [expected])
    script, tools = f"{OPEN}Hm<channel|>So.{said}", tool({}, False)
    deltas = ask(SIGNS, script, tools=tools)
    assert summary(deltas) == ("Hm", "So.", [("f", expected)], "tool_calls")
    for count in range(1, len(deltas), 5):
        (begun,) = join_deltas(deltas[:count])
        rest = ask(SIGNS, script, progress=Progress(begun.token_ids, len(begun.text)), tools=tools)
        assert summary(deltas[:count] + rest) == summary(deltas)


@pytest.mark.parametrize("seed", range(25))
def test_a_random_model_follows_a_random_schema(ask, seed):
    inner = random_schema(seed)
    schema = {"$defs": inner.pop("$defs"), "properties": {"v": inner}, "required": ["v"]}
    _, _, [(_, arguments)], reason = summary(
        ask(SIGNS, use=ONCE, ending="<channel|>", tools=tool(schema), seed=seed, max_tokens=900)
    )
    assert reason == "tool_calls"
    jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    ("schema", "said", "expected"),
    [
        ({"properties": {"b": {}, "C": {}, "a": {}}}, "{a:1,C:`x`}", {"a": 1, "C": "x"}),
        ({"properties": {"next": {"$ref": "#"}}}, "{next:{next:{}}}", {"next": {"next": {}}}),
        (
            {"properties": {"a": {"const": 1}}, "additionalProperties": {"type": "boolean"}},
            "{a:1,ab:true,c:false}",
            {"a": 1, "ab": True, "c": False},
        ),
        (
            {"allOf": [{"properties": {"a": {"pattern": "b+"}}}, {"required": ["a"]}]},
            "{a:`abc`}",
            {"a": "abc"},
        ),
    ],
)
def test_what_a_schema_allows_can_be_said(ask, schema, said, expected):
    assert summary(ask(SIGNS, call(said), ONCE, tools=tool(schema)))[2] == [("f", expected)]
