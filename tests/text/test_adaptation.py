"""Conversations that a template would refuse, or show only in part.

The templates are stand-ins, each with a rule that published ones have.
"""

import copy
import json
from functools import cache

import pytest
from hypothesis import given, settings
from support.conversations import (
    AWKWARD,
    TOOLS,
    any_conversation,
    assistant,
    calling,
    lost,
    result,
    said,
    system,
    tool,
    user,
)
from support.tiny import CHAT_TEMPLATE
from support.tokenizers_in_use import GRANITE, download_tokenizer

from stoker import RequestError
from stoker.protocol.request import ChatPrompt
from stoker.text.chat_template import ChatTemplate, find_sources


def each(messages="messages", content="m.content", calls="m.tool_calls"):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        f"{{% for m in {messages} %}}[{{{{ m.role }}}} {{{{ {content} }}}}"
        f"{{% for c in {calls} %}}({{{{ c.function.arguments | tojson }}}}){{% endfor %}}]"
        "{% endfor %}"
    )


def refusing(condition, messages="messages"):
    return (
        f"{{% for m in {messages} %}}{{% if {condition} %}}{{{{ raise_exception('no') }}}}"
        "{% endif %}{% endfor %}"
    )


OUT_OF_TURN = "(m.role == 'user') != (loop.index is odd)"
SPOKEN = "messages if m.role not in ('system', 'tool') and not m.tool_calls"
TEMPLATES = {
    "everything": each(),
    "text only": CHAT_TEMPLATE,
    "no results": each("messages if m.role != 'tool'", calls="[]"),
    "only the first system": each("messages if m.role != 'system' or m is sameas messages[0]"),
    "system only before a user's last turn": each(
        "messages if m.role != 'system' or messages[-1].role == 'user'"
    ),
    "no text beside calls": each(content="'' if m.tool_calls else m.content"),
    "one call": refusing("m.tool_calls and m.tool_calls | length > 1") + each(),
    "only the first call": each(calls="(m.tool_calls or [])[:1]"),
    "strict turns": refusing(OUT_OF_TURN) + CHAT_TEMPLATE,
    "counted turns": refusing(OUT_OF_TURN, SPOKEN)
    + refusing("m.role == 'tool' and m.tool_call_id | length != 9")
    + each(content="'' if m.tool_calls else m.content"),
    "parts only": each(content="m.content | map(attribute='text') | join"),
    "no empty turns": refusing("not m.content and not m.tool_calls and m.role != 'tool'") + each(),
}
CALL = '({"city": "Piece2z"})'


@cache
def template(source):
    if source == GRANITE:
        return ChatTemplate(find_sources(download_tokenizer(GRANITE), {}), {})
    return ChatTemplate({"default": TEMPLATES.get(source, source)}, {})


def render(source, *messages, **options):
    return template(source).render(ChatPrompt(messages, **options))


@pytest.mark.parametrize("source", [*TEMPLATES, GRANITE])
def test_nothing_is_refused_or_lost(source):
    before = copy.deepcopy(AWKWARD)
    losses = {name: lost(chat, template(source).render(chat)) for name, chat in AWKWARD.items()}
    assert not {name: pieces for name, pieces in losses.items() if pieces}
    assert before == AWKWARD

    @given(any_conversation())
    @settings(max_examples=40)
    def keeps_any_conversation(chat):
        assert not lost(chat, template(source).render(chat))

    keeps_any_conversation()


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (
            "everything",
            [system(0), system(1), assistant(3), user(4), user(5), system(6)],
            "[system Piece0z][system Piece1z][assistant Piece3z][user Piece4z][user Piece5z]"
            "[system Piece6z]",
        ),
        (
            "everything",
            [user(1), calling(2, 3), result(3), result(2)],
            f'[user Piece1z][assistant {CALL}({{"city": "Piece3z"}})]'
            "[tool Piece2002z][tool Piece2003z]",
        ),
        (
            "no results",
            [user(1), calling(2, content="So."), result(2)],
            '[user Piece1z][assistant So.\n{"name": "weather", "arguments": {"city": "Piece2z"}}]'
            "[user Result of weather:\nPiece2002z]",
        ),
        (
            "only the first system",
            [system(0), system(1), user(2), system(3)],
            "[system Piece0z\n\nPiece1z][user Piece2z][user Piece3z]",
        ),
        (
            "system only before a user's last turn",
            [system(0), user(1), calling(2), result(2)],
            f"[user Piece0z\n\nPiece1z][assistant {CALL}][tool Piece2002z]",
        ),
        (
            "no text beside calls",
            [user(1), calling(2, content="So."), result(2)],
            f"[user Piece1z][assistant So.][assistant {CALL}][tool Piece2002z]",
        ),
        (
            "one call",
            [user(1), calling(2, 3), result(3), result(2)],
            f"[user Piece1z][assistant {CALL}][tool Piece2002z]"
            '[assistant ({"city": "Piece3z"})][tool Piece2003z]',
        ),
        (
            "counted turns",
            [user(0), user(1), calling(2, content="So."), result(2), user(4)],
            f"[user Piece0z\n\nPiece1z][assistant So.][user Go on.][assistant {CALL}]"
            "[tool Piece2002z][assistant OK.][user Piece4z]",
        ),
    ],
)
def test_only_what_the_template_cannot_show_is_rewritten(source, messages, expected):
    assert render(source, *messages) == expected


