"""The incremental detokenizer: tokens to text, as they arrive."""

import codecs
from collections.abc import Collection

from stoker.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back the bytes of an unfinished character, so no character is ever split."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool,
        starts_text: bool,
        kept_ids: Collection[int] = (),
    ) -> None:
        """`starts_text`: the output continues no prompt, so SentencePiece's first space is dropped.

        `kept_ids` are special tokens that are never skipped, since a tool parser needs them.
        """
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._kept = kept_ids
        self._strip_space = starts_text and tokenizer.strips_leading_space
        self._utf8 = _Utf8Decoder(errors="replace")

    def push(self, token_id: int) -> str:
        if token_id in self._skipped and token_id not in self._kept:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
