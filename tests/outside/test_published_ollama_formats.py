"""Our templates for Ollama's models, against their vendors' own in the `trl` package."""

import os
import re
from pathlib import Path

import pytest
from support.conversations import AWKWARD, lost

from stoker.checkpoint.ollama.chat_formats import builtin_format
from stoker.protocol.request import ChatPrompt
from stoker.text.chat_template import ChatTemplate

pytestmark = pytest.mark.outside

FOLDER = Path(os.environ.get("TRL_PATH", "absent"), "trl/chat_templates")
QWEN = {"<|im_start|>", "<tool_call>", "<think>"}
# By the vendor's template: the vocabulary's tokens, and the architecture.
MODELS = {
    "gptoss": ({"<|channel|>"}, "gpt-oss"),
    "gemma3": ({"<start_of_turn>"}, "gemma3"),
    "gemma4": ({"<|turn>"}, "gemma4"),
    "llama3": ({"<|start_header_id|>"}, "llama"),
    "lfm2": ({"<|im_start|>"}, "lfm2"),
    "phi3_5": ({"<|end|>"}, "phi3"),
    "phi4": ({"<|im_start|>", "<|im_sep|>"}, "phi3"),
    "phi4_mini": ({"<|end|>", "<|tool|>"}, "phi3"),
    "qwen3": (QWEN, "qwen3"),
    "qwen3_5_think": (QWEN, "qwen35"),
}
CHAT = [
    {"role": role, "content": text}
    for role, text in [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
]


def templates(name):
    sources = builtin_format("", *MODELS[name]).source, (FOLDER / f"{name}.jinja").read_text()
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return [ChatTemplate({"default": source}, tokens) for source in sources]


@pytest.mark.parametrize("name", MODELS)
def test_a_chat_is_the_vendors_and_no_awkward_one_loses_anything(name):
    ours, theirs = templates(name)
    for messages in CHAT, CHAT[1:2]:
        for options in {}, {"enable_thinking": True}, {"enable_thinking": False}:
            chat = ChatPrompt(messages, template_kwargs=options)
            assert ours.render(chat) == theirs.render(chat)
    assert not [title for title, chat in AWKWARD.items() if lost(chat, ours.render(chat))]


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_5_think"])
def test_a_tool_loop_that_is_not_in_json_is_the_vendors(name):
    properties = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer"}}
    if name == "gptoss":  # Gemma's own leaves a default out
        properties["days"]["default"] = 3
    schema = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": "weather", "description": "Gives forecasts", "parameters": schema}
    called = {"name": "weather", "arguments": '{"city": "Oslo", "days": 2}'}
    call = {"id": "abcdefghi", "type": "function", "function": called}
    messages = [
        *CHAT,
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Sleet"},
    ]
    ours, theirs = templates(name)
    assert ours.dialect == theirs.dialect
    for more in [], CHAT[2:]:
        chat = ChatPrompt(messages + more, tools=[{"type": "function", "function": function}])
        # Qwen's instructions are in words, and ours in others, around the same list and example.
        texts = [
            re.sub(r"(?s)# Tools.*?(<tools>.*</tools>).*?<function=.*?\n\nS<", r"\1", text)
            for text in (ours.render(chat), theirs.render(chat))
        ]
        assert texts[0] == texts[1]