def test_results_without_ids_answer_the_calls_in_order():
    bare = [said("tool", "A"), said("tool", "B")]
    assert render("one call", user(1), calling(2, 3), *bare).endswith(
        f'{CALL}][tool A][assistant ({{"city": "Piece3z"}})][tool B]'
    )


def test_a_foreign_id_becomes_the_same_short_one_in_the_call_and_its_result():
    source = refusing("m.role == 'tool' and m.tool_call_id | length != 9") + each(
        content="m.content ~ '#' ~ (m.tool_calls[0].id if m.tool_calls else m.tool_call_id) ~ '#'"
    )
    _, _, _, of_call, _, of_result, _ = render(source, user(1), calling(2), result(2)).split("#")
    assert of_call == of_result
    assert len(of_call) == 9


def test_a_call_is_written_in_the_format_that_the_template_teaches():
    text = render("{# <|tool_call|> #}" + CHAT_TEMPLATE, user(1), calling(2), result(2))
    assert '<|tool_call|>[{"name": "weather", "arguments": {"city": "Piece2z"}}]<|im_end|>' in text


def test_tools_reach_a_template_that_ignores_them_after_the_system_prompt():
    text = render("text only", system(0), user(1), tools=TOOLS)
    assert text.startswith("<|im_start|>system\nPiece0z\n\nYou can call these functions:\n")
    function, prompt = TOOLS[0]["function"], text.partition("<|im_end|>")[0]
    assert f"- weather: {function['description']}\n" in prompt
    assert f"Arguments: {json.dumps(function['parameters'])}\n" in prompt
    assert 'Call: {"name": "weather", "arguments": {' in prompt


def test_a_schema_that_the_template_cannot_print():
    source = (
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}{{ p.type + ':' }}"
        "{% if p.enum %}{{ 'default ' + p.default }}{% endif %}{% endfor %}{% endfor %}"
    ) + CHAT_TEMPLATE
    choice = tool("f", {"v": {"type": "integer", "enum": [1, 2], "default": 1}})
    assert render(source, user(1), tools=[choice]).startswith("finteger:default 1<|im_start|>user")
    unforeseen = tool("f", {"v": {"type": ["integer", "null"]}})
    schema = json.dumps(unforeseen["function"]["parameters"])
    assert schema in render(source, user(1), tools=[unforeseen])


def test_tools_that_a_message_makes_the_template_leave_out_are_shown_as_text():
    source = "{% if messages[0].content != 'bare' %}{{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE
    assert "You can call" not in render(source, system(0), user(1), tools=TOOLS)
    messages = [said("system", "bare"), user(1), calling(2), result(2)]
    tools = [tool("weather", {}, description="The forecast.")]
    assert "- weather: The forecast." in render(source, *messages, tools=tools)
    asking = [messages[0], said("user", "What is the forecast?")]
    assert "- weather: The forecast." in render(source, *asking, tools=tools)


def test_tools_reach_a_template_that_calls_them_xml_tools():
    text = render("{{ xml_tools | tojson if xml_tools }}" + CHAT_TEMPLATE, user(1), tools=TOOLS)
    assert text.startswith(json.dumps(TOOLS))


def test_tools_and_results_reach_a_template_under_olmos_names():
    source = (
        "{# <function_calls> <functions> #}"
        + each(
            "messages if m.role != 'tool'", "m.content ~ m.get('functions', '')", "[]"
        ).partition("{% endif %}")[2]
    )
    assert render(source, user(1), calling(2, 3), result(2), result(3), tools=TOOLS) == (
        "[system To call a function, answer with only:\n"
        f'<function_calls>function_name(argument_name="value")</function_calls>{json.dumps(TOOLS)}]'
        "[user Piece1z]"
        '[assistant <function_calls>weather(city="Piece2z")\nweather(city="Piece3z")'
        "</function_calls>][environment Piece2002z][environment Piece2003z]"
    )


def test_calls_and_results_reach_a_template_under_glm4s_names():
    source = "{# <|assistant|> <|observation|> #}" + each(
        "messages if m.role != 'tool'", "m.metadata ~ '|' ~ m.content", "[]"
    )
    assert render(source, user(1), calling(2, 3, content="So."), result(2), result(3)) == (
        '[user |Piece1z][assistant |So.][assistant weather|{"city": "Piece2z"}]'
        '[assistant weather|{"city": "Piece3z"}][observation |Piece2002z][observation |Piece2003z]'
    )


