"""Thread pools for a request's CPU work, by input size: large inputs wait only for each other."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import msgspec

from stoker.protocol.image_parts import image_parts, replace_images, source_of
from stoker.protocol.request import ChatPrompt, InfillPrompt, Prompt, TextPrompt, has_images

T = TypeVar("T")

# Sizes are in characters, bytes or tokens, whichever the work goes through.
SMALL = 2**14  # a few milliseconds of tokenising
LARGE = 2**18

_BASE64_PER_CHARACTER = 64  # reading that much of an image takes as long as tokenising one
_SWITCH_SECONDS = 2e-4  # Python's default is 5e-3
_NUM_CPUS = os.cpu_count() or 1
_MEDIUM_POOL = ThreadPoolExecutor(min(max(_NUM_CPUS // 2, 2), 16), "stoker-medium")
# One thread, since such work can take a hundred times its input's size in memory.
_LARGE_POOL = ThreadPoolExecutor(1, "stoker-large")
# These threads mostly wait for a subprocess, which can take seconds however short the grammar.
_GRAMMAR_POOL = ThreadPoolExecutor(thread_name_prefix="stoker-compile")


async def in_lane(size: int, work: Callable[[], T], *, has_grammar: bool = False) -> T:
    """Runs `work` in the pool for inputs of `size`. Cancelling drops work that has not begun."""
    loop, run = asyncio.get_running_loop(), copy_context().run
    if size > LARGE:
        return await loop.run_in_executor(_LARGE_POOL, run, _with_short_switch_interval, work)
    if has_grammar:
        return await loop.run_in_executor(_GRAMMAR_POOL, run, work)
    return await loop.run_in_executor(_MEDIUM_POOL if size > SMALL else None, run, work)


async def off_loop_if_large(size: int, work: Callable[[], T]) -> T:
    """For light work: on a small input it runs on the event loop, as a thread would cost more."""
    return work() if size <= SMALL else await in_lane(size, work)


def _with_short_switch_interval(work: Callable[[], T]) -> T:
    """The event loop and the engine wait one switch interval for the GIL after each native call."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        return work()
    finally:
        sys.setswitchinterval(usual)


def prompt_size(*prompts: Prompt) -> int:
    """In characters, bytes or token ids: a rough measure of the work of tokenising."""
    return sum(map(_size, prompts))


def _size(prompt: Prompt) -> int:
    if isinstance(prompt, ChatPrompt) and has_images(prompt):
        text = msgspec.structs.replace(
            prompt, messages=replace_images(prompt.messages, lambda _: {})
        )
        return _size(text) + _images_size(map(source_of, image_parts(prompt.messages)))
    if isinstance(prompt, ChatPrompt):
        return len(msgspec.json.encode(prompt))
    if isinstance(prompt, InfillPrompt):
        return prompt.num_characters
    if isinstance(prompt, TextPrompt):
        return len(prompt.text) + (_images_size(prompt.images) if prompt.images else 0)
    return len(prompt.token_ids)


def _images_size(sources: Iterable[object]) -> int:
    """Never small, since a short file may have many pixels."""
    return (
        SMALL + sum(len(each) for each in sources if isinstance(each, str)) // _BASE64_PER_CHARACTER
    )
