"""Chat prompts, against transformers."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import transformers
from support.tokenizers_in_use import GRANITE, SMOLLM, download_tokenizer

from stoker import RequestError, StokerError
from stoker.protocol.request import ChatPrompt, TextPrompt
from stoker.text.chat_template import ChatTemplate, find_sources
from stoker.text.renderer import AS_IN_TRANSFORMERS, Renderer


def load(*where):
    return ChatTemplate(find_sources(*where), {})


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def calling(arguments):
    function = {"name": "weather", "arguments": arguments}
    call = {"id": "1", "type": "function", "function": function}
    return [user("Rain?"), {**assistant(""), "tool_calls": [call]}, {**user("no"), "role": "tool"}]


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "<b>Météo</b> & 'more'",
            "parameters": {"type": "object", "properties": {"z": {}, "city": {"type": "string"}}},
        },
    }
]
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
CHATS = {
    "one message": ([user("Hello")], {}),
    "turns": ([{**user("Be brief."), "role": "system"}, user("a"), assistant("b"), user("c")], {}),
    "awkward text": ([user("  12345 é é 日本語 🙂\r\n\t{{ x }} <|im_end I'LL  ")], {}),
    "no generation prompt": ([user("a"), assistant("b")], {"add_generation_prompt": False}),
    "tools": ([user("Rain?")], {"tools": TOOLS}),
    "tool call": (calling({"city": "Köln"}), {"tools": TOOLS}),
    "documents": ([user("Who?")], {"documents": [{"title": "t", "text": "Ünï <x>"}]}),
    "continued": ([user("a"), assistant("The answer is")], CONTINUE),
    "continued after a space": ([user("a"), assistant("The answer is ")], CONTINUE),
}


@pytest.fixture(scope="module", params=[SMOLLM, GRANITE])
def pair(request):
    folder = download_tokenizer(request.param)
    # This class reads tokenizer.json as it is. AutoTokenizer rebuilds SmolLM2's without the step
    # that splits digits, with which the model was trained.
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return Renderer.load(folder, 2**20), oracle


@pytest.fixture(scope="module")
def granite():
    return load(download_tokenizer(GRANITE), {})


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return transformers.AutoTokenizer.from_pretrained(tiny_llama)


def render(source, messages=None, **options):
    """Without adaptation: most of these templates show too little of a conversation."""
    template = ChatTemplate({"default": source}, {"eos_token": "<|im_end|>"})
    return template.render(ChatPrompt(messages or [user("hi")], **options), adapts=False)


@pytest.mark.parametrize(("messages", "options"), CHATS.values(), ids=CHATS)
def test_real_templates_give_the_same_tokens(pair, messages, options):
    renderer, oracle = pair
    if {"tools", "documents"} & options.keys() and "granite" not in oracle.name_or_path:
        renderer = Renderer.load(Path(oracle.name_or_path), options=AS_IN_TRANSFORMERS)
    before = copy.deepcopy(messages)
    expected = oracle.apply_chat_template(messages, **{"add_generation_prompt": True, **options})
    assert renderer.encode(ChatPrompt(messages, **options)) == expected["input_ids"]
    assert messages == before


@pytest.mark.parametrize("text", ["Hello world", " 1234567 +  89\n\n\n x", "日本語🙂<|endoftext|>"])
def test_plain_text_gives_the_same_tokens(pair, text):
    renderer, oracle = pair
    assert renderer.encode(TextPrompt(text)) == oracle.encode(text)


def test_content_parts_reach_a_template_that_reads_them_and_are_joined_for_others(pair):
    renderer, oracle = pair
    content = PARTS if "granite" in oracle.name_or_path else "one\ntwo"
    expected = oracle.apply_chat_template([user(content)], add_generation_prompt=True)
    assert renderer.encode(ChatPrompt([user(PARTS)])) == expected["input_ids"]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {% if m.role == 'user' %}\n {{ m.content }}\n  {% endif %}\n"
        "{% endfor %}\n{{ eos_token }}\n",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}"
        "{% break %}{% endfor %}",
        "{% generation %}{{ messages[1].content }}{% endgeneration %}!",
        "{{ tools | tojson }}{{ tools | tojson(indent=2) }}"
        "{{ tools | tojson(separators=(',', ':'), sort_keys=true) }}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}"
        "{{ ns.n }}{{ dict(a=1) }}{{ dict.fromkeys('ab') }}",
        "{{ strftime_now('%Y') }} {{ enable_thinking }} {{ unset is defined }} {{ documents }}",
    ],
)
def test_the_jinja_dialect_is_that_of_transformers(oracle, source):
    messages = [user("a"), assistant("b"), user("c")]
    expected = oracle.apply_chat_template(
        messages, TOOLS, chat_template=source, tokenize=False, enable_thinking=False
    )
    kwargs = {"enable_thinking": False}
    assert render(source, messages, tools=TOOLS, template_kwargs=kwargs) == expected


def test_continuing_follows_a_template_that_trims(oracle):
    source = "{% for m in messages %}{{ m.content | trim }}<end>{% endfor %}"
    messages = [user("a"), assistant("b  ")]
    expected = oracle.apply_chat_template(
        messages, chat_template=source, tokenize=False, **CONTINUE
    )
    assert render(source, messages, **CONTINUE) == expected == "a<end>b"


def test_arguments_sent_as_json_text_become_objects():
    source = "{{ messages[1].tool_calls[0].function.arguments.city }}"
    assert render(source, calling('{"city": "Köln"}')) == "Köln"


def test_the_developer_role_is_system_unless_the_template_knows_it():
    messages = [{**user("x"), "role": "developer"}]
    assert render("{{ messages[0].role }}", messages) == "system"
    assert render("{{ messages[0].role == 'developer' }}", messages) == "True"


def test_a_message_that_the_template_would_skip_is_refused(granite):
    messages = [user("Hello"), {"role": "human", "content": "This would be lost"}]
    with pytest.raises(RequestError, match=r"leaves out messages\[1\].*'human'"):
        granite.render(ChatPrompt(messages))
    assert "lost" in render("{% for m in messages %}{{ m.content }}{% endfor %}", messages)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], role='x') }}",
        "{{ namespace(__html__=1) }}",
        "{% include 'config.json' %}",
        "{{ range(10**9) | list }}",
    ],
)
def test_the_sandbox_refuses(source):
    with pytest.raises(RequestError, match="the chat template rejected"):
        render(source)


def test_a_templates_own_complaint_reaches_the_user():
    with pytest.raises(RequestError, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


def test_invalid_jinja_is_reported_with_its_line():
    with pytest.raises(StokerError, match="line 2"):
        render("fine\n{% if %}")


@pytest.mark.parametrize("saved", [b"A\n{{ 1 }}\n", b"\xef\xbb\xbfA\r\n{{ 1 }}\r\n"])
def test_a_template_file_wins_and_may_come_from_windows(tmp_path, saved):
    (tmp_path / "chat_template.jinja").write_bytes(saved)
    own = load(tmp_path, {"chat_template": "{{ 2 }}"})
    given = load(tmp_path / "x", {}, str(tmp_path / "chat_template.jinja"))
    assert own.render(ChatPrompt([user("")])) == given.render(ChatPrompt([user("")])) == "A\n1"


def test_named_templates_are_chosen_by_the_presence_of_tools(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    template = load(tmp_path, {"chat_template": named})
    assert template.render(ChatPrompt([user("")])) == "plain"
    assert template.render(ChatPrompt([user("")], tools=TOOLS)) == "tools"


def test_a_mistyped_path_is_not_taken_for_a_template(tmp_path):
    with pytest.raises(StokerError, match=r"cannot read templte\.jinja"):
        load(tmp_path, {}, "templte.jinja")


def test_a_model_without_a_template_says_what_to_do(tmp_path):
    with pytest.raises(RequestError, match="--chat-template"):
        load(tmp_path, {}).render(ChatPrompt([user("a")]))


def test_truncation_left_in_a_tokenizer_cuts_no_prompt(tiny_llama, tmp_path, oracle):
    path = shutil.copytree(tiny_llama, tmp_path / "model") / "tokenizer.json"
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    path.write_text(json.dumps({**json.loads(path.read_text()), "truncation": truncation}))
    text = "far more than two tokens"
    assert Renderer.load(path.parent, 403).encode(TextPrompt(text)) == oracle.encode(text)
