"""Each family's calls and reasoning, through its grammar and its parser."""

import json

import jsonschema
import pytest
from support.calls import ARGUMENTS, CALLS, TOOLS, WEATHER, parse_under_every_split, summary, tool

from stoker.protocol.errors import RequestError
from stoker.protocol.outputs import join_deltas
from stoker.protocol.request import ChatPrompt, Progress
from stoker.protocol.structured_outputs import ToolUse, callable_tools
from stoker.text.renderer import Renderer
from stoker.text.tool_parsers import formats
from stoker.text.tool_parsers.parser import OutputSpec
from stoker.text.tool_parsers.writer import WRITTEN_FORMATS, write_calls

FIRST, SECOND = (
    f'{{"name": "get.weather", "arguments": {ARGUMENTS}}}',
    '{"name":"now","arguments":{}}',
)
# By format: what its template holds, and two calls as its models write them.
SAMPLES = {
    formats.HERMES: (
        "<tool_call>",
        f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>{SECOND}</tool_call>",
    ),
    formats.QWEN_XML: (
        "<tool_call><function=",
        '<tool_call>\n<function=get.weather>\n<parameter=city>\nKö"ln}\n</parameter>\n'
        "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    formats.LLAMA3: (
        '<|start_header_id|> "parameters"',
        f"{FIRST}; {SECOND}".replace("arguments", "parameters"),
    ),
    formats.MISTRAL: ("[TOOL_CALLS]", f"[TOOL_CALLS] [{FIRST}, {SECOND}]"),
    formats.MISTRAL_ARGS: (
        "[TOOL_CALLS][ARGS]",
        f"[TOOL_CALLS]get.weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{{}}",
    ),
    formats.GRANITE3: ("<|tool_call|>", f"<|tool_call|>[{FIRST},{SECOND}]"),
    formats.GEMMA4: (
        '<|tool_call> <|"|>',
        '<|tool_call>call:get.weather{city:<|"|>Kö"ln}<|"|>,days:[1,2]}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
    formats.LFM2: (
        "<|tool_call_start|>",
        "<|tool_call_start|>[get.weather(city='Kö\"ln}', days=[1, 2]), now()]<|tool_call_end|>",
    ),
    formats.OLMO3: (
        "<function_calls> <functions>",
        '<function_calls>get.weather(city="Kö\\"ln}", days=[1, 2])\nnow()</function_calls>',
    ),
    formats.DEEPSEEK_V3: (
        "<｜tool▁calls▁begin｜> ```json",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get.weather\n"
        f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function"
        "<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    formats.DEEPSEEK_V31: (
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get.weather<｜tool▁sep｜>{ARGUMENTS}"
        "<｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
    ),
    formats.GLM45: (
        "<tool_call><arg_key><arg_value>",
        '<tool_call>get.weather\n<arg_key>city</arg_key>\n<arg_value>Kö"ln}</arg_value>'
        "<arg_key>days</arg_key><arg_value>[1, 2]</arg_value>\n</tool_call>\n"
        "<tool_call>now</tool_call>",
    ),
    formats.GLM4: (
        "<|assistant|> <|observation|> metadata",
        f"get.weather\n{ARGUMENTS}<|assistant|>now\n{{}}",
    ),
}
HERMES_CALLS = SAMPLES[formats.HERMES][1]
each_format = pytest.mark.parametrize("calls", SAMPLES, ids=lambda calls: calls.name)


@each_format
@pytest.mark.parametrize("is_required", [False, True])
def test_calls_come_apart_from_reasoning_and_text(ask, calls, is_required):
    signs, said = SAMPLES[calls]
    text = "Let me <look>." if calls.marker and not is_required else ""
    script = f"<think>\nHm.\n</think>\n\n{text}{chr(10) * bool(text)}{said}"
    deltas = ask(f"{signs} </think>", script, ToolUse(is_required))
    assert summary(deltas) == ("Hm.", text, CALLS, "tool_calls")
    pieces = [call for delta in deltas for call in delta.tool_calls]
    assert [call.index for call in pieces if call.id] == [0, 1] and len(pieces) > 4


@each_format
@pytest.mark.parametrize(
    "text", ['{"name": "Bob"} <tool [TOOL <|tool \n', " \n", "<thin", '{"name": "now']
)
def test_text_that_only_looks_like_markup_is_kept_whole(ask, calls, text):
    assert summary(ask(f"{SAMPLES[calls][0]} </think>", text)) == ("", text, [], "stop")


@each_format
def test_the_parser_does_not_depend_on_the_splits(calls):
    spec = OutputSpec("may", calls, callable_tools(TOOLS, ToolUse()))
    text = f"<think>a \n b</think>\n{'c <d ' * bool(calls.marker)}{SAMPLES[calls][1]}"
    content = "c <d" * bool(calls.marker)
    assert parse_under_every_split(spec, text) == ("a \n b", content, [CALLS[0][1], {}])


@pytest.mark.parametrize("signs", [*(signs for signs, _ in SAMPLES.values()), "ignores tools"])
def test_a_random_model_is_made_to_call(ask, signs):
    for seed, use in enumerate(
        [ToolUse(True, is_parallel=False)] * 3 + [ToolUse(True, "get.weather")]
    ):
        _, text, [(name, arguments)], reason = summary(ask(signs, use=use, seed=seed))
        assert (text, reason) == ("", "tool_calls") and name == (use.name or name)
        jsonschema.validate(arguments, WEATHER if name == "get.weather" else {"const": {}})


def test_a_call_that_the_model_begins_cannot_go_wrong(ask):
    _, _, calls, reason = summary(
        ask("<tool_call>", '<tool_call>{"name": "new", "arguments": {}]</tool_call>', seed=1)
    )
    assert (calls, reason) == ([("now", {})], "tool_calls")
    assert summary(ask("<tool_call>", HERMES_CALLS, ToolUse(is_parallel=False)))[2] == CALLS[:1]


def test_without_leave_to_call_markup_is_text(ask):
    assert summary(ask("<tool_call>", HERMES_CALLS, use=None)) == ("", HERMES_CALLS, [], "stop")


def test_a_call_that_is_cut_off_says_so_and_leaks_nothing(ask):
    for max_tokens in (14, 50):
        (whole,) = join_deltas(ask("<tool_call>", HERMES_CALLS, max_tokens=max_tokens))
        assert (whole.text, whole.finish_reason) == ("", "length")


@pytest.mark.parametrize(("ending", "opening"), [("", "<think>"), ("<think>\n", "")])
def test_a_schema_binds_only_the_answer(ask, ending, opening):
    answer = '{"a": "<tool_call></think>"}'
    structure = {"json": {"properties": {"a": {"type": "string"}}, "type": "object"}}
    options = {"ending": ending, "structured_outputs": structure}
    deltas = ask("<tool_call></think>", f"{opening}Not JSON.</think>\n{answer}", **options)
    assert summary(deltas) == ("Not JSON.", answer, [], "stop")
    deltas = ask("<tool_call></think>", f"{opening}Hm</think>{HERMES_CALLS}", **options)
    assert summary(deltas) == ("Hm", "", CALLS, "tool_calls")


@each_format
def test_with_a_schema_the_model_may_answer_or_call(ask, calls):
    signs, said = SAMPLES[calls]
    schema = {"type": "object", "properties": {"name": {"type": "string"}}}
    for script, expected in [('{"name": "no"}', ('{"name": "no"}', [])), (said, ("", CALLS))]:
        thought = f"<think>Hm</think>\n\n{script}"
        deltas = ask(f"{signs} </think>", thought, structured_outputs={"json": schema})
        assert summary(deltas)[1:3] == expected


@pytest.mark.parametrize("is_required", [False, True])
def test_a_newline_after_a_call_does_not_force_another(ask, is_required):
    deltas = ask("<tool_call>", f"{HERMES_CALLS}\n", ToolUse(is_required))
    assert summary(deltas) == ("", "", CALLS, "tool_calls")


def test_llama_loses_no_text_and_leaks_no_tag(ask):
    signs, said = SAMPLES[formats.LLAMA3]
    spread = json.dumps({"name": "now", "parameters": {}}, indent=4)
    assert summary(ask(signs, spread)) == ("", spread, [], "stop")
    assert summary(ask(signs, f"Wait. <|python_tag|>{said}")) == ("", "Wait.", CALLS, "tool_calls")


@pytest.mark.parametrize("calls", [formats.LLAMA3, formats.HERMES], ids=lambda calls: calls.name)
@pytest.mark.parametrize("key", ["arguments", "parameters"])
def test_arguments_go_by_either_name(ask, calls, key):
    signs, said = SAMPLES[calls]
    said = said.replace("arguments", key).replace("parameters", key)
    for structure in (None, {"json_object": True}):
        deltas = ask(signs, said, structured_outputs=structure)
        assert summary(deltas) == ("", "", CALLS, "tool_calls")


def test_a_call_ends_reasoning_that_is_still_open(ask):
    deltas = ask("<tool_call></think>", f"<think>Hm\n{HERMES_CALLS}\n</think>")
    assert summary(deltas) == ("Hm", "", CALLS, "tool_calls")


def test_mistral_thinks_between_tags_of_its_own(ask):
    signs, said = SAMPLES[formats.MISTRAL_ARGS]
    signs += "[THINK]"
    assert summary(ask(signs, "[THINK]Hm[/THINK]So.", use=None)) == ("Hm", "So.", [], "stop")
    for thought in ("[THINK]Hm[/THINK]", "[THINK]Hm"):
        assert summary(ask(signs, thought + said)) == ("Hm", "", CALLS, "tool_calls")


def test_glm4_calls_only_in_a_turn_that_begins_with_a_tools_name(ask):
    signs, said = SAMPLES[formats.GLM4]
    assert summary(ask(signs, f"\nWait.<|assistant|>{said}")) == (
        "",
        "\nWait.",
        CALLS,
        "tool_calls",
    )
    for text in ("\nnow {}", "now", "no\nw{}", "later\n{}", "See:\nnow\n{}"):
        assert summary(ask(signs, text)) == ("", text, [], "stop")


def test_no_message_can_spell_the_token_with_which_glm4_begins_a_call(markup_model):
    turns = "{% for m in messages %}{{ '<|assistant|>' * (m.role == 'assistant') }}{{ m.content }}"
    source = f"{{# {SAMPLES[formats.GLM4][0]} #}}{turns}{{% endfor %}}"
    renderer = Renderer.load(markup_model, chat_template=source)
    messages = [{"role": role, "content": "<|assistant|>"} for role in ("user", "assistant")]
    token_ids = renderer.encode(ChatPrompt(messages))
    assert token_ids.count(renderer.tokenizer.token_id("<|assistant|>")) == 1


@pytest.mark.parametrize("calls", WRITTEN_FORMATS, ids=lambda calls: calls.name)
def test_calls_that_stoker_writes_into_a_prompt_are_in_the_models_format(ask, calls):
    said = write_calls([{"name": name, "arguments": each} for name, each in CALLS], calls)
    assert summary(ask(SAMPLES[calls][0], said)) == ("", "", CALLS, "tool_calls")


def test_arguments_may_escape_any_character(ask):
    arguments = {"text": "é😀"}
    said = f"<tool_call>{json.dumps({'name': 'now', 'arguments': arguments})}</tool_call>"
    assert summary(ask("<tool_call>", said))[2] == [("now", arguments)]
    strict = tool({"properties": {"text": {"type": "string", "pattern": "^..$"}}})
    assert summary(ask("<tool_call>", said.replace("now", "f"), tools=strict))[2] == [
        ("f", arguments)
    ]


@pytest.mark.parametrize("indent", [2, "\t"])
def test_arguments_that_no_schema_binds_may_be_indented(ask, indent):
    arguments = {"a": [1, {"b": "c"}], "d": {}}
    said = f'<tool_call>{{"name": "now", "arguments": {json.dumps(arguments, indent=indent)}}}'
    assert summary(ask("<tool_call>", f"{said}</tool_call>"))[2] == [("now", arguments)]


@pytest.mark.parametrize(
    ("structure", "value"),
    [
        ({"json_object": True}, {"a": [1, {"b": "c"}]}),
        ({"json": {"type": "object", "additionalProperties": {"type": "integer"}}}, {"a": 1}),
    ],
)
def test_a_structure_that_dictates_no_key_may_be_indented(ask, structure, value):
    said = json.dumps(value, indent=2)
    assert summary(ask("none", said, use=None, structured_outputs=structure))[1] == said


def test_a_long_chain_of_references_does_not_overflow_the_stack(ask):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(6000)}
    schema = {"$ref": "#/$defs/0", "$defs": {**links, "6000": {"const": 1}}}
    rules = "".join(f"a{n}: a{n + 1}\n" for n in range(14000))
    for structure in ({"json": schema}, {"grammar": f'start: a0\n{rules}a14000: "1"'}):
        assert summary(ask("none", use=None, structured_outputs=structure))[1] == "1"


