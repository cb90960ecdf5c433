"""The one place where a prompt becomes tokens."""

import reprlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from hashlib import sha256
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import msgspec

from stoker.core.errors import RequestError, StokerError
from stoker.core.request import ChatPrompt, Prompt, TextPrompt, TokenPrompt
from stoker.text.chat_template import ChatTemplate
from stoker.text.tokenizer import Tokenizer

# Text of up to this many characters is always tokenised, so that an error can give exact numbers.
_QUICK_TO_TOKENIZE = 2**18
_MAX_TEMPLATE_LENGTH = 2**16  # of a client's own: compiling it cannot be cut short
_ANY_VOCAB_SIZE = 2**32  # for a caller that has no model


class _Export(msgspec.Struct):
    tokenizer: str
    config: dict[str, Any]
    special_tokens: dict[str, str]
    templates: dict[str, str]
    vocab_size: int


class PromptEncoder:
    """Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.templates = list(template.sources.values())
        self._template = template
        self.vocab_size = vocab_size

    @classmethod
    def load(
        cls, folder: Path, vocab_size: int = _ANY_VOCAB_SIZE, chat_template: str | None = None
    ) -> Self:
        tokenizer = Tokenizer.read(folder)
        special_tokens = tokenizer.special_tokens
        template = ChatTemplate.load(folder, tokenizer.config, special_tokens, chat_template)
        return cls(tokenizer, template, vocab_size)

    @classmethod
    def from_export(cls, exported: bytes) -> Self:
        try:
            parts = msgspec.json.decode(exported, type=_Export)
        except msgspec.DecodeError as error:
            raise StokerError(f"the exported tokenizer cannot be read: {error}") from None
        tokenizer = Tokenizer(parts.tokenizer, parts.config, parts.special_tokens, "the export")
        return cls(tokenizer, ChatTemplate(parts.templates, parts.special_tokens), parts.vocab_size)

    def export(self) -> bytes:
        """All that another process needs to make the same tokens."""
        return self._exported(self.tokenizer.source())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for encoders that make the same tokens from the same files."""
        return sha256(self._exported(self.tokenizer.digest)).hexdigest()

    def _exported(self, tokenizer: str) -> bytes:
        config = {"added_tokens_decoder": self.tokenizer.config.get("added_tokens_decoder")}
        special_tokens, templates = self.tokenizer.special_tokens, self._template.sources
        parts = _Export(tokenizer, config, special_tokens, templates, self.vocab_size)
        return msgspec.json.encode(parts)

    def render(self, chat: ChatPrompt, template: str | None = None) -> TextPrompt:
        """`template` is Jinja source, to use in place of the model's."""
        chosen = self._template
        if template is not None:
            if len(template) > _MAX_TEMPLATE_LENGTH:
                raise RequestError(
                    f"chat_template has {len(template)} characters; "
                    f"the limit is {_MAX_TEMPLATE_LENGTH}",
                    "chat_template",
                )
            try:
                chosen = ChatTemplate({"default": template}, self.tokenizer.special_tokens)
            except StokerError as error:
                raise RequestError(str(error), "chat_template") from None
        return TextPrompt(chosen.render(chat), chat.add_special_tokens)

    def encode(self, prompt: Prompt, max_tokens: int | None = None) -> list[int]:
        """A large prompt that cannot possibly fit in `max_tokens` is refused unread."""
        if isinstance(prompt, TokenPrompt):
            if max_tokens and len(prompt.token_ids) > max(max_tokens, _QUICK_TO_TOKENIZE):
                raise _too_long(max_tokens, f"{len(prompt.token_ids)} tokens", "prompt")
            self.check_token_ids(prompt.token_ids, "prompt")
            return [int(token) for token in prompt.token_ids]
        is_chat = isinstance(prompt, ChatPrompt)
        text = self._template.render(prompt) if isinstance(prompt, ChatPrompt) else prompt.text
        param = "messages" if is_chat else "prompt"
        if (
            max_tokens
            and len(text) > _QUICK_TO_TOKENIZE
            and len(text) > max_tokens * self.tokenizer.longest_token
        ):
            fewest = -(-len(text) // self.tokenizer.longest_token)
            size = f"{len(text)} characters, which is at least {fewest} tokens"
            raise _too_long(max_tokens, size, param)
        token_ids = self.tokenizer.encode(text, prompt.add_special_tokens)
        # A tokenizer may know added tokens for which the model has no row.
        self.check_token_ids([max(token_ids, default=0)], param)
        return token_ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """A client's ids, which are checked first."""
        self.check_token_ids(token_ids, "tokens")
        return self.tokenizer.decode(token_ids)

    def check_token_ids(self, token_ids: Iterable[object], param: str) -> None:
        for token in token_ids:
            is_integer = type(token) is int or (
                isinstance(token, Integral) and not isinstance(token, bool)
            )
            if not is_integer or not 0 <= token < self.vocab_size:  # type: ignore[operator]
                raise RequestError(
                    f"{param} holds the token id {reprlib.repr(token)}, but this model's ids run "
                    f"from 0 to {self.vocab_size - 1}",
                    param,
                )


def _too_long(max_tokens: int, size: str, param: str) -> RequestError:
    return RequestError(
        f"this model's maximum context length is {max_tokens} tokens, but the prompt has {size}",
        param,
        "context_length_exceeded",
    )
