"""Keeps a control token's text in a message, such as `<|im_end|>`, from becoming that token.

Text is escaped before a template sees it: a run of digits goes in after the token's first
character. Digits pass unchanged through whatever a template does to text (trimming, JSON, repr).
Encoding takes them out again, and gives those characters the tokens of ordinary text.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from functools import cached_property
from os.path import commonprefix

import tokenizers

from stoker.protocol.errors import RequestError

# Random, so that no text holds them by chance or by design. Neither ever leaves the process.
_ESCAPE = f"0{secrets.randbelow(10**24):024}"
_ALIAS = f"{secrets.token_hex(12)}x"

_TAG = re.compile(r"\W?[<\[]\S+[>\]]")
_BARRED_TAG = re.compile(r"<[|｜]\S+>|<\S+[|｜]>|\W?<(fim_\w+|PRE|SUF|MID|EOT)>")


def encode_text(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt is not valid Unicode: it has a lone surrogate") from None
    # Unlike encode, this lets other threads run, and computes no offsets.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    token_ids: list[int] = encoding.ids
    return token_ids


def unescape(text: str) -> str:
    return text.replace(_ESCAPE, "")


def escape_open_tag(text: str) -> str:
    """Escapes an unclosed tag at the end, which the next content part could complete."""
    start = max(text.rfind("<"), text.rfind("[")) + 1
    if not start or text.startswith(_ESCAPE, start) or re.search(r"[>\]]", text[start:]):
        return text
    return f"{text[:start]}{_ESCAPE}{text[start:]}"


class Escaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        self.pattern = re.compile(_any_of(sorted(set(tokens))) or "(?!)")

    def __call__(self, text: str) -> str:
        return self.pattern.sub(_escaped, text)

    def up_to(self, limit: int, text: str) -> tuple[str, int]:
        """Escapes at most `limit` tokens (1 or more), and returns the text and their number."""
        return self.pattern.subn(_escaped, text, limit)


class ControlTokens:
    """A tokenizer's special tokens and tags, without added tokens such as runs of spaces."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, is_markup: Callable[[str], bool]) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if (token.special and len(token.content) > 1)
            or _BARRED_TAG.fullmatch(token.content)
            or (_TAG.fullmatch(token.content) and is_markup(token.content))
        }
        self.escape = Escaper(self.ids)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Escaped control tokens become ordinary text; the others are recognised as usual."""
        if _ESCAPE not in text:
            return encode_text(self._tokenizer, text, add_special_tokens)
        aliased = self.escape.pattern.sub(lambda found: _alias(self.ids[found[0]]), text)
        tokenizer, originals = self._aliased
        token_ids = [
            original
            for token_id in encode_text(tokenizer, unescape(aliased), False)
            for original in originals.get(token_id, (token_id,))
        ]
        if not add_special_tokens:
            return token_ids
        frame = self._tokenizer.encode("a")
        start = frame.sequence_ids.index(0)
        end = start + frame.sequence_ids.count(0)
        return [*frame.ids[:start], *token_ids, *frame.ids[end:]]

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """A tokenizer that knows control tokens only by secret names, and what its ids stand for.

        It shares the vocabulary, and keeps each token's rules on the spaces around it.
        """
        tokenizer = tokenizers.Tokenizer(self._tokenizer.model)
        tokenizer.normalizer = self._tokenizer.normalizer
        tokenizer.pre_tokenizer = self._tokenizer.pre_tokenizer
        names = {
            token_id: _alias(token_id) if token.content in self.ids else token.content
            for token_id, token in self._added.items()
        }
        options = ("single_word", "lstrip", "rstrip", "normalized")
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(names[at], **{key: getattr(token, key) for key in options})
                for at, token in self._added.items()
            ]
        )
        # Where a control token is a piece of the vocabulary too, ordinary text can reach it.
        model = tokenizer.model
        originals = {
            token_id: [piece.id for letter in content for piece in model.tokenize(letter)]
            for content, token_id in self.ids.items()
            if model.token_to_id(content) == token_id and content != getattr(model, "unk_token", "")
        }
        originals |= {tokenizer.token_to_id(name): [at] for at, name in names.items()}
        return tokenizer, originals


def _escaped(token: re.Match[str]) -> str:
    return f"{token[0][0]}{_ESCAPE}{token[0][1:]}"


def _alias(token_id: int) -> str:
    return f"<{_ALIAS}{token_id}>"


def _any_of(words: list[str]) -> str:
    """A regex that matches the longest of the sorted `words`: a trie, as there can be thousands."""
    if len(words) <= 1:
        return re.escape("".join(words))
    shared = commonprefix(words)  # noqa: RUF071 (these are no paths)
    branches: dict[str, list[str]] = {}
    for word in words:
        branches.setdefault(word[len(shared) :][:1], []).append(word[len(shared) :])
    return f"{re.escape(shared)}(?:{'|'.join(map(_any_of, reversed(branches.values())))})"
