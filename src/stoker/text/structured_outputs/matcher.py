"""Compiles grammars with llguidance, and computes the grammar bitmask for each next token."""

import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial

import llguidance
import numpy as np

from stoker.protocol.arrays import Ints
from stoker.protocol.errors import RequestError, UnavailableError, first_line
from stoker.text.structured_outputs.json_schema.limits import OutOfTimeError, UnenforceableError
from stoker.text.structured_outputs.mask_budget import MaskBudget
from stoker.text.structured_outputs.validator import (
    MAX_COMPILE_SECONDS,
    GrammarValidator,
    index_tokens,
    start_matcher,
)
from stoker.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # how llguidance marks a token that no text can stand for


class GrammarCompiler:
    """Compiles grammars against one model's vocabulary. Safe to call from several threads."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, end_ids: Collection[int], markup_ids: Collection[int]
    ) -> None:
        """`markup_ids` are special tokens that a grammar matches by their text."""
        self._tokenizer = tokenizer
        self.size = size
        self.end_ids = sorted(end_ids)
        self._barred = (tokenizer.special_ids - {*markup_ids}) | {*end_ids}
        self._lock = threading.Lock()
        self._prepared: llguidance.LLTokenizer | None = None
        self._token_bytes = cache(partial(_token_bytes, tokenizer, size, self._barred))
        self._validator = GrammarValidator(self._token_bytes)

    def prepare(self) -> llguidance.LLTokenizer:
        """Indexes the vocabulary once, which holds the GIL for a good part of a second."""
        with self._lock:
            if self._prepared is None:
                # The collector cannot see a cycle through llguidance, and would never free it.
                compiler = weakref.proxy(self)
                tokens = self._token_bytes()
                self._prepared = index_tokens(tokens, lambda text: compiler._encode(text))
            return self._prepared

    def to_lark(self, text: str) -> str:
        """Converts a client's grammar, which is in Lark or GBNF."""
        with _within_time(param := "structured_outputs"):
            try:
                return self._validator.to_lark(text)
            except ValueError as error:
                cause = first_line(error)
        raise RequestError(f"the grammar is neither Lark nor GBNF: {cause}", param)

    def probe(self, grammar: str) -> tuple[bool, float]:
        """Whether the grammar allows any text, and the CPU seconds that it took to find out."""
        try:
            return self._validator.probe(grammar)
        except ValueError as error:
            raise UnenforceableError(f"a pattern is too complex: {_cause(str(error))}") from None
        except TimeoutError:
            raise OutOfTimeError from None
        except OSError as error:
            raise UnavailableError(f"grammars cannot be compiled now: {error}") from None

    def compile(self, grammar: str, param: str) -> "LLGuidanceMatcher":
        """`param` names the request's field in errors. The GIL is released meanwhile."""
        with _within_time(param):
            try:
                self._validator.check(grammar)
            except ValueError as error:
                cause = f"it is too complex to follow through an answer: {_cause(str(error))}"
                raise RequestError(f"{param} cannot be enforced: {cause}", param) from None
        matcher = start_matcher(self.prepare(), grammar)
        if matcher.is_error():
            raise RequestError(f"{param} cannot be enforced: {_cause(matcher.get_error())}", param)
        return LLGuidanceMatcher(matcher, self, MaskBudget())

    def _encode(self, given: bytes) -> list[int]:
        """Tokenises text that the grammar forces: with the model's tokenizer, if that is exact."""
        text = given.decode()
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        is_usable = self._barred.isdisjoint(token_ids) and max(token_ids, default=0) < self.size
        # The tokenizer may have normalised it, or put a space in front.
        is_exact = b"".join(map(self._tokenizer.token_bytes, token_ids)) == given
        if self._prepared is None or (is_usable and is_exact):
            return token_ids
        return self._prepared.greedy_tokenize(text)


@contextmanager
def _within_time(param: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise RequestError(
            f"{param} cannot be enforced: compiling it takes longer than the limit of "
            f"{MAX_COMPILE_SECONDS:g} s",
            param,
        ) from None
    except OSError as error:
        raise UnavailableError(f"grammars cannot be compiled now: {error}") from None


def _token_bytes(tokenizer: Tokenizer, size: int, barred: Collection[int]) -> list[bytes]:
    tokens = [
        _SPECIAL + text if token in barred or text[:1] in (b"", _SPECIAL) else text
        for token, text in enumerate(map(tokenizer.uncached_token_bytes, range(size)))
    ]
    # llguidance's one end token lies past the model's, and stands for all of the model's own.
    return [*tokens, _SPECIAL + b"<end>"]


class LLGuidanceMatcher:
    """The engine's GrammarMatcher, for one sequence."""

    def __init__(
        self, matcher: llguidance.LLMatcher, compiler: GrammarCompiler, budget: MaskBudget
    ) -> None:
        self._start = matcher
        self._compiler = compiler  # which llguidance calls, but does not keep alive
        self._end_token = compiler.size
        self._end_ids = compiler.end_ids
        self._budget = budget
        self._is_started = False  # the next bitmask is being computed, or has been
        self._next_bitmask: Ints | None = None

    @cached_property
    def _matcher(self) -> llguidance.LLMatcher:
        """Copied when first used: it can take megabytes, and many choices may be waiting."""
        return self._start.deep_copy()

    @property
    def failure(self) -> str | None:
        return _cause(self._matcher.get_error()) if self._matcher.is_error() else None

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def copy(self) -> "LLGuidanceMatcher":
        """A matcher at the grammar's start, for another choice of the same request."""
        return LLGuidanceMatcher(self._start, self._compiler, self._budget)

    def is_ready(self) -> bool:
        self._is_started = self._is_started or self._budget.start(self._prepare_bitmask)
        return self._next_bitmask is not None

    def allowed_prefix(self, draft: list[int]) -> list[int]:
        return [] if self._budget.is_slow else draft[: self._matcher.validate_tokens(draft)]

    def masks(self, draft: list[int]) -> list[Ints]:
        masks = [self._mask() if self._next_bitmask is None else self._next_bitmask]
        for token in draft:
            self._matcher.consume_token(token)
            masks.append(self._mask())
        if draft:
            self._matcher.rollback(len(draft))
        return masks

    def advance(self, token: int) -> bool:
        self._is_started, self._next_bitmask = False, None
        self._matcher.consume_token(self._end_token if token in self._end_ids else token)
        return self.is_complete

    def _prepare_bitmask(self) -> None:
        self._next_bitmask = self._mask()

    def _mask(self) -> Ints:
        """One bit for each token id, set if the token is allowed."""
        bits = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            bits = bytearray(len(bits))
        elif bits[self._end_token // 8] >> self._end_token % 8 & 1:
            for token in self._end_ids:
                bits[token // 8] |= 1 << token % 8
        return np.frombuffer(bits, np.int32)


def _cause(error: str) -> str:
    lines = (line.strip() for line in error.splitlines())
    # The rest quotes the grammar that was built around the client's.
    return " ".join(line for line in lines if " | " not in line and "non-verbose" not in line)[:400]
