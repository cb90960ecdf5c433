"""Validates a grammar by compiling it in a subprocess first, under a time limit.

llguidance cannot be interrupted, and its limits do not bound its time: a long chain of `a?` takes
minutes and gigabytes, and so can reading GBNF. So a fork server holds the vocabulary and forks for
each job, and the kernel ends a child that uses up its time. The fork server runs this file, which
imports nothing of Stoker's.
"""

import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any, Literal

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

MAX_COMPILE_SECONDS = 2.0  # of CPU time, so that a busy machine refuses no more than an idle one

# Wider than llguidance's own, which an object of 500 optional properties passes in mid-answer.
# They bound the work for one token of one answer.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=400_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
_DRY_RUN_TOKENS, _DRY_RUN_SECONDS = 24, 0.5
_LEAST_STACK, _STACK_PER_KIB = 2**23, 2**21  # address space: only what is used takes memory
_MAX_CHAIN_KIB = 256  # references chain only within one structure, which is no larger
_STACK_LOCK = threading.Lock()  # the size is a setting of the process
_MAX_CACHED = 4096
_BEGAN = b"b"
_ALLOWED = 200  # in llguidance's masks of one byte for each token

_Job = Literal["compile", "probe", "to_lark"]


class _TokenizerAdapter:
    """What llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], encode: Callable[[bytes], list[int]]) -> None:
        self.tokens = tokens
        self.eos_token_id = len(tokens) - 1
        self._encode = encode

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text)


def index_tokens(
    tokens: list[bytes], encode: Callable[[bytes], list[int]]
) -> llguidance.LLTokenizer:
    """`tokens` are each id's bytes, and the last of them is the end token."""
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_TokenizerAdapter(tokens, encode)))


def start_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    """Compiles the grammar and computes its first bitmask, which is the slowest, off the GIL."""

    def start() -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()
        return matcher

    # llguidance recurses along chains of references, and an overflow would end the process.
    stack = _LEAST_STACK + _STACK_PER_KIB * min(len(grammar) // 1024, _MAX_CHAIN_KIB)
    with ThreadPoolExecutor(1, "grammar") as pool:
        with _STACK_LOCK:
            usual = threading.stack_size(stack)
            try:
                compiling = pool.submit(start)
            finally:
                threading.stack_size(usual)
        return compiling.result()


class GrammarValidator:
    """Safe to call from several threads, whose jobs run side by side.

    Its methods raise TimeoutError past the limit, and another OSError if no subprocess can run.
    """

    def __init__(self, token_bytes: Callable[[], list[bytes]]) -> None:
        self._token_bytes = token_bytes
        self._lock = threading.Lock()
        self._server: _ForkServer | None = None
        self._outcomes: dict[bytes, Any] = {}  # agents send the same tools in every turn

    def check(self, grammar: str) -> None:
        """Raises ValueError if even a short answer takes the grammar past llguidance's limits."""
        self._cached("compile", grammar)

    def probe(self, grammar: str) -> tuple[bool, float]:
        """Whether the grammar allows any text, and the CPU seconds spent. ValueError if unknown."""
        return self._cached("probe", grammar)

    def to_lark(self, text: str) -> str:
        """Converts Lark or GBNF. Raises ValueError for anything else."""
        return str(self._run("to_lark", text)[0])

    def _cached(self, job: _Job, text: str) -> tuple[Any, float]:
        digest, seconds = sha256(f"{job} {text}".encode()).digest(), 0.0
        if (outcome := self._outcomes.get(digest)) is None:
            try:
                outcome, seconds = self._run(job, text)
            except TimeoutError:
                outcome = TimeoutError
            if len(self._outcomes) >= _MAX_CACHED:
                self._outcomes.clear()
            self._outcomes[digest] = outcome
        if outcome is TimeoutError:
            raise TimeoutError
        return outcome, seconds

    def _run(self, job: _Job, text: str) -> tuple[Any, float]:
        server = self._server_other_than(None)
        try:
            return server.run(job, text)
        except ConnectionError:  # someone has killed it
            return self._server_other_than(server).run(job, text)

    def _server_other_than(self, dead: "_ForkServer | None") -> "_ForkServer":
        with self._lock:
            if self._server is None or self._server is dead:
                self._server = _ForkServer(self._token_bytes())
            return self._server


class _ForkServer:
    """The parent's handle on the fork server, which ends when this object is collected."""

    def __init__(self, tokens: list[bytes]) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # so that it outlasts Ctrl-C, as running requests do
            )
        weakref.finalize(self, _stop_server, process, self._control)
        assert process.stdin is not None
        with process.stdin as pipe:
            pickle.dump(tokens, pipe)

    def run(self, job: _Job, text: str) -> tuple[Any, float]:
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as answer:
            with theirs:
                socket.send_fds(self._control, [_BEGAN], [theirs.fileno()])
            ours.sendall(pickle.dumps((job, text, MAX_COMPILE_SECONDS)))
            if answer.read(1) != _BEGAN:
                raise ConnectionError("the process that tries grammars has ended")
            if not (pickled := answer.read()):
                raise TimeoutError
        outcome, seconds = pickle.loads(pickled)
        if isinstance(outcome, ValueError):
            raise outcome
        return outcome, seconds


