"""Which control tokens are escaped in which parts of a conversation."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from stoker.protocol.errors import RequestError
from stoker.protocol.request import SYSTEM_ROLES, ChatPrompt
from stoker.text.chat_template import ChatTemplate
from stoker.text.control_tokens import ControlTokens, Escaper, escape_open_tag
from stoker.text.messages import Message, normalize_messages

_ROLES = ("system", "user", "assistant", "user")


class ChatEscaper:
    """What users, tools and documents say may come from anyone, so it has no control tokens.

    The system prompt and the assistant's text keep the control tokens that belong inside a turn,
    such as the tags of reasoning and tool calls, but not those that begin or end a turn.
    """

    def __init__(
        self,
        controls: ControlTokens,
        template: ChatTemplate,
        markup: Collection[str],
        image_tokens: Collection[str] = (),
    ) -> None:
        """`markup` is what the model writes inside its own turn. No role keeps `image_tokens`."""
        self._all = controls.escape
        plain = ""
        with suppress(RequestError):
            plain = template.render(ChatPrompt([{"role": r, "content": "a"} for r in _ROLES]))
        between_turns = set(self._all.pattern.findall(plain)) - set(markup)
        self._between_turns = Escaper([*between_turns, *image_tokens])
        self._image_tokens = Escaper(image_tokens)

    def __call__(self, chat: ChatPrompt, limit: int) -> ChatPrompt:
        """An escaped copy. Past `limit` control tokens it is refused, as each escape adds text."""
        copier = _Copier(limit)
        return msgspec.structs.replace(
            chat,
            messages=[self._message(each, copier) for each in normalize_messages(chat.messages)],
            tools=copier.escaped(chat.tools, self._all),
            documents=copier.escaped(chat.documents, self._all),
        )

    def only_image_tokens(self, chat: ChatPrompt, limit: int) -> ChatPrompt:
        """Where typed control tokens are read as such, none may take the place of an image."""
        messages = _Copier(limit).escaped(chat.messages, self._image_tokens)
        return msgspec.structs.replace(chat, messages=messages)

    def _message(self, message: Message, copier: "_Copier") -> Message:
        is_own = message["role"] in ("assistant", *SYSTEM_ROLES)
        escaped: Message = {
            key: copier.escaped(
                value, self._between_turns if is_own and key != "tool_calls" else self._all
            )
            for key, value in message.items()
        }
        if isinstance(parts := escaped["content"], list):
            for part in parts[:-1]:
                part["text"] = escape_open_tag(part["text"])
        return escaped


class _Copier:
    """Copies the values of one conversation with their strings escaped, and counts the escapes."""

    def __init__(self, limit: int) -> None:
        self._limit = self._num_left = limit

    def escaped(self, value: Any, escape: Escaper) -> Any:
        if isinstance(value, str):
            text, count = escape.up_to(self._num_left + 1, value)
            self._num_left -= count
            if self._num_left < 0:
                raise RequestError(
                    f"the messages spell more than the limit of {self._limit} control tokens",
                    "messages",
                    "context_length_exceeded",
                )
            return text
        if isinstance(value, Mapping):
            return {self.escaped(k, escape): self.escaped(v, escape) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(each, escape) for each in value]
        return value
