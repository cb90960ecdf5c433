"""The calls of LFM2 and OLMo 3, whose arguments are Python's literals or JSON's."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.calls import parse_under_every_split, summary, tool
from support.schemas import random_schema

from stoker.protocol.errors import RequestError
from stoker.protocol.outputs import join_deltas
from stoker.protocol.structured_outputs import ToolUse, callable_tools
from stoker.text.tool_parsers.arguments import PythonParser
from stoker.text.tool_parsers.formats import LFM2
from stoker.text.tool_parsers.parser import OutputSpec

SIGNS = LFM2.marker
LENIENT = tool({}, False)
SPEC = OutputSpec("no", LFM2, callable_tools(LENIENT, ToolUse()))
ONCE = ToolUse(True, "f")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e99, 1e99) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


def call(arguments):
    return f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"


@given(VALUES, st.sampled_from([repr, ascii, json.dumps]), st.integers(1, 9))
@settings(max_examples=150)
def test_a_value_is_read_as_python_or_json_wrote_it(value, write, step):
    text, parser, out, held = f"a={write(value)}, b=1)", PythonParser(), "", ""
    for at in range(0, len(text), step):
        piece, held = parser.read(held + text[at : at + step])
        out += piece
    assert parser.is_done and json.loads(out) == {"a": value, "b": 1}


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("from='a', -A=2", {"from": "a", "-A": 2}),
        ("a=True,b=null, c=[None, false]", {"a": True, "b": None, "c": [None, False]}),
        ("a={'b': [1.5e-3, {\"c\": ''}]}", {"a": {"b": [0.0015, {"c": ""}]}}),
        ("a='f(x=1), [y]: \"z\"'", {"a": 'f(x=1), [y]: "z"'}),
        ("a='it\\'s', b='it's'", {"a": "it's", "b": "it's"}),
        ("a='one\ntwo\\nthree'", {"a": "one\ntwo\nthree"}),
        (r"a='\d+\/ C:\users\x'", {"a": r"\d+\/ C:\users\x"}),
        (r'a="\xe9\u00e9\ud83d\ude00\U0001f600\\"', {"a": "éé😀😀\\"}),
    ],
)
def test_arguments_become_json(ask, said, expected):
    assert parse_under_every_split(SPEC, call(said)) == ("", "", [expected])
    assert summary(ask(SIGNS, call(said), tools=LENIENT))[2] == [("f", expected)]


def test_code_is_no_value(ask):
    (answer,) = join_deltas(ask(SIGNS, call("a=exit(1)"), tools=LENIENT, seed=0, max_tokens=30))
    assert "exit" not in answer.tool_calls[0].arguments


def test_nesting_of_any_depth_takes_no_stack():
    nested = "[" * 3000 + "]" * 3000
    assert PythonParser().read(f"a={nested})") == (f'{{"a": {nested}}}', "")


def test_a_strict_string_may_have_either_quote(ask):
    schema = {"properties": {"a": {"pattern": "^.'.$"}, "b": {"enum": ["x'\"y"]}}}
    for said in ("""a="1'2", b="x'\\"y\"""", r"""a='1\'2', b='x\'"y'"""):
        deltas = ask(SIGNS, call(said), ONCE, tools=tool(schema))
        assert summary(deltas)[2] == [("f", {"a": "1'2", "b": "x'\"y"})]


def test_a_strict_parameter_that_is_no_keyword_is_refused(ask):
    with pytest.raises(RequestError, match="cannot write the parameter 'a=b'"):
        ask(SIGNS, use=ONCE, tools=tool({"properties": {"a=b": {}}}))


@pytest.mark.parametrize("seed", range(12))
def test_a_random_model_follows_a_random_schema(ask, seed):
    inner = random_schema(seed)
    schema = {"$defs": inner.pop("$defs"), "properties": {"v": inner}, "required": ["v"]}
    _, _, [(_, arguments)], reason = summary(
        ask(SIGNS, use=ONCE, tools=tool(schema), seed=seed, max_tokens=900)
    )
    assert reason == "tool_calls"
    jsonschema.validate(arguments, schema)