def _stop_server(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


def _serve_jobs(control: socket.socket) -> None:
    """The fork server's loop. It ends when `control` closes, as it does if the parent dies."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    os.nice(10)  # the answers that are under way come first
    tokenizer: llguidance.LLTokenizer | None = None

    def encode(text: bytes) -> list[int]:
        return tokenizer.greedy_tokenize(text.decode()) if tokenizer else []

    tokenizer = index_tokens(pickle.load(sys.stdin.buffer), encode)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if not os.fork():
                try:
                    control.close()
                    _run_job(tokenizer, connection)
                finally:
                    os._exit(0)


def _run_job(tokenizer: llguidance.LLTokenizer, connection: socket.socket) -> None:
    job, text, seconds = pickle.load(connection.makefile("rb"))
    connection.sendall(_BEGAN)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
    outcome: str | bool | ValueError = True
    try:
        if job == "compile":
            matcher = start_matcher(tokenizer, text)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            _dry_run(matcher)
        else:
            outcome = _probe(text) if job == "probe" else _to_lark(text)
    except ValueError as error:
        outcome = error
    signal.setitimer(signal.ITIMER_PROF, 0)
    connection.sendall(pickle.dumps((outcome, time.process_time())))
    connection.shutdown(socket.SHUT_WR)  # sooner than the exit would


def _dry_run(matcher: llguidance.LLMatcher) -> None:
    """Begins a random answer: an ambiguous pattern compiles quickly, and fails a few tokens in."""
    if matcher.is_error():  # the caller's own matcher will say why
        return
    rng, end = random.Random(0), time.process_time() + _DRY_RUN_SECONDS
    for _ in range(_DRY_RUN_TOKENS):
        if matcher.is_stopped() or time.process_time() > end:
            break
        allowed = matcher.compute_logit_bias()
        token = allowed.find(_ALLOWED, rng.randrange(len(allowed)))
        matcher.consume_token(token if token >= 0 else max(allowed.find(_ALLOWED), 0))
    if _is_past_limits(matcher):
        raise ValueError(matcher.get_error())


def _is_past_limits(matcher: llguidance.LLMatcher) -> bool:
    """Whether it failed on llguidance's limits, and not merely because no token fits."""
    return matcher.is_error() and "NoExtension" not in matcher.get_error()


def _probe(grammar: str) -> bool:
    tokenizer = index_tokens([*(bytes([each]) for each in range(255)), b"\xff<end>"], list)
    matcher = start_matcher(tokenizer, grammar)
    if _is_past_limits(matcher):
        raise ValueError(matcher.get_error())
    return not matcher.is_stopped()


def _to_lark(text: str) -> str:
    try:
        return any_to_lark(text)
    except Exception as error:  # its GBNF reader raises nothing narrower
        raise ValueError(str(error) or type(error).__name__) from None


if __name__ == "__main__":
    _serve_jobs(socket.socket(fileno=int(sys.argv[1])))