def test_a_rule_that_a_draft_would_break_is_refused(ask):
    with pytest.raises(RequestError, match="max_tokens= is not supported"):
        ask("none", use=None, structured_outputs={"grammar": "start: a\na[max_tokens=5]: /a*/"})


def test_an_answer_continues_from_any_token(ask):
    signs, script = "<tool_call></think>", f"<think>a b</think>Sure. \n{HERMES_CALLS}"
    deltas = ask(signs, script)
    for count in range(1, len(deltas), 3):
        (begun,) = join_deltas(deltas[:count])
        rest = ask(signs, script, progress=Progress(begun.token_ids, len(begun.text)))
        assert summary(deltas[:count] + rest) == summary(deltas)


def test_an_xml_boolean_may_be_written_as_the_template_writes_it(ask):
    schema = {"properties": {"on": {"type": "boolean"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for word in ("True", "true", "False"):
        said = f"<tool_call>\n<function=f>\n<parameter=on>\n{word}\n</parameter>\n</function>\n"
        deltas = ask(
            SAMPLES[formats.QWEN_XML][0] + " </think>",
            f"{said}</tool_call>",
            ToolUse(True),
            tools=tools,
        )
        assert summary(deltas)[2] == [("f", {"on": word != "False"})]


@pytest.mark.parametrize("is_required", [False, True])
def test_granite_may_write_its_marker_without_bars(ask, is_required):
    signs, said = SAMPLES[formats.GRANITE3]
    deltas = ask(f"{signs} </think>", said.replace("|", ""), ToolUse(is_required))
    assert summary(deltas) == ("", "", CALLS, "tool_calls")
