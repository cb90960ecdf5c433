"""Calls by a model whose template leaves tools out, so that the prompt asks for bare JSON."""

import json

import pytest
from support.calls import ARGUMENTS, CALLS, NO_TOOLS, TOOLS, parse_under_every_split, summary

from stoker.protocol.structured_outputs import ToolUse, callable_tools
from stoker.text.tool_parsers.formats import PLAIN
from stoker.text.tool_parsers.parser import OutputSpec

SPEC = OutputSpec(calls=PLAIN, tools=callable_tools(TOOLS, ToolUse()))
BOTH = f'{{"name": "get.weather", "arguments": {ARGUMENTS}}}\n{{"name":"now","arguments":{{}}}}'
INDENTED = json.dumps({"name": "get.weather", "arguments": CALLS[0][1]}, indent=4)


@pytest.mark.parametrize("frame", ["{}", " {}\n", "```json\n{}\n```", "\n```\n{}\n```\n"])
@pytest.mark.parametrize(("said", "calls"), [(BOTH, CALLS), (INDENTED, CALLS[:1])])
def test_an_answer_that_begins_as_a_call_is_one(ask, frame, said, calls):
    said = frame.format(said)
    assert summary(ask(NO_TOOLS, said)) == ("", "", calls, "tool_calls")
    assert summary(ask(NO_TOOLS, said, ToolUse(is_parallel=False)))[2] == calls[:1]
    assert parse_under_every_split(SPEC, said) == ("", "", [each for _, each in calls])


@pytest.mark.parametrize(
    "text",
    [
        "```",
        "```json\n[1]\n```",
        '```json\n{"name": "now"}\n```',
        '{"name": "other", "arguments": {}}',
        f"For example:\n{BOTH}",
    ],
)
def test_any_other_answer_is_kept_whole(ask, text):
    assert summary(ask(NO_TOOLS, text)) == ("", text, [], "stop")
    assert parse_under_every_split(SPEC, text) == ("", text, [])


def test_with_a_schema_the_model_may_answer_or_call(ask):
    structure = {"json": {"type": "object", "properties": {"name": {"type": "string"}}}}
    for said, expected in [('{"name": "no"}', ('{"name": "no"}', [])), (BOTH, ("", CALLS))]:
        assert summary(ask(NO_TOOLS, said, structured_outputs=structure))[1:3] == expected


def test_a_template_that_shows_tools_in_its_own_way_gets_a_warning(ask, caplog):
    assert summary(ask("an unknown format", BOTH)) == ("", BOTH, [], "stop")
    assert "no known format for tool calls" in caplog.text
