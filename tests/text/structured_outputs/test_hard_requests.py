"""Schemas that cannot be enforced, and grammars that are large or ambiguous."""

import json

import pytest
from support.calls import summary, tool

from stoker.protocol.errors import RequestError
from stoker.protocol.outputs import join_deltas
from stoker.protocol.structured_outputs import ToolUse
from stoker.text.structured_outputs.matcher import LLGuidanceMatcher

# By syntax: what the template holds, and a call of f whose argument v is 1.
SYNTAXES = {
    "json": ("<tool_call>", '<tool_call>{"name": "f", "arguments": {"v": 1}}</tool_call>'),
    "xml": (
        "<tool_call><function=",
        "<tool_call>\n<function=f>\n<parameter=v>\n1\n</parameter>\n</function>\n</tool_call>",
    ),
    "gemma": ('<|tool_call> <|"|>', "<|tool_call>call:f{v:1}<tool_call|>"),
}
each_syntax = pytest.mark.parametrize(("signs", "said"), SYNTAXES.values(), ids=SYNTAXES)
CALLED = ("", "", [("f", {"v": 1})], "tool_calls")


@each_syntax
@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"pattern": r"^\b[a-z]+\b$"}, "word boundaries"),
        ({"pattern": "("}, "the pattern"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"contains": {}}, "contains"),
        ({"type": "int"}, "its type cannot be"),
        ({"items": 3}, "not a schema"),
        ({"$ref": "#/$defs/x"}, "which it lacks"),
        ({"$ref": "#/properties/v"}, "defined by itself"),
        ({"allOf": [{"$ref": "#/properties/v"}]}, "defined by itself"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value"),
        ({"description": "a" * 300_000}, "is over 262144 bytes"),
        ({"minLength": 2**40}, "cannot be enforced"),
        ({"allOf": [{"anyOf": [{"minimum": 0}, {"maximum": 2}]}] * 40}, "takes longer"),
    ],
    ids=range(13),
)
def test_a_schema_fails_a_request_only_if_its_tool_is_strict(
    ask, monkeypatch, signs, said, schema, words
):
    if words == "takes longer":
        monkeypatch.setattr("stoker.text.structured_outputs.builder.MAX_COMPILE_SECONDS", 0.2)
    whole = {"properties": {"v": schema}, "required": ["v"]}
    with pytest.raises(RequestError, match=words):
        ask(signs, tools=tool(whole))
    assert summary(ask(signs, said, ToolUse(True), tools=tool(whole, False))) == CALLED


def test_the_rest_of_a_lenient_schema_still_binds(ask):
    signs, said = SYNTAXES["json"]
    schema = {"properties": {"v": {"const": 2}, "w": {"pattern": r"\bx"}}, "required": ["v"]}
    assert summary(ask(signs, said, ToolUse(True), tools=tool(schema, False)))[2] == [
        ("f", {"v": 2})
    ]


@each_syntax
@pytest.mark.parametrize("is_required", [False, True])
def test_the_most_tools_can_be_called(ask, signs, said, is_required):
    others = [
        {"function": {"name": f"f{n}", "parameters": {"properties": {f"v{n}": {"type": "string"}}}}}
        for n in range(511)
    ]
    tools = others + tool({"properties": {"v": {"type": "integer"}}})
    assert summary(ask(signs, said, ToolUse(is_required), tools=tools)) == CALLED


@each_syntax
def test_an_object_may_have_many_optional_properties(ask, signs, said):
    properties = {f"p{n}": {"type": "string"} for n in range(1500)} | {"v": {"type": "integer"}}
    assert summary(ask(signs, said, tools=tool({"properties": properties}))) == CALLED


def test_there_may_be_many_choices(ask):
    words = [f"word {n}" for n in range(5000)]
    rules = "start: " + " | ".join(map(json.dumps, words))
    for structure, said in [
        ({"choice": words}, "word 4321"),
        ({"grammar": rules}, "word 4321"),
        ({"json": {"anyOf": [{"const": each} for each in words]}}, '"word 4321"'),
    ]:
        assert summary(ask("none", said, None, structured_outputs=structure))[1::2] == (
            said,
            "stop",
        )


def test_an_ambiguous_pattern_gets_its_answer(ask):
    said = "many more words " * 20 + "."
    deltas = ask("none", said, None, structured_outputs={"regex": r"(\w+\s?){1,200}\."})
    assert summary(deltas)[1::2] == (said, "stop")


def test_a_grammar_that_passes_the_limits_early_is_refused(ask):
    options = " | ".join(f"r{n}" for n in range(300))
    rules = "".join(f"r{n}: a a\n" for n in range(300))
    with pytest.raises(RequestError, match=r"too complex to follow|takes longer"):
        ask(
            "none",
            use=None,
            structured_outputs={"grammar": f"start: a\na: /./ | {options}\n{rules}"},
        )


def test_a_grammar_that_gives_out_in_mid_answer_cuts_it_off(ask, monkeypatch, caplog):
    mask = LLGuidanceMatcher._mask

    def fail_after_the_first_token(self):
        if self._matcher.is_accepting():
            self._matcher.consume_token(0)
        return mask(self)

    monkeypatch.setattr(LLGuidanceMatcher, "_mask", fail_after_the_first_token)
    (whole,) = join_deltas(ask("none", "777", None, structured_outputs={"regex": "7+"}))
    assert (whole.text, whole.finish_reason) == ("7", "length")
    assert "its grammar cannot go on" in caplog.text
