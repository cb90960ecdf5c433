"""Holds sequences to a grammar, with llguidance."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import RequestError
from stoker.core.structure import MAX_STRUCTURE_BYTES
from stoker.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # how llguidance marks a token that no text can stand for
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_LEAST_STACK, _STACK_PER_KIB = 2**23, 2**21  # address space: only what is used takes memory
_STACK_LOCK = threading.Lock()  # the size is a setting of the process


class Vocabulary:
    """A model's tokens as llguidance needs them. Safe to call from several threads."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, end_ids: Collection[int], markup_ids: Collection[int]
    ) -> None:
        """`markup_ids` are special tokens that a grammar spells as text."""
        self._tokenizer = tokenizer
        self._size = size
        self._end_ids = sorted(end_ids)
        self._barred = (tokenizer.special_ids - {*markup_ids}) | {*end_ids}
        self._lock = threading.Lock()
        self._prepared: llguidance.LLTokenizer | None = None

    def prepare(self) -> llguidance.LLTokenizer:
        """The first call holds the GIL for a good part of a second."""
        with self._lock:
            self._prepared = self._prepared or self._build()
            return self._prepared

    def compile(self, grammar: str, param: str) -> "GrammarGuide":
        """Releases the GIL. The first mask, which is the slowest, is computed here too."""
        # llguidance recurses along chains of references, and an overflow would end the process.
        stack = _LEAST_STACK + _STACK_PER_KIB * (min(len(grammar), MAX_STRUCTURE_BYTES) // 1024)
        with ThreadPoolExecutor(1, "grammar") as pool:
            with _STACK_LOCK:
                usual = threading.stack_size(stack)
                try:
                    compiling = pool.submit(self._start, grammar)
                finally:
                    threading.stack_size(usual)
            matcher = compiling.result()
        if matcher.is_error():
            raise RequestError(f"{param} cannot be enforced: {_cause(matcher)}", param)
        return GrammarGuide(matcher, self._size, self._end_ids)

    def _start(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self.prepare(), grammar, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()
        return matcher

    def _build(self) -> llguidance.LLTokenizer:
        spelled = (self._tokenizer.spell(token) for token in range(self._size))
        tokens = [
            _SPECIAL + text if token in self._barred or text[:1] in (b"", _SPECIAL) else text
            for token, text in enumerate(spelled)
        ]
        # Its one end token lies past the model's, and stands for all of the model's own.
        tokens.append(_SPECIAL + b"<end>")
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Wrapped(tokens, self._encode)))

    def _encode(self, given: bytes) -> list[int]:
        """How text that the grammar dictates is spelled: as the model has seen it, if possible."""
        text = given.decode()
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        is_usable = self._barred.isdisjoint(token_ids) and max(token_ids, default=0) < self._size
        # The tokenizer may have normalised it, or put a space in front.
        is_exact = b"".join(map(self._tokenizer.token_bytes, token_ids)) == given
        if self._prepared is None or (is_usable and is_exact):
            return token_ids
        return self._prepared.greedy_tokenize(text)


class _Wrapped:
    bos_token_id = None

    def __init__(self, tokens: list[bytes], encode: Callable[[bytes], list[int]]) -> None:
        self.tokens = tokens
        self.eos_token_id = len(tokens) - 1
        self._encode = encode

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text)


class GrammarGuide:
    def __init__(self, matcher: llguidance.LLMatcher, end_token: int, end_ids: list[int]) -> None:
        self._matcher = matcher
        self._end_token = end_token
        self._end_ids = end_ids

    @property
    def failure(self) -> str | None:
        return _cause(self._matcher) if self._matcher.is_error() else None

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def copy(self) -> "GrammarGuide":
        return GrammarGuide(self._matcher.deep_copy(), self._end_token, self._end_ids)

    def allowed_prefix(self, draft: list[int]) -> list[int]:
        return draft[: self._matcher.validate_tokens(draft)]

    def masks(self, draft: list[int]) -> list[Ints]:
        masks = [self._mask()]
        for token in draft:
            self._matcher.consume_token(token)
            masks.append(self._mask())
        if draft:
            self._matcher.rollback(len(draft))
        return masks

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(self._end_token if token in self._end_ids else token)
        return self.is_complete

    def _mask(self) -> Ints:
        bits = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            bits = bytearray(len(bits))
        elif bits[self._end_token // 8] >> self._end_token % 8 & 1:
            for token in self._end_ids:
                bits[token // 8] |= 1 << token % 8
        return np.frombuffer(bits, np.int32)


def _cause(matcher: llguidance.LLMatcher) -> str:
    lines = (line.strip() for line in matcher.get_error().splitlines())
    # The rest quotes the grammar that was built around the client's.
    return " ".join(line for line in lines if " | " not in line and "non-verbose" not in line)[:400]
