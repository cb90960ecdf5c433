"""Where each token lies in the text that the client sent, counted in code points."""

import unicodedata
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import NamedTuple

from stoker.text.tokenizer import Encoding, Tokenizer


class Span(NamedTuple):
    start: int
    end: int
    is_subword: bool  # it continues the word of the token before it


def find_spans(
    tokenizer: Tokenizer, encoding: Encoding, text: str, shift: int, is_lowered: bool
) -> list[Span | None]:
    """None for a token that is not from the client's text: a special token, or a prompt's.

    `text` is what was tokenised, before any lowering. Its first character is the client's
    character `shift`, which is negative if a prompt was put first.
    """
    offsets = encoding.offsets
    if is_lowered and len(text.lower()) != len(text):  # as İ becomes two characters
        ends = list(accumulate(len(each.lower()) for each in text))
        offsets = [(bisect_right(ends, a), bisect_left(ends, b) + (b > 0)) for a, b in offsets]
    owners, tokens, prefix = encoding.sequence_ids, encoding.tokens, tokenizer.subword_prefix
    spans: list[Span | None] = []
    for at, (start, end) in enumerate(offsets):
        if owners[at] is None or (shift < 0 and end + shift <= 0):
            spans.append(None)
            continue
        # A tokenizer that strips accents leaves out of a word the combining marks that end it.
        is_last = at + 1 == len(offsets) or owners[at + 1] is None
        following = len(text) if is_last else offsets[at + 1][0]
        while end < following and unicodedata.category(text[end]) == "Mn":
            end += 1
        if prefix:
            is_subword = tokens[at].startswith(prefix)
        else:  # such a tokenizer does not mark words, so white space parts them
            is_subword = start > 0 and not any(map(str.isspace, text[start - 1 : start + 1]))
        spans.append(Span(max(start + shift, 0), end + shift, is_subword))
    return spans
