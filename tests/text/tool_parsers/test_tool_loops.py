"""A whole tool loop in each format and each API, through a router."""

import json
import shutil
from typing import NamedTuple

import anthropic
import pytest
import transformers
from support.routing import Router
from support.scripted import SCRIPTED_STOKER
from support.server import Server

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "f", "description": "Rain", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
USER = {"role": "user", "content": "Hi"}
ARGUMENTS = {"city": "Köln"}
CALL = {"type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
CALL_JSON = json.dumps(CALL["function"], ensure_ascii=False)
RESULT = {"role": "tool", "content": "wet"}
WITH_REASONING = {"role": "assistant", "content": "", "thinking": "Hm", "tool_calls": [CALL]}
TURNS = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}|{{ m.thinking }}|{{ m.content }}"
    "{% for c in m.tool_calls %}|{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}]{% endfor %}"
)
CONTENT_ONLY = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}|{{ m.content }}]{% endfor %}"
)


class Family(NamedTuple):
    template: str
    calling: str  # what the model says in the first turn
    answering: str  # and in the second
    history: list  # what transformers is given for the second, after the user's message
    reasoning: str = "Hm"


FAMILIES = {
    "gpt-oss": Family(
        "{# <|channel|> <|message|> #}" + TURNS + "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.f <|constrain|>json<|message|>{"city":"Köln"}<|call|>',
        "<|channel|>final<|message|>Wet.<|return|>",
        [WITH_REASONING, RESULT],
    ),
    "gemma4": Family(
        '{# <|tool_call> <|"|> <channel|> #}' + TURNS,
        '<|channel>thought\nHm\n<channel|><|tool_call>call:f{city:<|"|>Köln<|"|>}<tool_call|>',
        "<|channel>thought\n<channel|>Wet.",
        [WITH_REASONING, RESULT],
    ),
    "qwen3.5": Family(
        "{# <tool_call> <function= #}" + TURNS + "{{ '<think>\\n' }}",
        "Hm\n</think>\n\n<tool_call>\n<function=f>\n<parameter=city>\nKöln\n</parameter>\n"
        "</function>\n</tool_call>",
        "</think>\n\nWet.",
        [WITH_REASONING, RESULT],
    ),
    "granite3": Family(
        "{# <|tool_call|> #}" + CONTENT_ONLY,
        f"<|tool_call|>[{CALL_JSON}]",
        "Wet.",
        [{"role": "assistant", "content": f"<|tool_call|>[{CALL_JSON}]"}, RESULT],
        "",
    ),
    "gemma3": Family(
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('take turns') }}{% endif %}{% endfor %}" + CONTENT_ONLY,
        CALL_JSON,
        "Wet.",
        [
            {"role": "assistant", "content": CALL_JSON},
            {"role": "user", "content": "Result of f:\nwet"},
        ],
        "",
    ),
}


@pytest.fixture(scope="module")
def router(markup_model, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("family") / name for name in FAMILIES]
    for folder in folders:
        shutil.copytree(markup_model, folder)
        (folder / "chat_template.jinja").write_text(FAMILIES[folder.name].template)
    names = [part for name in FAMILIES for part in ("--served-model-name", name)]
    with (
        Server(*folders, *names, "--kv-cache-tokens", 2048, program=SCRIPTED_STOKER) as worker,
        Router([worker]) as running,
    ):
        yield running


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture
def family(name):
    return FAMILIES[name]


@pytest.fixture(scope="module")
def oracle(markup_model):
    return transformers.PreTrainedTokenizerFast.from_pretrained(markup_model)


@pytest.fixture
def second_prompt(oracle, family):
    messages = [USER, *family.history]
    return oracle.apply_chat_template(messages, TOOLS, chat_template=family.template)["input_ids"]


def saying(script, **more):
    return {"extra_body": {"cache_salt": f"say:{script}", **more}}


def test_chat_completions(router, name, family, second_prompt):
    chat, request = router.client.chat.completions, {"model": name, "tools": TOOLS}
    first = chat.create(
        **request, **saying(family.calling), messages=[USER], tool_choice="required"
    ).choices[0]
    (call,) = first.message.tool_calls
    assert (json.loads(call.function.arguments), first.finish_reason) == (ARGUMENTS, "tool_calls")
    messages = [USER, first.message, RESULT | {"tool_call_id": call.id}]
    script = saying(family.answering, return_token_ids=True)
    second = chat.create(**request, **script, messages=messages)
    assert (second.choices[0].message.content, second.prompt_token_ids) == ("Wet.", second_prompt)


def test_responses(router, name, family, second_prompt):
    responses = router.client.responses
    request = {"model": name, "tools": [{"type": "function", **FUNCTION}]}
    named = {"type": "function", "name": "f"}
    with responses.stream(**request, **saying(family.calling), input="Hi", tool_choice=named) as s:
        *thoughts, call = output = s.get_final_response().output
    assert "".join(each.content[0].text for each in thoughts) == family.reasoning
    assert json.loads(call.arguments) == ARGUMENTS
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    second = responses.create(**request, **saying(family.answering), input=[USER, *output, result])
    assert (second.output_text, second.usage.input_tokens) == ("Wet.", len(second_prompt))


def test_messages(router, name, family, second_prompt):
    messages = anthropic.Anthropic(base_url=router.url, api_key="none", max_retries=0).messages
    tool = {"name": "f", "description": "Rain", "input_schema": SCHEMA}
    request = {"model": name, "tools": [tool], "max_tokens": 200}
    with messages.stream(
        **request, **saying(family.calling), messages=[USER], tool_choice={"type": "any"}
    ) as stream:
        *thoughts, call = content = stream.get_final_message().content
    assert ("".join(each.thinking for each in thoughts), call.input) == (
        family.reasoning,
        ARGUMENTS,
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "wet"}
    turns = [USER, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    second = messages.create(**request, **saying(family.answering), messages=turns)
    assert [block.text for block in second.content] == ["Wet."]
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == len(second_prompt)
