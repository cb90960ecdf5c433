"""Refuses or truncates a very long text without tokenising all of it.

Tokenising takes a hundred bytes and more for each character. A cut changes only the tokens near
it, so pieces can show that a text is too long. The tokens that a model reads never come from
joined pieces.
"""

import re
from collections.abc import Callable, Sized
from typing import Literal

PIECE_LENGTH = 2**15  # characters
# More tokens than a cut can add or change. The worst case is a word that WordPiece finds too long,
# and so makes one token, but whose halves have up to a hundred each.
_CUT_TOKENS = 256
# No tokenizer's choices carry past the end of a word, as they do along a run of digits or dashes.
_WORD_END = re.compile(r"[^\W\d](?=\W)|\S(?=\s)")

Encode = Callable[[str], Sized]  # gives a text's tokens


def count_past(limit: int, text: str, encode: Encode) -> int | None:
    """A lower bound on the text's token count, once one above `limit` is found. Else None."""
    fewest = 0
    for start in range(0, len(text), PIECE_LENGTH):
        fewest += _fewest(text[start : start + PIECE_LENGTH], encode)
        if fewest > limit:
            return fewest
    return None


def kept_end(text: str, num_tokens: int, cut_side: Literal["left", "right"], encode: Encode) -> str:
    """Shortens the text, without changing the `num_tokens` tokens that truncation would keep."""
    length = fewest = 0
    while fewest <= num_tokens + _CUT_TOKENS:
        start = length if cut_side == "right" else len(text) - length - PIECE_LENGTH
        length += PIECE_LENGTH
        if length >= len(text):
            return text
        fewest += _fewest(text[start : start + PIECE_LENGTH], encode)
    if cut_side == "right":
        return text[:length]
    for end in range(len(text) - length, 0, -PIECE_LENGTH):
        if found := _WORD_END.search(text, max(end - PIECE_LENGTH, 0), end):
            return text[found.end() :]
    return text


def _fewest(piece: str, encode: Encode) -> int:
    return max(len(encode(piece)) - _CUT_TOKENS, 0)
