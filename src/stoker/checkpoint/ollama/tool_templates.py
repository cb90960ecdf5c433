"""Chat templates for the formats whose calls are not JSON, which the renderer cannot write."""

HARMONY = r"""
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
          {{- ': ' + type_of(schema) -}}
          {%- if 'default' in schema -%}, // default: {{ schema.default | tojson }}{%- endif -%}
          {{- ',\n' -}}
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

# Reasoning is shown only for the calls since the user last spoke.
_LAST_QUESTION = r"""
{%- set last = namespace(question=-1, role='', calls=[]) -%}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}{%- set last.question = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- set has_system = messages[0].role == 'system' -%}
""".strip()

# Calls, their results and the answer to those are all one turn of the model's.
GEMMA4 = (
    _LAST_QUESTION
    + r"""
{%- macro spell(given, is_schema=false) -%}
  {%- if given is string -%}<|"|>{{ given }}<|"|>
  {%- elif given is mapping -%}
    {{- '{' -}}
    {%- for key, each in given | dictsort -%}
      {%- set is_type = is_schema and key == 'type' and each is string -%}
      {{- key + ':' + spell(each | upper if is_type else each, is_schema) -}}
      {{- ',' * (not loop.last) -}}
    {%- endfor -%}
    {{- '}' -}}
  {%- elif given is sequence -%}
    [{%- for each in given -%}{{ spell(each, is_schema) + ',' * (not loop.last) }}{%- endfor -%}]
  {%- else -%}{{ given | tojson }}
  {%- endif -%}
{%- endmacro -%}
{{- bos_token -}}
{%- if has_system or tools or enable_thinking -%}
  {{- '<|turn>system\n' + ('<|think|>\n' if enable_thinking else '') -}}
  {{- messages[0].content if has_system else '' -}}
  {%- for tool in (tools or []) | map(attribute='function') -%}
    {%- set parts = {'description': tool.description or '', 'parameters': tool.parameters or {}} -%}
    {{- '<|tool>declaration:' + tool.name + spell(parts, true) + '<tool|>' -}}
  {%- endfor -%}
  {{- '<turn|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {%- set call = last.calls | selectattr('id', 'eq', message.tool_call_id) | first -%}
    {{- '<|tool_response>response:' + call.function.name -}}
    {{- spell({'value': message.content + ''}) + '<tool_response|>' -}}
  {%- elif message.role not in ['system', 'user', 'assistant'] -%}
    {{- raise_exception('this format has no such role') -}}
  {%- elif not (loop.first and has_system) -%}
    {%- if not (last.role == 'tool' and message.role == 'assistant') -%}
      {{- '<turn|>\n' if last.calls else '' -}}
      {{- '<|turn>' + message.role | replace('assistant', 'model') + '\n' -}}
    {%- endif -%}
    {%- set last.calls = message.tool_calls or [] -%}
    {%- if message.reasoning_content and last.calls and loop.index0 > last.question -%}
      {{- '<|channel>thought\n' + message.reasoning_content + '\n<channel|>' -}}
    {%- endif -%}
    {{- message.content + '' -}}
    {%- for call in last.calls | map(attribute='function') -%}
      {{- '<|tool_call>call:' + call.name + spell(call.arguments) + '<tool_call|>' -}}
    {%- endfor -%}
    {{- '' if last.calls else '<turn|>\n' -}}
  {%- endif -%}
  {%- set last.role = message.role -%}
{%- endfor -%}
{%- if add_generation_prompt and last.role != 'tool' -%}
  {{- ('<turn|>\n' if last.calls else '') + '<|turn>model\n' -}}
{%- endif -%}
""".strip()
)

QWEN3_5 = (
    _LAST_QUESTION
    + r"""
{%- macro spell(name, arguments) -%}
  {{- '<tool_call>\n<function=' + name + '>\n' -}}
  {%- for key, each in arguments.items() -%}
    {{- '<parameter=' + key + '>\n' + (each if each is string else each | tojson) -}}
    {{- '\n</parameter>\n' -}}
  {%- endfor -%}
  {{- '</function>\n</tool_call>' -}}
{%- endmacro -%}
{%- if has_system or tools -%}
  {{- '<|im_start|>system\n' -}}
  {%- if tools -%}
    {{- '# Tools\n\nYou can call these functions:\n\n<tools>\n' -}}
    {{- tools | map('tojson') | join('\n') + '\n</tools>\n\n' -}}
    {{- 'To call a function, end your answer with:\n\n' -}}
    {{- spell('function_name', {'argument_name': 'value'}) + '\n\n' * has_system -}}
  {%- endif -%}
  {{- (messages[0].content if has_system else '') + '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {{- '' if last.role == 'tool' else '<|im_start|>user' -}}
    {{- '\n<tool_response>\n' + message.content + '\n</tool_response>' -}}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' else '' -}}
  {%- elif message.role not in ['system', 'user', 'assistant'] -%}
    {{- raise_exception('this format has no such role') -}}
  {%- elif not (loop.first and has_system) -%}
    {{- '<|im_start|>' + message.role + '\n' -}}
    {%- if message.role == 'assistant' and loop.index0 > last.question -%}
      {{- '<think>\n' + (message.reasoning_content or '') + '\n</think>\n\n' -}}
    {%- endif -%}
    {{- message.content + '' -}}
    {%- for call in (message.tool_calls or []) | map(attribute='function') -%}
      {{- ('\n\n' if message.content else '') if loop.first else '\n' -}}
      {{- spell(call.name, call.arguments) -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endif -%}
  {%- set last.role = message.role -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\n<think>\n' + '\n</think>\n\n' * (enable_thinking is false) -}}
{%- endif -%}
""".strip()
)
