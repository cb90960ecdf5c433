"""The templates for those of Ollama's models that have only a Go one."""

import pytest

from stoker.checkpoint.ollama.chat_formats import builtin_format
from stoker.protocol.request import ChatPrompt
from stoker.text.chat_template import ChatTemplate

CHAT = [
    {"role": role, "content": text}
    for role, text in [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
]
# By a token of the format.
PROMPTS = {
    "<|im_start|>": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
    "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
    "<|im_sep|>": "<|im_start|>system<|im_sep|>S<|im_end|><|im_start|>user<|im_sep|>U<|im_end|>"
    "<|im_start|>assistant<|im_sep|>A<|im_end|><|im_start|>user<|im_sep|>V<|im_end|>"
    "<|im_start|>assistant<|im_sep|>",
    "<|end|>": "<|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\nA<|end|>\n"
    "<|user|>\nV<|end|>\n<|assistant|>\n",
    "<start_of_turn>": "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n"
    "A<end_of_turn>\n<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
    "<|turn>": "<s><|turn>system\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\nA<turn|>\n"
    "<|turn>user\nV<turn|>\n<|turn>model\n",
    "<|start_header_id|>": "<s><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|start_of_role|>": "<|start_of_role|>system<|end_of_role|>S<|end_of_text|>\n"
    "<|start_of_role|>user<|end_of_role|>U<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>A<|end_of_text|>\n"
    "<|start_of_role|>user<|end_of_role|>V<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>",
    "[SYSTEM_PROMPT]": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>[INST]V[/INST]",
    # After its first message, which has the date.
    "<|channel|>": "<|start|>developer<|message|># Instructions\n\nS\n\n<|end|>"
    "<|start|>user<|message|>U<|end|><|start|>assistant<|channel|>final<|message|>A<|end|>"
    "<|start|>user<|message|>V<|end|><|start|>assistant",
}


def render(tokens, messages, **options):
    source = builtin_format("{{ .Prompt }}", tokens, "llama").source
    template = ChatTemplate({"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})
    return template.render(ChatPrompt(messages, **options))


@pytest.mark.parametrize("token", PROMPTS)
def test_a_chat(token):
    text = render({token}, CHAT)
    assert (text.partition("<|end|>")[2] if token == "<|channel|>" else text) == PROMPTS[token]


@pytest.mark.parametrize("token", PROMPTS)
def test_no_part_of_a_tool_loop_is_left_out(token):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "weather", "description": "Gives forecasts", "parameters": schema}
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        *CHAT,
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "Sleet"},
    ]
    text = render({token}, messages, tools=[{"type": "function", "function": tool}])
    assert text.index("Gives forecasts") < text.index("Oslo") < text.index("Sleet")


def test_the_go_template_chooses_among_the_formats_that_the_vocabulary_has():
    tokens = {"<|start_header_id|>", "<|im_start|>"}
    assert builtin_format("<|im_start|>user\n{{ .Prompt }}", tokens, "llama").title == "ChatML"
    assert builtin_format("{{ .Prompt }}", tokens, "llama").title == "Llama 3"
    assert builtin_format("### User: {{ .Prompt }}", tokens, "llama") is None
