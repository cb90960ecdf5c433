"""Finds the quickest way to a foreign worker's exact tokens.

A tokenizer of the router's own is quickest, but the worker may run another template, or a library
that reads the same files differently. So each is tried against the worker's /tokenize first.
"""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from stoker.protocol.errors import StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.request import ChatPrompt, Prompt, TextPrompt, TokenPrompt, has_images
from stoker.router.remotes.connection import (
    Connection,
    WorkerFullError,
    WorkerTimeoutError,
    WorkerUnreachableError,
)
from stoker.router.remotes.foreign_request import prompt_fields
from stoker.router.tokenization import (
    LocalTokenizer,
    PromptTokenizer,
    PseudoTokenizer,
    RendererCache,
    checked_tokens,
)
from stoker.text.renderer import Renderer

logger = logging.getLogger(__name__)

_LOAD_SECONDS = 20
_TEXT = "It's 12345.678  times\n\n  naïve, 你好 🙂\tdef f(x): return x[0]  # 2026-01-31 "
_TURNS = (("user", "Hi"), ("assistant", "Hello."), ("user", _TEXT))
# One of each kind but "tools" and "images", which have too many forms for a sample to vouch for.
_SAMPLES: list[Prompt] = [
    TextPrompt(_TEXT),
    ChatPrompt([{"role": role, "content": text} for role, text in _TURNS]),
    ChatPrompt([{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]),
]


class RemoteTokenizer:
    """Asks the worker's /tokenize, unless a local renderer is known to agree with it."""

    def __init__(self, connection: Connection, model: str) -> None:
        self._connection = connection
        self._model = model
        self.key: tuple[object, ...] = ()
        self.renderer: Renderer | None = None
        self.local_kinds: set[str] = set()  # of prompts

    async def encode(self, prompt: Prompt, max_tokens: int | None, **options: Any) -> list[int]:
        if isinstance(prompt, TokenPrompt):
            return checked_tokens(prompt)
        if self.renderer is not None and _kind(prompt) in self.local_kinds:
            return await LocalTokenizer(self.renderer).encode(prompt, max_tokens, **options)
        return await self._connection.tokenize({"model": self._model, **prompt_fields(prompt)})


async def choose_tokenizer(
    connection: Connection, models: Sequence[ModelCard], source: str, renderers: RendererCache
) -> PromptTokenizer:
    """`source` is where the worker says that its tokenizer came from."""
    name = models[0].name
    tokenizer = RemoteTokenizer(connection, name)
    expected = [await _tokens_or_none(tokenizer, sample) for sample in _SAMPLES]
    renderer = next((renderers.given[m.name] for m in models if m.name in renderers.given), None)
    renderer = renderer or await _load(source, renderers, connection.url)
    if not any(expected):
        if renderer is not None:
            return LocalTokenizer(renderer)
        logger.warning(
            "%s has no /tokenize, so its prompts are compared as text; name its tokenizer with "
            "--model %s=SOURCE",
            connection.url,
            name,
        )
        return PseudoTokenizer()

    if renderer is not None:
        local = LocalTokenizer(renderer)
        agrees = {
            _kind(sample): await _tokens_or_none(local, sample) == tokens or tokens is None
            for sample, tokens in zip(_SAMPLES, expected, strict=True)
        }
        tokenizer.renderer = renderer
        tokenizer.local_kinds = {kind for kind, is_same in agrees.items() if is_same}
        if len(tokenizer.local_kinds) < len(agrees):
            logger.info("%s tokenises in its own way, so it is asked for tokens", connection.url)
    tokenizer.key = (name, repr(expected), renderer and renderer.fingerprint)
    return tokenizer


async def _load(source: str, renderers: RendererCache, url: str) -> Renderer | None:
    try:
        async with asyncio.timeout(_LOAD_SECONDS):
            return await renderers.from_source(source)
    except (StokerError, TimeoutError) as error:
        logger.info("The tokenizer of %s is not at hand: %s", url, str(error) or "it took too long")
        return None


async def _tokens_or_none(tokenizer: PromptTokenizer, prompt: Prompt) -> list[int] | None:
    try:
        return await tokenizer.encode(prompt, None)
    except (WorkerFullError, WorkerTimeoutError, WorkerUnreachableError):
        raise
    except StokerError:
        return None


def _kind(prompt: Prompt) -> str:
    """Classifies a prompt by what servers reshape, each in its own way: tools and content parts."""
    if not isinstance(prompt, ChatPrompt):
        return "text"
    if has_images(prompt):
        return "images"
    if prompt.tools or any(message.get("tool_calls") for message in prompt.messages):
        return "tools"
    has_parts = any(isinstance(message.get("content"), list) for message in prompt.messages)
    return "parts" if has_parts else "chat"
