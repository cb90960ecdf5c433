"""Conversations that a template would refuse, or show only in part."""

import pytest

from stoker import RequestError
from stoker.core.request import ChatPrompt
from stoker.text.chat_template import ChatTemplate

CALLS = "{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}"
EACH = (
    "{% for m in messages %}[{{ m.role }} {{ m.thinking }}|{{ m.content }}|"
    + CALLS
    + "]{% endfor %}"
)
HARMONY = "{# <|start|> <|channel|> <|message|> #}"
GEMMA = '{# <|tool_call> <|"|> #}'
USER = {"role": "user", "content": "Hi"}


def render(source, messages, **options):
    return ChatTemplate({"default": source}, {}).render(ChatPrompt(messages, **options))


def calling(*ids, arguments="{}", **fields):
    calls = [{"id": id_, "function": {"name": "f", "arguments": arguments}} for id_ in ids]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(id_):
    return {"role": "tool", "tool_call_id": id_, "content": id_.upper()}


@pytest.mark.parametrize(
    ("cut", "closed"),
    [("{", "{}"), ('{"a": [1, "x y', '{"a": [1, "x y"]}'), ('{"a": 1, "b', '{"a": 1}')],
)
def test_a_call_that_was_cut_off_is_closed(cut, closed):
    assert render(EACH, [calling("a", arguments=cut)]) == f"[assistant ||a{closed}]"


@pytest.mark.parametrize("arguments", ['{"a": 1} more', "{a: 1", '["a"', " "])
def test_other_arguments_that_are_not_json_are_refused(arguments):
    with pytest.raises(RequestError, match="not JSON"):
        render(EACH, [calling("a", arguments=arguments)])


def test_harmony_gets_one_call_at_a_time_and_a_preamble_among_the_thoughts():
    turn = calling("a", "b", "c", content="So.", reasoning="Hm")
    assert render(HARMONY + EACH, [turn, result("b"), result("a"), USER]) == (
        "[assistant Hm\nSo.||b{}][tool |B|][assistant ||a{}][tool |A|][assistant ||c{}][user |Hi|]"
    )


def test_harmony_gets_one_system_message():
    messages = [{"role": "system", "content": "a"}, USER, {"role": "developer", "content": "b"}]
    assert render(HARMONY + EACH, messages) == "[system |a\n\nb|][user |Hi|]"


def test_harmony_gets_a_description_and_an_effort_that_it_knows():
    source = HARMONY + "{{ tools[0].function.description + reasoning_effort }}"
    tools = [{"function": {"name": "f"}}]
    for given, effort in [("none", "low"), ("medium", "medium"), ("max", "high")]:
        options = {"reasoning_effort": given}
        assert render(source, [USER], tools=tools, template_kwargs=options) == effort
    assert render(source, [USER], tools=tools, template_kwargs={"enable_thinking": False}) == "low"


def test_gemma_gets_a_preamble_apart_only_if_it_would_show_it_after_the_results():
    messages = [calling("a", content="So.", reasoning="Hm"), result("a")]
    assert render(GEMMA + EACH, messages) == "[assistant Hm|So.|a{}][tool |A|]"
    text_last = (
        "{% for m in messages if m.role != 'tool' %}[{{ m.thinking }}"
        "{% if m.tool_calls %}={{ messages[-1].content }}{% endif %}{{ m.content }}]{% endfor %}"
    )
    assert render(GEMMA + text_last, messages) == "[HmSo.][=A]"


def test_a_template_that_refuses_a_later_system_message_gets_it_first():
    strict = "{% if messages[-1].role == 'system' %}{{ raise_exception('late') }}{% endif %}"
    messages = [USER, {"role": "system", "content": "a"}]
    assert render(EACH, messages) == "[user |Hi|][system |a|]"
    assert render(strict + EACH, messages) == "[system |a|][user |Hi|]"


def test_a_template_that_refuses_results_gets_them_from_the_user():
    source = (
        "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.role }} {{ m.content }}]{% endfor %}"
    )
    spelled = '{"name": "f", "arguments": {}}'
    assert render(source, [calling("a", "b", content="So."), result("a"), result("b"), USER]) == (
        f"[assistant So.\n{spelled}\n{spelled}][user A\n\nB\n\nHi]"
    )


def test_gemma3_gets_every_part_of_a_system_message():
    source = (
        "<start_of_turn>{% set content = messages[0].content %}{% if content is string %}"
        "{{ content }}{% else %}{% for part in content[:1] %}{{ part.text }}{% endfor %}{% endif %}"
        "{% for part in messages[1].content %}{% endfor %}"
    )
    messages = [{"role": "system", "content": ["a", "b"]}, USER]
    assert render(source, messages) == "<start_of_turn>a\nb"
