"""gpt-oss's channels, through the grammar and the parser."""

import jsonschema
import pytest
from support.calls import ARGUMENTS, CALLS, TOOLS, WEATHER, parse_under_every_split, summary

from stoker.protocol.outputs import join_deltas
from stoker.protocol.request import Progress
from stoker.protocol.structured_outputs import ToolUse, callable_tools
from stoker.text.tool_parsers.formats import HARMONY, HARMONY_CHANNELS
from stoker.text.tool_parsers.parser import OutputSpec

SIGNS = "<|start|> <|channel|> <|message|>"
NEXT = "<|end|><|start|>assistant"
ANALYSIS, PREAMBLE, FINAL = (
    f"<|channel|>{channel}<|message|>" for channel in ("analysis", "commentary", "final")
)
REASONING = f"{ANALYSIS}Hm <|.{NEXT}"
HEADERS = [
    "<|channel|>commentary to=functions.get.weather <|constrain|>json",
    "<|channel|>commentary to=functions.get.weather<|constrain|>json",
    "<|channel|>analysis to=functions.get.weather code",
    " to=functions.get.weather<|channel|>commentary json",
    " to=functions.get.weather<|channel|>commentary <|constrain|> json",
    " to=functions.get.weather<|channel|>commentary",
]
CALL = f"{HEADERS[0]}<|message|>{ARGUMENTS}<|call|>"
SPEC = OutputSpec("may", HARMONY, callable_tools(TOOLS, ToolUse()), reasoning=HARMONY_CHANNELS)
STRUCTURE = {"json": {"type": "object", "properties": {"a": {"type": "string"}}}}


@pytest.mark.parametrize("header", HEADERS)
def test_a_recipient_before_or_after_the_channel_makes_a_call(ask, header):
    script = f"{REASONING}{PREAMBLE}I will look.{NEXT}{header}<|message|>{ARGUMENTS}"
    assert parse_under_every_split(SPEC, script) == ("Hm <|.", "I will look.", [CALLS[0][1]])
    for use in (ToolUse(), ToolUse(True)):
        deltas = ask(SIGNS, f"{script}<|call|>more", use)
        assert summary(deltas) == ("Hm <|.", "I will look.", CALLS[:1], "tool_calls")


@pytest.mark.parametrize("use", [None, ToolUse()])
def test_messages_of_one_kind_are_joined_and_return_ends_the_answer(ask, use):
    script = f"{REASONING}{ANALYSIS}{NEXT}{REASONING}{PREAMBLE}So.{NEXT}{FINAL} a <|en"
    expected = ("Hm <|.\nHm <|.", "So.\n a <|en", [])
    assert parse_under_every_split(SPEC, script) == expected
    assert summary(ask(SIGNS, f"{script}<|return|>more", use)) == (*expected, "stop")


@pytest.mark.parametrize("text", ["Hello", " to", " to=be or not to be", "<|channel|>a b c d e"])
def test_text_with_no_header_is_content(text):
    assert parse_under_every_split(SPEC, text) == ("", text, [])


def test_without_leave_to_call_the_arguments_are_content(ask):
    assert summary(ask(SIGNS, f"{REASONING}{CALL}more", None)) == ("Hm <|.", ARGUMENTS, [], "stop")


def test_a_model_that_would_answer_is_made_to_call(ask):
    for seed, use in enumerate([ToolUse(True), ToolUse(True, "get.weather")] * 2):
        deltas = ask(SIGNS, f"{REASONING}<|channel|>commentary to=functions.other", use, seed=seed)
        _, text, [(name, arguments)], reason = summary(deltas)
        assert (text, reason) == ("", "tool_calls") and name == (use.name or name)
        jsonschema.validate(arguments, WEATHER if name == "get.weather" else {"const": {}})
    (whole,) = join_deltas(ask(SIGNS, f"{FINAL}No.<|return|>", ToolUse(True), max_tokens=60))
    assert whole.finish_reason != "stop"


@pytest.mark.parametrize("use", [None, ToolUse()])
@pytest.mark.parametrize("head", [FINAL, "<|channel|>final <|constrain|>json<|message|>"])
def test_a_schema_binds_only_the_final_message(ask, use, head):
    answer = '{"a": "<|end|>"}'
    deltas = ask(SIGNS, f"{REASONING}{head}{answer}", use, structured_outputs=STRUCTURE)
    assert summary(deltas) == ("Hm <|.", answer, [], "stop")
    deltas = ask(SIGNS, f"{REASONING}{head}No", use, structured_outputs={"choice": ["Yes"]})
    assert summary(deltas)[1] == "Yes"


def test_with_a_schema_the_model_may_call(ask):
    deltas = ask(SIGNS, REASONING + CALL, structured_outputs=STRUCTURE)
    assert summary(deltas) == ("Hm <|.", "", CALLS[:1], "tool_calls")


def test_the_prompt_may_open_a_message(ask):
    assert summary(ask(SIGNS, f"Hm{NEXT}{FINAL}a", ending=ANALYSIS)) == ("Hm", "a", [], "stop")
    assert summary(ask(SIGNS, "a<|end|>more", ending=FINAL)) == ("", "a", [], "stop")
    assert summary(ask(SIGNS, NEXT + CALL, ToolUse(True), FINAL))[1:3] == ("", CALLS[:1])


@pytest.mark.parametrize("ending", [CALL, f"{FINAL}Done <|.<|return|>"], ids=["call", "final"])
def test_an_answer_is_cut_off_cleanly_and_continues_from_any_token(ask, ending):
    script = f"{REASONING}{PREAMBLE}So.{NEXT}{ending}"
    deltas = ask(SIGNS, script)
    for count in range(1, len(deltas), 4):
        (begun,) = join_deltas(deltas[:count])
        rest = ask(SIGNS, script, progress=Progress(begun.token_ids, len(begun.text)))
        assert summary(deltas[:count] + rest) == summary(deltas)
        (cut,) = join_deltas(ask(SIGNS, script, max_tokens=len(begun.token_ids)))
        assert cut.finish_reason == "length"
        assert "Hm <|.".startswith(cut.reasoning) and "So.\nDone <|.".startswith(cut.text)