def test_arguments_are_text_for_a_template_that_cannot_print_an_object():
    source = each().replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert render(source, user(1), calling(2)) == f"[user Piece1z][assistant {CALL}]"


CHUNKS = (
    "{% for m in messages %}[{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<' + p.thinking + '>' if p.type == 'thinking' else p.text }}"
    "{% endfor %}{% endif %}]{% endfor %}"
)


def chunk(thinking, **fields):
    return {"type": "thinking", "thinking": thinking, **fields}


@pytest.mark.parametrize(
    "answer",
    [
        said("assistant", "So.", reasoning="Hm"),
        said("assistant", [chunk("Hm"), {"type": "text", "text": "So."}]),
        said("assistant", [chunk([{"type": "text", "text": "Hm"}], closed=True), "So."]),
    ],
)
def test_reasoning_reaches_a_template_as_a_chunk_or_as_a_field(answer):
    assert render(CHUNKS, user(1), answer) == "[Piece1z][<Hm>So.]"
    assert "[assistant HmSo.]" in render(each(content="m.thinking ~ m.content"), user(1), answer)


def test_a_thinking_chunk_in_the_system_prompt_stays_where_it_is():
    prompt = said("system", ["Do so:", chunk("Hm"), "Answer.", "More."])
    assert "\nDo so:[THINK]Hm[/THINK]Answer.\nMore.<" in render("text only", prompt, user(1))


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (said("user", [chunk("a")]), "only text"),
        (said("assistant", [chunk(5)]), "thinking must be a string"),
        (said("assistant", [chunk("a", closed=False)]), "not closed"),
        (said("assistant", [chunk("a")], reasoning="b"), "both reasoning and thinking chunks"),
    ],
)
def test_a_thinking_chunk_that_cannot_be_shown_is_refused(message, words):
    with pytest.raises(RequestError, match=words):
        render(CHUNKS, user(1), message)


def test_text_beside_a_call_joins_the_reasoning_where_both_are_refused():
    source = refusing("m.content and m.thinking") + each(content="m.content or m.thinking")
    turn = calling(2, content="So.", reasoning="Hm")
    assert f"[assistant Hm\nSo.{CALL}]" in render(source, user(1), turn, result(2))


def test_a_final_message_is_still_continued_after_it_was_joined():
    options = {"continue_final_message": True, "add_generation_prompt": False}
    text = render("strict turns", user(1), assistant(2), assistant(3), **options)
    assert text.endswith("assistant\nPiece2z\n\nPiece3z")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("{", {}),
        ('{"a": [1, "x y', {"a": [1, "x y"]}),
        (" ", {}),
        ("null", {}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ('{"a": "x\ny"}', {"a": "x\ny"}),
        ('{"a": 1}{"a": 2}', {"raw_arguments": '{"a": 1}{"a": 2}'}),
        ('{"a": "D:\\work"}', {"raw_arguments": '{"a": "D:\\work"}'}),
        ("[1]", {"raw_arguments": "[1]"}),
    ],
)
def test_broken_arguments_become_an_object(arguments, shown):
    text = render("everything", user(1), calling(2, arguments=arguments))
    assert text == f"[user Piece1z][assistant ({json.dumps(shown)})]"


def strict_efforts(*known):
    check = f"reasoning_effort is defined and reasoning_effort not in {known}"
    return refusing(check) + "{{ reasoning_effort }}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (strict_efforts("xhigh", "medium", "low"), "low low low medium xhigh xhigh xhigh"),
        (strict_efforts("none", "high"), "none none high high high high high"),
        ("{{ reasoning_effort }}", "low low low medium high high high"),
        ("{{ 'low' if reasoning_effort == 'low' else 'max' }}", "low low low low max max max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(source, expected):
    efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    shown = [render(source, user(1), template_kwargs={"reasoning_effort": e}) for e in efforts]
    assert shown == expected.split()


def test_thinking_is_turned_down_where_it_cannot_be_turned_off():
    off = {"enable_thinking": False}
    assert render("{{ reasoning_effort }}", user(1), template_kwargs=off) == "low"
    source = "{{ reasoning_effort }}{{ enable_thinking }}"
    assert render(source, user(1), template_kwargs=off) == "False"


@pytest.mark.parametrize(("ending", "expected"), [("<think>", "<think>"), ("Think hard.", "")])
def test_the_switch_is_thinking_where_that_opens_the_reasoning(ending, expected):
    source = f"{{{{ '{ending}' if thinking }}}}"
    assert render(source, user(1), template_kwargs={"enable_thinking": True}) == expected
    assert render(source, user(1), template_kwargs={"enable_thinking": False}) == ""


def test_an_effort_that_no_client_has_is_left_to_the_template():
    with pytest.raises(RequestError, match="rejected the messages: no"):
        render(strict_efforts("low", "high"), user(1), template_kwargs={"reasoning_effort": "vast"})
