"""Chat templates for the models of Ollama's that have no Jinja one, and the choice among them.

Ollama's converter copies no chat_template.jinja, and Ollama then uses a Go template, or code.
"""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

from stoker.checkpoint.ollama.tool_templates import GEMMA4, HARMONY, QWEN3_5

_GO_ACTION = re.compile(r"\{\{.*?\}\}", re.DOTALL)
_MARKUP = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,40}\]|^#{3} \w+", re.MULTILINE)


class ChatFormat(NamedTuple):
    title: str
    sign: str  # a token that only this format has
    source: str


def _turns(start: str, end: str, first: str = "", assistant: str = "assistant") -> str:
    """`start` has {} for the role. The renderer fits calls and their results in as text."""
    before, after = map(json.dumps, start.split("{}"))
    return (
        f"{first}{{% for message in messages %}}"
        "{% if message.role not in ['system', 'user', 'assistant'] %}"
        "{{ raise_exception('this format has no such role') }}{% endif %}"
        f"{{% set role = '{assistant}' if message.role == 'assistant' else message.role %}}"
        f"{{{{ {before} + role + {after} + message.content + {json.dumps(end)} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {before} + '{assistant}' + {after} }}}}{{% endif %}}"
    )


_BOS = "{{ bos_token }}"
_NO_SYSTEM = (
    "{% if messages | selectattr('role', 'eq', 'system') | list %}"
    "{{ raise_exception('this format has no system role') }}{% endif %}"
)
_MISTRAL = (
    _BOS + "{% for message in messages %}"
    "{% if message.role == 'system' %}"
    "{{ '[SYSTEM_PROMPT]' + message.content + '[/SYSTEM_PROMPT]' }}"
    "{% elif message.role == 'user' %}{{ '[INST]' + message.content + '[/INST]' }}"
    "{% elif message.role == 'assistant' %}{{ message.content + eos_token }}"
    "{% else %}{{ raise_exception('this format has no such role') }}{% endif %}{% endfor %}"
)
_FORMATS = [
    ChatFormat("gpt-oss", "<|channel|>", HARMONY),
    ChatFormat("Gemma 4", "<|turn>", GEMMA4),
    ChatFormat(
        "Gemma 3",
        "<start_of_turn>",
        _turns("<start_of_turn>{}\n", "<end_of_turn>\n", _NO_SYSTEM + _BOS, "model"),
    ),
    ChatFormat(
        "Llama 3",
        "<|start_header_id|>",
        _turns("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", _BOS),
    ),
    ChatFormat(
        "Granite",
        "<|start_of_role|>",
        _turns("<|start_of_role|>{}<|end_of_role|>", "<|end_of_text|>\n"),
    ),
    ChatFormat("Phi-4", "<|im_sep|>", _turns("<|im_start|>{}<|im_sep|>", "<|im_end|>")),
    ChatFormat("ChatML", "<|im_start|>", _turns("<|im_start|>{}\n", "<|im_end|>\n")),
    ChatFormat("Mistral", "[SYSTEM_PROMPT]", _MISTRAL),
    ChatFormat("Phi-3", "<|end|>", _turns("<|{}|>\n", "<|end|>\n")),
]
_NO_THOUGHTS = (
    "{% if add_generation_prompt and enable_thinking is false %}"
    r"{{ '<think>\n\n</think>\n\n' }}{% endif %}"
)


def builtin_format(
    go_template: str, tokens: Collection[str], architecture: str
) -> ChatFormat | None:
    """The one that the Go template spells, or if that has no text, the one that has its tokens."""
    text = _GO_ACTION.sub("", go_template).strip()
    fitting = (each for each in _FORMATS if each.sign in tokens and (each.sign in text or not text))
    if (found := next(fitting, None)) is None:
        return None
    if found.title == "Phi-3" and "<|tool|>" in tokens:
        return found._replace(title="Phi-4 mini", source=_turns("<|{}|>", "<|end|>"))
    if found.title != "ChatML":
        return found
    if architecture.startswith("qwen35") and "<think>" in tokens:
        return found._replace(title="Qwen3.5", source=QWEN3_5)
    # The renderer learns from a template's text how the model writes calls and reasoning.
    source = _BOS * architecture.startswith("lfm2") + found.source
    source += "{# <tool_call> #}" * ("<tool_call>" in tokens) + _NO_THOUGHTS * ("<think>" in tokens)
    return found._replace(source=source)


def foreign_markup(go_template: str, jinja: str, special_tokens: Collection[str]) -> list[str]:
    """The tags and headings that the Go template writes, and the Jinja one does not."""
    found = dict.fromkeys(_MARKUP.findall(_GO_ACTION.sub("\n", go_template)))
    return [tag for tag in found if tag not in jinja and tag not in special_tokens]
