"""A chat template that lays a conversation out as each version of tekken prescribes.

It is put together from pieces, since the formats of calls and reasoning are detected from the tags
that a template holds.
"""

from stoker.text.tekken.file import TekkenHeader

VERSIONS = (3, 7, 11, 13, 15)

# Neighbours of one role share a turn. Up to v3, system messages go before the last user's text.
_FRAME = r"""
{%- macro content_of(message) -%}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content if part.type == 'text' and part.text -%}
      {{- (GLUE if not loop.first else '') ~ part.text -}}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- macro id_of(given) -%}
  {{- given if given | length == 9 else raise_exception('the id of a call needs 9 characters') -}}
{%- endmacro -%}
{%- set found = namespace(first=none, last=none, system=[]) -%}
{%- for message in messages -%}
  {%- if message.role == 'system' -%}
    {%- set found.system = found.system + [content_of(message)] -%}
  {%- elif message.role == 'user' and (loop.first or loop.previtem.role != 'user') -%}
    {%- set found.first = loop.index0 if found.first is none else found.first -%}
    {%- set found.last = loop.index0 -%}
  {%- endif -%}
{%- endfor -%}
{{- '<s>' -}}
{%- for message in messages -%}
  {%- set text = content_of(message) -%}
  {%- set opens = loop.first or loop.previtem.role != message.role -%}
  {%- set closes = loop.last or loop.nextitem.role != message.role -%}
  {%- if message.role == 'system' -%}
    {{- SYSTEM_TURN -}}
  {%- elif message.role == 'user' -%}
    {%- if loop.index0 == TOOLS_AT -%}
      {%- for tool in tools or [] -%}
        {{- '[AVAILABLE_TOOLS][' if loop.first else ', ' -}}
        {{- {'type': 'function', 'function': {
          'name': tool.function.name,
          'description': tool.function.description or '',
          'parameters': tool.function.parameters or {}}} | tojson -}}
        {{- '][/AVAILABLE_TOOLS]' if loop.last -}}
      {%- endfor -%}
      {{- SETTINGS_BLOCK -}}
    {%- endif -%}
    {{- ('[INST]' ~ INSTRUCTIONS if opens else '\n\n') ~ text ~ ('[/INST]' if closes else '') -}}
  {%- elif message.role == 'assistant' -%}
    {%- if not text and not message.tool_calls and not message.reasoning_content -%}
      {{- raise_exception('a message of the assistant is empty') -}}
    {%- endif -%}
    {%- set thoughts = THOUGHTS -%}
    {{- '\n\n' if text and not opens and not thoughts -}}
    {{- thoughts ~ (text if thoughts or not (closes or loop.nextitem.content == '')
      else text.rstrip(' ')) -}}
    {%- for call in message.tool_calls or [] -%}
      {{- ONE_CALL -}}
    {%- endfor -%}
    {{- '</s>' if closes -}}
  {%- elif message.role == 'tool' -%}
    {{- '[TOOL_RESULTS]' ~ ONE_RESULT ~ '[/TOOL_RESULTS]' -}}
  {%- else -%}
    {{- raise_exception('the role ' ~ message.role ~ ' is unknown') -}}
  {%- endif -%}
{%- endfor -%}
"""
# For a model that takes images, these replace lines of the frame. Nothing parts an image from its
# neighbours, and a turn's only image comes first if it was given last.
_WITH_IMAGES = {
    """\
    {%- for part in message.content if part.type == 'text' and part.text -%}
      {{- (GLUE if not loop.first else '') ~ part.text -}}
""": """\
    {%- for part in message.content if part.type == 'image' or part.text -%}
      {{- GLUE if part.text and not loop.first and loop.previtem.text -}}
      {{- part.text or '[IMG]' -}}
""",
    r"""
    {{- ('[INST]' ~ INSTRUCTIONS if opens else '\n\n') ~ text ~ ('[/INST]' if closes else '') -}}
""": r"""
    {{- '[INST]' ~ INSTRUCTIONS if opens -}}
    {%- set before = '' if opens else found.turn -%}
    {%- set is_beside = opens or before.endswith('[IMG]') or text.startswith('[IMG]') -%}
    {%- set found.turn = before ~ ('' if is_beside else '\n\n') ~ text -%}
    {%- if closes -%}
      {%- set head, image, tail = found.turn.partition('[IMG]') -%}
      {{- (found.turn if tail else image ~ head) ~ '[/INST]' -}}
    {%- endif -%}
""",
}
_NOTHING = "''"
_SYSTEM_TURN = "'[SYSTEM_PROMPT]' ~ text ~ '[/SYSTEM_PROMPT]'"
_INSTRUCTIONS = (
    r"(found.system | join('\n\n') ~ '\n\n' if found.system and loop.index0 == found.last else '')"
)
_THOUGHTS = (
    "'[THINK]' ~ message.reasoning_content ~ '[/THINK]' if message.reasoning_content else ''"
)
_LISTED_CALL = (
    "('[TOOL_CALLS][' if loop.first else ', ') ~ {'name': call.function.name, "
    "'arguments': call.function.arguments, 'id': id_of(call.id)} | tojson"
    " ~ (']' if loop.last else '')"
)
_CALL_ID = "'[CALL_ID]' ~ id_of(call.id)"
_JSON_RESULT = (
    "{'content': (text or '{}') | json_or_text, 'call_id': id_of(message.tool_call_id)} | tojson"
)
_RESULT_WITH_ID = "id_of(message.tool_call_id) ~ '[TOOL_CONTENT]' ~ text"


def chat_template(tekken: TekkenHeader) -> str | None:
    """None for a version whose layout is not known."""
    if (version := tekken.version) not in VERSIONS:
        return None
    call_id = _CALL_ID if version == 11 else _NOTHING
    call = f"'[TOOL_CALLS]' ~ call.function.name ~ {call_id} ~ '[ARGS]' ~ call.function.arguments"
    pieces = {
        "GLUE": r"'\n\n'" if version < 15 else _NOTHING,
        "SYSTEM_TURN": _SYSTEM_TURN if version >= 7 else _NOTHING,
        "INSTRUCTIONS": _INSTRUCTIONS if version < 7 else _NOTHING,
        "TOOLS_AT": "found.first" if version >= 13 else "found.last",
        "SETTINGS_BLOCK": _settings(tekken),
        "THOUGHTS": _THOUGHTS if "[THINK]" in tekken.special_names else _NOTHING,
        "ONE_CALL": f"{call} | tojson" if version >= 11 else _LISTED_CALL,
        "ONE_RESULT": _JSON_RESULT if version < 7 else _RESULT_WITH_ID if version < 13 else "text",
    }
    source = _FRAME
    if tekken.image or tekken.multimodal:
        for plain, with_images in _WITH_IMAGES.items():
            source = source.replace(plain, with_images)
    for name, expression in pieces.items():
        source = source.replace(name, f"({expression})")
    return source


def _settings(tekken: TekkenHeader) -> str:
    settings = tekken.model_settings_builder
    if not settings or not (effort := settings.reasoning_effort):
        return _NOTHING
    chosen = f"(reasoning_effort or {effort.default or ''!r})"
    return (
        f"'' if not {chosen} else '[MODEL_SETTINGS]' ~ {{'reasoning_effort': {chosen} "
        f"if {chosen} in {effort.values!r} else raise_exception('unknown reasoning effort')}}"
        " | tojson ~ '[/MODEL_SETTINGS]'"
    )
