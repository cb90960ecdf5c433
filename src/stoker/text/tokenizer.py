"""A checkpoint's tokenizer, with the exact bytes of each token."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol, Self

import tokenizers

from stoker.protocol.errors import StokerError, first_line
from stoker.text.byte_level import BYTE_OF_LETTER
from stoker.text.control_tokens import ControlTokens, encode_text
from stoker.text.tekken.file import TEKKEN_FILE, Tekken, read_tekken
from stoker.text.tekken.tokenizer_json import convert, with_right_pattern
from stoker.text.wordpiece import VOCAB_FILE, convert_vocab
from stoker.utils.files import read_json, read_text

TOKENIZER_FILES = ("tokenizer.json", TEKKEN_FILE)  # the first that a checkpoint has is read

_BYTE_LETTERS = frozenset(BYTE_OF_LETTER)
_BYTE_OF_CODE = str.maketrans(BYTE_OF_LETTER)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BERT_SWITCHES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class Encoding(Protocol):
    ids: list[int]
    type_ids: list[int]
    sequence_ids: list[int | None]  # which text of a pair; None for an added special token
    # These two are filled only if offsets are asked for.
    offsets: list[tuple[int, int]]  # in code points
    tokens: list[str]


class Tokenizer:
    def __init__(
        self, source: str, config: dict[str, Any], special_tokens: dict[str, str], origin: object
    ) -> None:
        """`source` is the text of tokenizer.json, and `origin` says in an error where it is."""
        try:
            self._inner = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise StokerError(f"{origin} is not a valid tokenizer: {first_line(error)}") from None
        self.digest = sha256(source.encode()).hexdigest()
        # Settings left over from training would cut or pad prompts.
        self._inner.no_truncation()
        self._inner.no_padding()

        self.config = config
        self.special_tokens = special_tokens
        self._follow_configured_switches()
        self._add_configured_tokens()
        added = self._inner.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._swallows_spaces = any(token.lstrip or token.rstrip for token in added.values())
        self._added = {token_id: token.content for token_id, token in added.items()}

        decoder = self._inner.decoder
        steps = set() if decoder is None else _step_types(json.loads(decoder.__getstate__()))
        self._is_byte_level = "ByteLevel" in steps
        self._has_byte_fallback = "ByteFallback" in steps
        # SentencePiece models write a space before the first word, which decoding removes.
        self.strips_leading_space = decoder is not None and decoder.decode(["▁a"]) == "a"
        self._bytes: dict[int, bytes] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        if (path := find_tokenizer(folder)) is None:
            raise StokerError(
                f"{folder} has no tokenizer.json, {TEKKEN_FILE} or {VOCAB_FILE}; saving the "
                "tokenizer with transformers writes the first"
            )
        config = read_json(folder / "tokenizer_config.json", optional=True)
        named = _named_tokens(read_json(folder / "special_tokens_map.json", optional=True))
        named |= _named_tokens(config)
        if path.name == TEKKEN_FILE:
            named = {"bos_token": "<s>", "eos_token": "</s>"} | named
            return cls(convert(read_tekken(path, Tekken)), config, named, path)
        if path.name == VOCAB_FILE:
            return cls(convert_vocab(path, config, named), config, named, path)
        return cls(with_right_pattern(read_text(path)), config, named, path)

    def source(self) -> str:
        return str(self._inner.to_str())

    def _follow_configured_switches(self) -> None:
        """For BERT and RoBERTa, transformers lets tokenizer_config.json overrule tokenizer.json."""
        given = {key: value for key, value in self.config.items() if isinstance(value, bool)}
        normalizer, splitter = self._inner.normalizer, self._inner.pre_tokenizer
        if isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
            for key in given.keys() & _BERT_SWITCHES.keys():
                setattr(normalizer, _BERT_SWITCHES[key], given[key])
        is_roberta = str(self.config.get("tokenizer_class")).startswith("Roberta")
        if is_roberta and isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel):
            splitter.add_prefix_space = given.get("add_prefix_space", splitter.add_prefix_space)

    def _add_configured_tokens(self) -> None:
        """Some checkpoints list added tokens in tokenizer_config.json alone."""
        entries = self.config.get("added_tokens_decoder") or {}
        options = ("single_word", "lstrip", "rstrip", "normalized", "special")
        try:
            for _, entry in sorted(entries.items(), key=lambda item: int(item[0])):
                if self._inner.token_to_id(entry["content"]) is None:
                    given = {key: entry[key] for key in options if key in entry}
                    self._inner.add_tokens([tokenizers.AddedToken(entry["content"], **given)])
        except (AttributeError, KeyError, TypeError, ValueError):
            raise StokerError("tokenizer_config.json: added_tokens_decoder is malformed") from None

    def token_id(self, token: str) -> int | None:
        """`token` is spelled as in the vocabulary."""
        token_id: int | None = self._inner.token_to_id(token)
        return token_id

    def is_token(self, token: str) -> bool:
        return self.token_id(token) is not None

    @property
    def eos_token_id(self) -> int | None:
        eos = self.special_tokens.get("eos_token")
        return None if eos is None else self._inner.token_to_id(eos)

    @cached_property
    def longest_token(self) -> int:
        """In characters: an upper bound on the text that one token stands for."""
        return max(map(len, self._inner.get_vocab()))

    @cached_property
    def subword_prefix(self) -> str:
        """What begins a token that continues a word, as ## in WordPiece; empty if nothing does."""
        return getattr(self._inner.model, "continuing_subword_prefix", None) or ""

    def share_unlike(self, other: "Tokenizer") -> float:
        """Of its tokens, those that the other lacks or gives another id."""
        own, others = self._inner.get_vocab(), other._inner.get_vocab()
        return len(own.items() - others.items()) / len(own)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return encode_text(self._inner, text, add_special_tokens)

    def trim(self, piece: str) -> str:
        """A piece of a text, without the whitespace that an added token beside it might swallow."""
        return piece.strip() if self._swallows_spaces else piece

    def encode_literal(self, text: str) -> list[int]:
        """No control token is recognised in the text, and none is added."""
        return self._literal.encode(self._literal.escape(text), add_special_tokens=False)

    @cached_property
    def _literal(self) -> ControlTokens:
        return self.control_tokens(lambda _: False)

    def control_tokens(self, is_markup: Callable[[str], bool]) -> ControlTokens:
        """The special tokens, those like `<|...|>`, and the other tags that `is_markup` picks."""
        return ControlTokens(self._inner, is_markup)

    def encode_many(
        self, items: Sequence[tuple[str, ...]], add_special_tokens: bool, with_offsets: bool = False
    ) -> list[Encoding]:
        """Each item is one text or a pair of them, in valid Unicode."""
        given = [item if len(item) > 1 else item[0] for item in items]
        encode = self._inner.encode_batch if with_offsets else self._inner.encode_batch_fast
        return list(encode(given, add_special_tokens=add_special_tokens))

    def decode(self, token_ids: Iterable[int]) -> str:
        """A whole text, special tokens included."""
        text = b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_leading_space else text

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text; nothing for a padding row of the model."""
        known = self._bytes.get(token_id)
        if known is None:
            known = self._bytes[token_id] = self.uncached_token_bytes(token_id)
        return known

    def uncached_token_bytes(self, token_id: int) -> bytes:
        """As `token_bytes`, for a pass over the whole vocabulary, which is too much to keep."""
        piece: str | None = self._added.get(token_id)
        if piece is not None and (self._is_byte_level or self._inner.decoder is None):
            return piece.encode()
        piece = piece or self._inner.id_to_token(token_id)
        if piece is None:
            return b""
        if self._is_byte_level and _BYTE_LETTERS.issuperset(piece):
            return piece.translate(_BYTE_OF_CODE).encode("latin-1")
        if self._has_byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        decoder = self._inner.decoder
        if decoder is None:
            return f" {piece}".encode()
        # After another token, so that rules for the start of a text do not apply.
        return str(decoder.decode(["a", piece])).removeprefix("a").encode()


def find_tokenizer(folder: Path) -> Path | None:
    paths = (folder / name for name in (*TOKENIZER_FILES, VOCAB_FILE))
    return next((path for path in paths if path.exists()), None)


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which chat templates use."""
    extra = config.get("extra_special_tokens")
    named = {}
    for key, value in (config | (extra if isinstance(extra, dict) else {})).items():
        content = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(content, str):
            named[key] = content
    return named


def _step_types(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_types, decoder.get("decoders", [])))
