"""The one place where a prompt becomes tokens."""

import reprlib
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path

from stoker.core.errors import RequestError
from stoker.core.request import ChatPrompt, Prompt, TokenPrompt
from stoker.text.chat_template import ChatTemplate
from stoker.text.tokenizer import Tokenizer

# Text of up to this many characters is always tokenised, so that an error can give exact numbers.
_QUICK_TO_TOKENIZE = 2**18


class PromptEncoder:
    """Safe to call from several threads."""

    def __init__(self, folder: Path, vocab_size: int, chat_template: str | None = None) -> None:
        self.tokenizer = Tokenizer(folder)
        self._vocab_size = vocab_size
        self._template = ChatTemplate.load(
            folder, self.tokenizer.config, self.tokenizer.special_tokens, chat_template
        )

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

    def check_token_ids(self, token_ids: Iterable[object], param: str) -> None:
        for token in token_ids:
            is_integer = type(token) is int or (
                isinstance(token, Integral) and not isinstance(token, bool)
            )
            if not is_integer or not 0 <= token < self._vocab_size:  # type: ignore[operator]
                raise RequestError(
                    f"{param} holds the token id {reprlib.repr(token)}, but this model's ids run "
                    f"from 0 to {self._vocab_size - 1}",
                    param,
                )


def _too_long(max_tokens: int, size: str, param: str) -> RequestError:
    return RequestError(
        f"this model's maximum context length is {max_tokens} tokens, but the prompt has {size}",
        param,
        "context_length_exceeded",
    )
