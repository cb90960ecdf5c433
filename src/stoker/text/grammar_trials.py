"""Compiles a grammar in a process of its own first, to learn whether that ends in time.

llguidance cannot be interrupted, and its limits do not bound its time: a long chain of `a?` takes
minutes and gigabytes, and so can reading GBNF. So a helper holds the vocabulary and forks for each
trial, and the kernel ends a trial that uses up its time. The helper runs this file, which imports
nothing of Stoker's.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Literal

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

MAX_COMPILE_SECONDS = 2.0  # of CPU time, so that a busy machine refuses no more than an idle one

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_LEAST_STACK, _STACK_PER_KIB = 2**23, 2**21  # address space: only what is used takes memory
_MAX_CHAIN_KIB = 256  # references chain only within one structure, which is no larger
_STACK_LOCK = threading.Lock()  # the size is a setting of the process
_MAX_REMEMBERED = 4096
_BEGAN = b"b"

_Job = Literal["compile", "to_lark"]


class _Wrapped:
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
    """The last token is the end token."""
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Wrapped(tokens, encode)))


def start_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    """Releases the GIL. The first mask, which is the slowest, is computed here too."""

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


class GrammarTrials:
    """Safe to call from several threads, whose trials run side by side.

    Its methods raise TimeoutError past the limit, and another OSError if the helper cannot run.
    """

    def __init__(self, spell_tokens: Callable[[], list[bytes]]) -> None:
        self._spell_tokens = spell_tokens
        self._lock = threading.Lock()
        self._helper: _Helper | None = None
        self._passed: set[bytes] = set()  # agents send the same tools in every turn

    def check(self, grammar: str) -> None:
        digest = sha256(grammar.encode()).digest()
        if digest not in self._passed and hasattr(os, "fork"):
            self._run("compile", grammar)
            if len(self._passed) >= _MAX_REMEMBERED:
                self._passed.clear()
            self._passed.add(digest)

    def to_lark(self, text: str) -> str:
        """From Lark or GBNF. Raises ValueError for anything else."""
        return self._run("to_lark", text) if hasattr(os, "fork") else _to_lark(text)

    def _run(self, job: _Job, text: str) -> str:
        helper = self._helper_other_than(None)
        try:
            return helper.run(job, text)
        except ConnectionError:  # someone has killed it
            return self._helper_other_than(helper).run(job, text)

    def _helper_other_than(self, dead: "_Helper | None") -> "_Helper":
        with self._lock:
            if self._helper is None or self._helper is dead:
                self._helper = _Helper(self._spell_tokens())
            return self._helper


class _Helper:
    """Its process ends when it is dropped."""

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
        weakref.finalize(self, _stop_helper, process, self._control)
        assert process.stdin is not None
        with process.stdin as pipe:
            pickle.dump(tokens, pipe)

    def run(self, job: _Job, text: str) -> str:
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as answer:
            with theirs:
                socket.send_fds(self._control, [_BEGAN], [theirs.fileno()])
            ours.sendall(pickle.dumps((job, text, MAX_COMPILE_SECONDS)))
            if answer.read(1) != _BEGAN:
                raise ConnectionError("the process that tries grammars has ended")
            if not (pickled := answer.read()):
                raise TimeoutError
        if isinstance(outcome := pickle.loads(pickled), ValueError):
            raise outcome
        return str(outcome)


def _stop_helper(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


def _serve_trials(control: socket.socket) -> None:
    """Until the other end closes, as it does however its process ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    tokenizer: llguidance.LLTokenizer | None = None

    def encode(text: bytes) -> list[int]:
        return tokenizer.greedy_tokenize(text.decode()) if tokenizer else []

    tokenizer = index_tokens(pickle.load(sys.stdin.buffer), encode)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as line:
            if not os.fork():
                try:
                    control.close()
                    _run_trial(tokenizer, line)
                finally:
                    os._exit(0)


def _run_trial(tokenizer: llguidance.LLTokenizer, line: socket.socket) -> None:
    job, text, seconds = pickle.load(line.makefile("rb"))
    line.sendall(_BEGAN)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
    outcome: str | ValueError = ""
    try:
        if job == "compile":
            start_matcher(tokenizer, text)
        else:
            outcome = _to_lark(text)
    except ValueError as error:
        outcome = error
    signal.setitimer(signal.ITIMER_PROF, 0)
    line.sendall(pickle.dumps(outcome))
    line.shutdown(socket.SHUT_WR)  # sooner than the exit would


def _to_lark(text: str) -> str:
    try:
        return any_to_lark(text)
    except Exception as error:  # its GBNF reader raises nothing narrower
        raise ValueError(str(error) or type(error).__name__) from None


if __name__ == "__main__":
    _serve_trials(socket.socket(fileno=int(sys.argv[1])))
