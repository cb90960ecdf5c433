"""Which control tokens are escaped in which parts of a conversation."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from stoker.core.errors import RequestError
from stoker.core.request import SYSTEM_ROLES, ChatPrompt
from stoker.text.chat_template import ChatTemplate
from stoker.text.control_tokens import ControlTokens, Escaper, escape_open_tag
from stoker.text.messages import Message, normalize_messages

_ROLES = ("system", "user", "assistant", "user")


class ChatEscaper:
    """What users, tools and documents say may come from anyone, so it has no control tokens.

    The system prompt and the assistant's text keep those that mean something inside a turn, such
    as the tags of thoughts and calls. They too cannot end a turn, or begin one.
    """

    def __init__(
        self, controls: ControlTokens, template: ChatTemplate, markup: Collection[str]
    ) -> None:
        """`markup` is what the model writes inside its own turn."""
        self._all = controls.escape
        plain = ""
        with suppress(RequestError):
            plain = template.render(ChatPrompt([{"role": r, "content": "a"} for r in _ROLES]))
        self._between_turns = Escaper(set(self._all.pattern.findall(plain)) - set(markup))

    def __call__(self, chat: ChatPrompt) -> ChatPrompt:
        return msgspec.structs.replace(
            chat,
            messages=list(map(self._message, normalize_messages(chat.messages))),
            tools=_escaped(chat.tools, self._all),
            documents=_escaped(chat.documents, self._all),
        )

    def _message(self, message: Message) -> Message:
        is_own = message["role"] in ("assistant", *SYSTEM_ROLES)
        escaped: Message = {
            key: _escaped(
                value, self._between_turns if is_own and key != "tool_calls" else self._all
            )
            for key, value in message.items()
        }
        if isinstance(parts := escaped["content"], list):
            for part in parts[:-1]:
                part["text"] = escape_open_tag(part["text"])
        return escaped


def _escaped(value: Any, escape: Escaper) -> Any:
    """A copy."""
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, Mapping):
        return {_escaped(key, escape): _escaped(each, escape) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(each, escape) for each in value]
    return value
