"""Chat templates for the models of Ollama's that have no Jinja one, and the choice among them.

Ollama's converter copies no chat_template.jinja, and Ollama then uses a Go template, or code.
"""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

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
_GEMMA4_THINKING = (
    "{% if enable_thinking %}{% set own = messages[0].role == 'system' %}"
    r"{% set text = '<|think|>\n' + (messages[0].content if own else '') %}"
    "{% set messages = [{'role': 'system', 'content': text}] + messages[own | int:] %}{% endif %}"
)
_MISTRAL = (
    _BOS + "{% for message in messages %}"
    "{% if message.role == 'system' %}"
    "{{ '[SYSTEM_PROMPT]' + message.content + '[/SYSTEM_PROMPT]' }}"
    "{% elif message.role == 'user' %}{{ '[INST]' + message.content + '[/INST]' }}"
    "{% elif message.role == 'assistant' %}{{ message.content + eos_token }}"
    "{% else %}{{ raise_exception('this format has no such role') }}{% endif %}{% endfor %}"
)
_HARMONY = r"""
{%- macro type_of(schema) -%}
  {%- if schema.enum -%}{{ schema.enum | map('tojson') | join(' | ') }}
  {%- elif schema.type == 'array' and schema['items'] -%}{{ type_of(schema['items']) }}[]
  {%- elif schema.type in ['integer', 'number'] -%}number
  {%- elif schema.type in ['string', 'boolean'] -%}{{ schema.type }}
  {%- else -%}{{ schema | tojson }}
  {%- endif -%}
{%- endmacro -%}
{{- '<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n' -}}
{{- 'Knowledge cutoff: 2024-06\nCurrent date: ' + strftime_now('%Y-%m-%d') -}}
{{- '\n\nReasoning: ' + reasoning_effort | default('medium') + '\n\n# Valid channels: ' -}}
{{- 'analysis, commentary, final. Channel must be included for every message.' -}}
{%- if tools -%}
  {{- "\nCalls to these tools must go to the commentary channel: 'functions'." -}}
{%- endif -%}
<|end|>
{%- set has_system = messages[0].role in ['system', 'developer'] -%}
{%- if has_system or tools -%}
  <|start|>developer<|message|>
  {%- if has_system -%}{{ '# Instructions\n\n' + messages[0].content + '\n\n' }}{%- endif -%}
  {%- if tools -%}
    {{- '# Tools\n\n## functions\n\nnamespace functions {\n\n' -}}
    {%- for tool in tools | map(attribute='function') -%}
      {{- '// ' + tool.description | default('', true) + '\ntype ' + tool.name + ' = (' -}}
      {%- if tool.parameters and tool.parameters.properties -%}
        {{- '_: {\n' -}}
        {%- for name, schema in tool.parameters.properties.items() -%}
          {%- if schema.description -%}{{ '// ' + schema.description + '\n' }}{%- endif -%}
          {{- name + ('' if name in tool.parameters.required | default([]) else '?') -}}
          {{- ': ' + type_of(schema) + ',\n' -}}
        {%- endfor -%}
        {{- '}' -}}
      {%- endif -%}
      {{- ') => any;\n\n' -}}
    {%- endfor -%}
    {{- '} // namespace functions' -}}
  {%- endif -%}
  <|end|>
{%- endif -%}
{%- set last = namespace(call='', answer=-1) -%}
{%- for message in messages -%}
  {%- if message.role == 'assistant' and not message.tool_calls -%}
    {%- set last.answer = loop.index0 -%}
  {%- endif -%}
{%- endfor -%}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {{- '<|start|>user<|message|>' + message.content + '<|end|>' -}}
  {%- elif message.role == 'tool' -%}
    {{- '<|start|>functions.' + last.call + ' to=assistant<|channel|>commentary<|message|>' -}}
    {{- message.content | tojson + '<|end|>' -}}
  {%- elif message.tool_calls -%}
    {%- if message.thinking and loop.index0 > last.answer -%}
      {{- '<|start|>assistant<|channel|>analysis<|message|>' + message.thinking + '<|end|>' -}}
    {%- endif -%}
    {%- if message.content -%}
      {{- '<|start|>assistant<|channel|>commentary<|message|>' + message.content + '<|end|>' -}}
    {%- endif -%}
    {%- set call = message.tool_calls[0].function -%}
    {%- set last.call = call.name -%}
    {{- '<|start|>assistant to=functions.' + call.name + '<|channel|>commentary json<|message|>' -}}
    {{- call.arguments | tojson + '<|call|>' -}}
  {%- elif message.role == 'assistant' -%}
    {{- '<|start|>assistant<|channel|>final<|message|>' + message.content + '<|end|>' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}<|start|>assistant{%- endif -%}
""".strip()

_CHATML = _turns("<|im_start|>{}\n", "<|im_end|>\n")
_FORMATS = [
    ChatFormat("gpt-oss", "<|channel|>", _HARMONY),
    ChatFormat(
        "Gemma 4", "<|turn>", _turns("<|turn>{}\n", "<turn|>\n", _GEMMA4_THINKING + _BOS, "model")
    ),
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
    ChatFormat("ChatML", "<|im_start|>", _CHATML),
    ChatFormat("Mistral", "[SYSTEM_PROMPT]", _MISTRAL),
    ChatFormat("Phi-3", "<|end|>", _turns("<|{}|>\n", "<|end|>\n")),
]
_NO_THOUGHTS = (
    "{% if add_generation_prompt and enable_thinking is false %}"
    r"{{ '<think>\n\n</think>\n\n' }}"
)


def builtin_format(
    go_template: str, tokens: Collection[str], architecture: str
) -> ChatFormat | None:
    """The one that the Go template spells, or if that has no text, the one that has its tokens."""
    text = _GO_ACTION.sub("", go_template).strip()
    fitting = (each for each in _FORMATS if each.sign in tokens and (each.sign in text or not text))
    if (found := next(fitting, None)) is None:
        return None
    # The renderer learns from a template's text how the model writes calls and reasoning.
    source = found.source
    if found.title == "Gemma 4":
        source += '{# <|tool_call> <|"|> <|channel>thought <channel|> #}'
    elif found.title == "ChatML":
        is_qwen3_5 = architecture.startswith("qwen35")
        if "<tool_call>" in tokens:
            source += "{# <tool_call> <function= #}" if is_qwen3_5 else "{# <tool_call> #}"
        if "<think>" in tokens:
            opening = r"{% elif add_generation_prompt %}{{ '<think>\n' }}" * is_qwen3_5
            source += _NO_THOUGHTS + opening + "{% endif %}"
        if architecture.startswith("lfm2"):
            source = _BOS + source
    return found._replace(source=source)


def foreign_markup(go_template: str, jinja: str, special_tokens: Collection[str]) -> list[str]:
    """The tags and headings that the Go template writes, and the Jinja one does not."""
    found = dict.fromkeys(_MARKUP.findall(_GO_ACTION.sub("\n", go_template)))
    return [tag for tag in found if tag not in jinja and tag not in special_tokens]
