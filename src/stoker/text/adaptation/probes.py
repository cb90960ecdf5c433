"""Finds out what a template can show, by rendering small conversations and reading the result.

It starts from the plainest form, which any template takes, and frees one thing at a time. A rewrite
stays only where the template shows more with it than without it.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stoker.text.adaptation.capabilities import Capabilities
from stoker.text.adaptation.rewrite import Conversation, rewrite
from stoker.text.image_marks import as_image_parts, mark
from stoker.text.messages import Message
from stoker.text.tool_parsers.formats import GLM4, OLMO3, CallFormat

Render = Callable[[Conversation], str | None]  # None: the template refuses it

# Every piece of text in a probe is a mark. Turns must keep their order; the rest may go anywhere.
_MARK = re.compile(r"(?:TURN|ANY)\d+X")
_LEAKED_PART = re.compile(r"""['"]type['"]: ?['"](?:text|thinking)['"]""")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_ID, _OTHER_ID = "abcdefghi", "jklmnopqr"


class _Probe(NamedTuple):
    choices: Sequence[dict[str, Any]]  # settings of Capabilities, the least rewriting first
    conversations: Sequence[Conversation]


def probe_capabilities(render: Render, tool_format: CallFormat | None) -> Capabilities:
    can = Capabilities()

    def fidelity(choice: dict[str, Any], conversations: Sequence[Conversation]) -> tuple[int, ...]:
        tried = replace(can, **choice)
        found = [
            _fidelity(each, render(rewrite(each, tried, tool_format))) for each in conversations
        ]
        return tuple(map(sum, zip(*found, strict=True)))

    for choices, conversations in _probes(tool_format):
        can = replace(can, **max(choices, key=lambda choice: fidelity(choice, conversations)))
    for role in _ROLES:
        in_parts = [_in_parts(role)]
        more: dict[str, Any] = {"roles_with_parts": can.roles_with_parts | {role}}
        if (kept := fidelity(more, in_parts)) >= fidelity({}, in_parts) and kept[0]:
            can = replace(can, **more)
    return can


def probe_image_roles(
    render: Render, can: Capabilities, tool_format: CallFormat | None, placeholder: str
) -> frozenset[str]:
    """The roles, as the template names them, in which it shows an image part and all the text."""
    roles = set()
    for role in _ROLES:
        given = _in_parts(role)
        own = [m for m in given.messages if m["role"] == role and m["content"]][-1]
        own["content"].insert(1, {"type": "text", "text": mark(0)})
        fitted = rewrite(given, can, tool_format)
        name = can.result_role if role == "tool" else role
        messages, taken = as_image_parts(fitted.messages, [name])
        text = render(fitted._replace(messages=messages))
        is_shown = taken and text is not None and text.count(placeholder) == 1
        if is_shown and _fidelity(given, text)[:2] >= _fidelity(given, render(fitted))[:2]:
            roles.add(name)
    return frozenset(roles)


def _fidelity(conversation: Conversation, text: str | None) -> tuple[int, int, int]:
    """Whether the template took it, how many marks it shows, and whether they keep their order."""
    if text is None or _LEAKED_PART.search(text):
        return 0, 0, 0
    shown = [mark for mark in _MARK.findall(repr(conversation)) if mark in text]
    places = [text.index(mark) for mark in sorted(shown) if mark.startswith("TURN")]
    return 1, len(shown), places == sorted(places)


def _probes(tool_format: CallFormat | None) -> Iterator[_Probe]:
    def flag(name: str, *conversations: Conversation) -> _Probe:
        return _Probe([{name: True}, {name: False}], conversations)

    user, answer, system = _user(1), _message("assistant", 8), _message("system", 1, "ANY")
    call, result, last = _calling(3), _result(5), _user(9)
    tools = [_tool(description="ANY3X", parameters=_parameters({"type": "string"}))]

    yield flag("text_content", Conversation([user, answer, last]))
    yield flag("system", Conversation([system, user]), Conversation([system, user, answer, last]))
    yield flag("developer", Conversation([system | {"role": "developer"}, user]))
    yield flag("tools", Conversation([user], tools), Conversation([system, user], tools))
    if tool_format is OLMO3:
        yield flag("functions_field", Conversation([system, user], tools))
    yield flag("without_user", Conversation([system]), Conversation([system], tools))
    yield flag("bare_tools", Conversation([user], [_tool()]))
    choice = _parameters({"type": "integer", "enum": [1, 2], "default": 1})
    yield flag("typed_defaults", Conversation([user], [_tool(description="", parameters=choice)]))
    yield flag("documents", Conversation([user], None, [{"title": "Title", "text": "ANY4X"}]))

    def with_tools(*messages: Message) -> Conversation:
        return Conversation(messages, tools)

    # Many templates print any field or role, so only those of the model's own format are tried.
    forms = ("object", "text", "metadata") if tool_format is GLM4 else ("object", "text")
    roles = dict.fromkeys(("tool", tool_format.result_role if tool_format else "tool"))
    yield _Probe(
        [
            {"calls": calls, "call_form": form, "results": results, "result_role": role}
            for calls, form in [*((True, each) for each in forms), (False, "object")]
            for results, role in [*((True, each) for each in roles), (False, "tool")]
        ],
        [with_tools(user, call, result), with_tools(user, call, result, answer, last)],
    )
    yield flag("system_at_any_end", with_tools(system, user, call, result))
    foreign = "call_0123456789abcdef"
    yield flag("any_call_id", with_tools(user, _calling(3, foreign), _result(5, foreign)))
    both = call | {"tool_calls": call["tool_calls"] + _calling(4, _OTHER_ID)["tool_calls"]}
    yield flag("parallel_calls", with_tools(user, both, result, _result(6, _OTHER_ID)))

    yield flag("repeated_user", Conversation([user, _user(2), answer, last]))
    yield flag("repeated_assistant", Conversation([user, _message("assistant", 2), answer, last]))
    yield flag("user_after_result", with_tools(user, call, result, last))
    spoken = call | {"content": "TURN2X"}
    for name, rest in (("text_with_open_calls", ()), ("text_with_past_calls", (answer, last))):
        placements = [{name: each} for each in ("beside", "before", "own turn")]
        again = (_calling(6, _OTHER_ID) | {"content": "ANY6X"}, _result(7, _OTHER_ID))
        yield _Probe(placements, [with_tools(user, spoken, result, *again, *rest)])
    with_reasoning = spoken | {"reasoning_content": "Hm.", "thinking": "Hm."}
    yield flag("reasoning_with_text_and_calls", with_tools(user, with_reasoning, result))
    thoughtful = call | {"reasoning_content": "ANY2X", "thinking": "ANY2X"}
    chunks = [{"thinking_chunks": False}, {"thinking_chunks": True}]
    yield _Probe(chunks, [with_tools(user, thoughtful, result)])
    yield flag(
        "unanswered_calls", with_tools(user, call, last), with_tools(user, both, result, last)
    )
    yield flag(
        "stray_results",
        with_tools(user, result),
        with_tools(user, _message("assistant", 2), result),
    )
    yield flag("assistant_first", Conversation([answer, last]), with_tools(call, result, last))
    silent = {"role": "assistant", "content": ""}
    yield flag("empty_turns", Conversation([user, silent, last]))

    second = _message("system", 2, "ANY")
    yield flag(
        "repeated_system", Conversation([system, second, user]), with_tools(system, second, user)
    )
    late = _message("system", 7)
    yield flag(
        "late_system",
        Conversation([system, user, _message("assistant", 2), late, last]),
        Conversation([user, late]),
        with_tools(system, user, call, result, late),
    )


def _in_parts(role: str) -> Conversation:
    opening = _message("developer" if role == "developer" else "system", 1, "ANY")
    messages = [opening, _user(1), _calling(3), _result(5), _message("assistant", 8), _user(9)]
    for at, message in enumerate(messages):
        if message["role"] == role and message["content"]:
            texts = (message["content"], f"ANY{10 + at}X")
            message["content"] = [{"type": "text", "text": text} for text in texts]
    return Conversation(messages)


def _message(role: str, number: int, kind: str = "TURN") -> Message:
    return {"role": role, "content": f"{kind}{number}X"}


def _user(number: int) -> Message:
    return _message("user", number)


def _calling(number: int, call_id: str = _ID) -> Message:
    function = {"name": "look_up", "arguments": {"word": f"TURN{number}X"}}
    call = {"id": call_id, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _result(number: int, call_id: str = _ID) -> Message:
    return _message("tool", number) | {"tool_call_id": call_id}


def _tool(**fields: object) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "look_up", **fields}}


def _parameters(word: dict[str, Any]) -> dict[str, Any]:
    properties = {"word": word | {"description": "A word."}}
    return {"type": "object", "properties": properties, "required": ["word"]}
