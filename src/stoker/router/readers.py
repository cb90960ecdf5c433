"""Ways to learn the tokens that a worker will make of a prompt."""

import asyncio
import os
from array import array
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import msgspec

from stoker.core.errors import RequestError, StokerError
from stoker.core.lanes import in_lane, prompt_size
from stoker.core.request import ChatPrompt, Prompt, TokenPrompt
from stoker.text.prompts import AS_IN_TRANSFORMERS, PromptEncoder


class PromptReader(Protocol):
    @property
    def key(self) -> Hashable:
        """Equal for readers that give the same tokens."""

    @property
    def encoder(self) -> PromptEncoder | None:
        """The worker's tokenizer and template, if the router has them."""

    async def read(self, prompt: Prompt, max_tokens: int | None, **options: Any) -> list[int]:
        """The arguments are those of `PromptEncoder.encode`."""


class Reading(NamedTuple):
    """A request's prompts, as one group of workers reads them."""

    reader: PromptReader
    tokens: Sequence[list[int]] | None  # None if they could not be read; the worker will say why
    max_model_len: int | None = None  # of the worker in question

    @property
    def real_tokens(self) -> Sequence[list[int]] | None:
        return None if isinstance(self.reader, TextReader) else self.tokens


class LocalReader:
    def __init__(self, encoder: PromptEncoder) -> None:
        self.encoder = encoder
        self.key = encoder.fingerprint

    async def read(self, prompt: Prompt, max_tokens: int | None, **options: Any) -> list[int]:
        encode = partial(self.encoder.encode, prompt, max_tokens, **options)
        return await in_lane(prompt_size(prompt), encode)


class TextReader:
    """For a worker whose tokens cannot be known. Equal prefixes of text still meet again."""

    key = "text"
    encoder = None

    async def read(self, prompt: Prompt, max_tokens: int | None, **options: Any) -> list[int]:
        if isinstance(prompt, TokenPrompt):
            return checked_tokens(prompt)
        content = (prompt.tools, prompt.messages) if isinstance(prompt, ChatPrompt) else prompt.text
        text = msgspec.json.encode(content)
        words = array("I")  # four bytes are about a token
        words.frombytes(text[: len(text) - len(text) % words.itemsize])
        return words.tolist()


def checked_tokens(prompt: TokenPrompt) -> list[int]:
    try:
        return array("I", prompt.token_ids).tolist()
    except (TypeError, OverflowError):
        raise RequestError("the prompt holds something that is no token id", "prompt") from None


class Encoders:
    """Loads each tokenizer once, however many workers have it, and keeps it while one does."""

    def __init__(self, given: Mapping[str, PromptEncoder]) -> None:
        self.given = given  # by model name, from the operator
        self._loaded: WeakValueDictionary[str, PromptEncoder] = WeakValueDictionary()
        self._loading: dict[str, asyncio.Future[PromptEncoder]] = {}

    async def exported(
        self, fingerprint: str, fetch: Callable[[], Awaitable[bytes]]
    ) -> PromptEncoder:
        async def load() -> PromptEncoder:
            encoder = await asyncio.to_thread(PromptEncoder.from_export, await fetch())
            encoder.fingerprint = fingerprint  # the export is not the files, byte for byte
            return encoder

        return await self._once(fingerprint, load)

    async def from_source(self, source: str) -> PromptEncoder:
        """A folder or a hub name, as a worker gives it. That is no licence to download it."""

        def load() -> PromptEncoder:
            return PromptEncoder.load(_folder_on_disk(source), options=AS_IN_TRANSFORMERS)

        return await self._once(source, lambda: asyncio.to_thread(load))

    async def _once(self, key: str, load: Callable[[], Awaitable[PromptEncoder]]) -> PromptEncoder:
        if (encoder := self._loaded.get(key)) is not None:
            return encoder

        def finish(loading: asyncio.Future[PromptEncoder]) -> None:
            del self._loading[key]
            if not loading.cancelled() and loading.exception() is None:
                self._loaded[key] = loading.result()

        if key not in self._loading:
            self._loading[key] = asyncio.ensure_future(load())
            self._loading[key].add_done_callback(finish)
        return await asyncio.shield(self._loading[key])


def _folder_on_disk(source: str) -> Path:
    if os.path.isdir(source):  # noqa: PTH112  (Path's method raises on a name that is too long)
        return Path(source)
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):  # it is not even a hub name
        if isinstance(cached := try_to_load_from_cache(source, "tokenizer.json"), str):
            return Path(cached).parent
    raise StokerError(f"{source!r} is not on this machine; --model NAME=SOURCE would fetch it")
