"""Runs a request's work off the event loop, where large inputs wait only for each other."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import msgspec

from stoker.protocol.request import ChatPrompt, InfillPrompt, Prompt, TextPrompt

T = TypeVar("T")

# Sizes are in characters, bytes or tokens, whichever the work goes through.
SMALL = 2**14  # a few milliseconds of tokenising
LARGE = 2**18

_SWITCH_SECONDS = 2e-4  # Python's default is 5e-3
_NUM_CPUS = os.cpu_count() or 1
_MEDIUM_LANE = ThreadPoolExecutor(min(max(_NUM_CPUS // 2, 2), 16), "stoker-medium")
# One thread, since such work can take a hundred times its input's size in memory.
_LARGE_LANE = ThreadPoolExecutor(1, "stoker-large")
# Its threads mostly wait for other processes, each for seconds however short the grammar.
_GRAMMAR_LANE = ThreadPoolExecutor(thread_name_prefix="stoker-compile")


async def in_lane(size: int, work: Callable[[], T], *, has_grammar: bool = False) -> T:
    """On a thread. Cancelling it drops work that has not begun."""
    loop, run = asyncio.get_running_loop(), copy_context().run
    if size > LARGE:
        return await loop.run_in_executor(_LARGE_LANE, run, _giving_way, work)
    if has_grammar:
        return await loop.run_in_executor(_GRAMMAR_LANE, run, work)
    return await loop.run_in_executor(_MEDIUM_LANE if size > SMALL else None, run, work)


async def off_loop_if_large(size: int, work: Callable[[], T]) -> T:
    """For work so light that, on a small input, a thread would cost more than it does."""
    return work() if size <= SMALL else await in_lane(size, work)


def _giving_way(work: Callable[[], T]) -> T:
    """The loop and the engine retake the GIL after each native call, and wait this long for it."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        return work()
    finally:
        sys.setswitchinterval(usual)


def prompt_size(*prompts: Prompt) -> int:
    return sum(map(_size, prompts))


def _size(prompt: Prompt) -> int:
    if isinstance(prompt, ChatPrompt):
        return len(msgspec.json.encode(prompt))
    if isinstance(prompt, InfillPrompt):
        return prompt.num_characters
    return len(prompt.text if isinstance(prompt, TextPrompt) else prompt.token_ids)
