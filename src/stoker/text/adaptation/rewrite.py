"""Rewrites what a template cannot show into what it can. Nothing is changed in place."""

from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from stoker.protocol.request import SYSTEM_ROLES
from stoker.text.adaptation.capabilities import Capabilities
from stoker.text.adaptation.spelling import respell
from stoker.text.adaptation.tool_turns import fit_tool_turns, fit_tools, how_to_call, tools_as_text
from stoker.text.messages import Message, joined, text_of
from stoker.text.tool_parsers.formats import CallFormat
from stoker.text.tool_parsers.writer import to_json

_OPENING = "Hello."  # a user's turn to insert, where the assistant would speak first


class Conversation(NamedTuple):
    """The three template variables that may be rewritten. The messages are normalised."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None


def rewrite(given: Conversation, can: Capabilities, tool_format: CallFormat | None) -> Conversation:
    """`tool_format` is how the model writes tool calls, if its template teaches a format."""
    messages, tools, documents = list(given.messages), given.tools, given.documents
    notes, functions = [], None
    if tools and not can.tools:
        if can.functions_field:
            notes.append(how_to_call(tool_format))
            functions = to_json(tools)
        else:
            notes.append(tools_as_text(tools, tool_format))
        tools = None
    if documents and not can.documents:
        notes.append("\n".join(["Use these documents:", *map(to_json, documents)]))
        documents = None
    messages = fit_tool_turns(messages, can, tool_format)
    messages = _fit_system(messages, can, notes)
    messages = [_fit_content(message, can) for message in _fit_turns(messages, can)]
    messages = [each for message in messages for each in respell(message, can)]
    if functions:
        messages[0] = messages[0] | {"functions": functions}
    return Conversation(messages, tools and fit_tools(tools, can), documents)


def _fit_system(messages: list[Message], can: Capabilities, notes: list[str]) -> list[Message]:
    """`notes` are added to the system prompt."""
    if not can.developer:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    leading = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    rest = messages[len(leading) :]
    if not can.late_system:  # it stays where it is, so that the prompt before it stays cached
        rest = [m | {"role": "user"} if m["role"] in SYSTEM_ROLES else m for m in rest]
    leading += [{"role": "system", "content": note} for note in notes]
    if not leading:
        return rest
    if len(leading) > 1 and (notes or not can.repeated_system or not can.system):
        leading = [joined(leading)]
    users = [at for at, message in enumerate(rest) if message["role"] == "user"]
    if not users and not (can.system and can.without_user and can.system_at_any_end):
        return [joined(leading) | {"role": "user"}, *rest]
    if not can.system:
        if users[0] > 0:
            return [leading[0] | {"role": "user"}, *rest]
        return [rest[0] | joined([*leading, rest[0]]) | {"role": "user"}, *rest[1:]]
    if not can.system_at_any_end and users and users[-1] != len(rest) - 1:
        # Such a template puts it before the user's last message, while that is the last of all.
        rest[users[-1]] = joined([*leading, rest[users[-1]]]) | {"role": "user"}
        return rest
    return [*leading, *rest]


def _fit_turns(messages: list[Message], can: Capabilities) -> list[Message]:
    if not can.empty_turns:
        messages = [message for message in messages if not _is_empty(message)] or messages
    merged = {"user": not can.repeated_user, "assistant": not can.repeated_assistant}
    turns: list[Message] = []
    for (role, has_calls), run in groupby(messages, lambda m: (m["role"], "tool_calls" in m)):
        alike = list(run)
        turns += [joined(alike)] if len(alike) > 1 and merged.get(role) and not has_calls else alike
    first = next((at for at, turn in enumerate(turns) if turn["role"] not in SYSTEM_ROLES), None)
    has_user = any(turn["role"] == "user" for turn in turns)
    may_begin = can.assistant_first and (has_user or can.without_user)
    if not may_begin and first is not None and turns[first]["role"] != "user":
        turns.insert(first, {"role": "user", "content": _OPENING})
    return turns


def _is_empty(message: Message) -> bool:
    is_bare = message["role"] != "tool" and "tool_calls" not in message
    return is_bare and not text_of(message) and not message.get("reasoning_content")


def _fit_content(message: Message, can: Capabilities) -> Message:
    if isinstance(message["content"], list) and message["role"] in can.roles_with_parts:
        return message
    text = text_of(message)
    return message | {"content": text if can.text_content else [{"type": "text", "text": text}]}
