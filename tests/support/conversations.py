"""Conversations that real clients send, and that published templates refuse or show in part."""

import json
import re

from hypothesis import strategies as st

from stoker.protocol.request import ChatPrompt

_PIECE = re.compile(r"Piece\d+z")


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def system(number):
    return said("system", f"Piece{number}z")


def user(number):
    return said("user", f"Piece{number}z")


def assistant(number):
    return said("assistant", f"Piece{number}z")


def in_parts(message):
    texts = (message["content"], message["content"].replace("Piece", "Piece100"))
    return message | {"content": [{"type": "text", "text": text} for text in texts]}


def calling(*numbers, arguments=None, content=None, **fields):
    calls = [
        {
            "id": f"toolu_01A09q90qw90lq917835lq{number}",
            "type": "function",
            "function": {
                "name": "weather",
                "arguments": json.dumps({"city": f"Piece{number}z"})
                if arguments is None
                else arguments,
            },
        }
        for number in numbers
    ]
    return said("assistant", content, tool_calls=calls, **fields)


def result(number):
    call_id = f"toolu_01A09q90qw90lq917835lq{number}"
    return said("tool", f"Piece200{number}z", tool_call_id=call_id)


def tool(name, properties, **fields):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


TOOLS = [tool("weather", {"city": {"type": "string"}}, description="Piece900z")]
ODD_TOOLS = [
    *TOOLS,
    {"type": "function", "function": {"name": "Piece901z"}},
    tool("Piece902z", {"days": {"type": "integer", "enum": [1, 2], "default": 1}}),
    tool("Piece903z", {"a": {"type": ["string", "null"]}, "b": {"anyOf": [{"type": "array"}]}}),
    tool("Piece904z", {"a": {"type": "array", "items": True}, "b": {}}, description=None),
]

_SPOKEN = calling(2, content="Piece3z")
_BROKEN = ['{"a": "Piece2z"}{"a": "Piece3z"}', '{"a": "D:\\Piece4z"}', "null", " ", '["Piece5z"]']
_MESSAGES = {
    "a call and its result": [system(0), user(1), calling(2), result(2)],
    "an answer after a result": [user(1), calling(2), result(2), assistant(3), user(4)],
    "text beside a call": [user(1), _SPOKEN, result(2)],
    "text beside a past call": [user(1), _SPOKEN, result(2), assistant(4), user(5)],
    "thoughts and text beside a call": [user(1), _SPOKEN | {"reasoning": "Hm."}, result(2)],
    "two calls, answered out of order": [user(1), calling(2, 3), result(3), result(2)],
    "a user's turn after a result": [user(1), calling(2), result(2), user(3)],
    "a call that was never answered": [user(1), calling(2, 3), result(2), user(4)],
    "a result whose call was trimmed away": [system(0), result(1), assistant(2), user(3)],
    "a null result": [user(1), calling(2), result(2) | {"content": None}],
    "broken arguments": [
        user(1),
        *(
            message
            for at, text in enumerate(_BROKEN)
            for message in (calling(at, arguments=text), result(at))
        ),
    ],
    "two system messages": [system(0), system(1), user(2)],
    "a later system message": [system(0), user(1), assistant(2), system(3), user(4)],
    "no user at all": [calling(1), result(1)],
    "a system message alone": [system(0)],
    "a developer and two users": [system(0), system(1) | {"role": "developer"}, user(2), user(3)],
    "the assistant first, and twice": [assistant(1), assistant(2), user(3)],
    "an empty answer": [user(1), said("assistant", ""), user(2)],
    "content in parts": [
        *map(in_parts, [system(0), user(1), _SPOKEN, result(2), assistant(4), user(5)])
    ],
}
AWKWARD = {
    **{name: ChatPrompt(messages, TOOLS) for name, messages in _MESSAGES.items()},
    **{f"{name}, without tools": ChatPrompt(messages) for name, messages in _MESSAGES.items()},
    "odd tools": ChatPrompt([user(1)], ODD_TOOLS),
    "documents": ChatPrompt([user(1)], documents=[{"title": "Notes", "text": "Piece2z"}]),
}


@st.composite
def any_conversation(draw):
    """Messages of every kind in any order."""
    messages = []
    for at, kind in enumerate(draw(st.lists(st.integers(0, 7), min_size=1, max_size=6))):
        first, second, third = range(10 * at, 10 * at + 3)
        messages += [
            [system(first)],
            [user(first)],
            [in_parts(user(first))],
            [assistant(first)],
            [result(first)],
            [calling(first)],
            [calling(first, content=f"Piece{third}z"), result(first)],
            [calling(first, second), result(second), result(first)],
        ][kind]
    return ChatPrompt(messages, draw(st.sampled_from([None, TOOLS])))


def lost(chat, prompt):
    """The pieces of text that did not reach the prompt, and any list of parts that did."""
    pieces = set(_PIECE.findall(json.dumps([chat.messages, chat.tools, chat.documents])))
    leaked = re.findall(r"""['"]type['"]: ?['"]text['"]""", prompt)
    return sorted(pieces - set(_PIECE.findall(prompt))) + leaked
