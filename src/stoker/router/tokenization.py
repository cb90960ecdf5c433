"""Predicts the tokens that a worker will make of a prompt, to match them against its cache."""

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

from stoker.checkpoint.loader import locate_tokenizer
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.request import ChatPrompt, Prompt, TokenPrompt, Truncation, has_images
from stoker.router.image_estimates import needs_estimate, with_stand_ins
from stoker.text.renderer import AS_IN_TRANSFORMERS, Renderer
from stoker.text.tokenizer import TOKENIZER_FILES
from stoker.utils.lanes import in_lane, prompt_size


class PromptTokenizer(Protocol):
    @property
    def key(self) -> Hashable:
        """Equal for tokenizers that give the same tokens."""

    @property
    def renderer(self) -> Renderer | None:
        """The worker's tokenizer and template, if the router has them."""

    async def encode(self, prompt: Prompt, max_tokens: int | None, **options: Any) -> list[int]:
        """The arguments are those of `Renderer.encode`."""


class TokenizedPrompts(NamedTuple):
    """A request's prompts, as one worker would tokenise them."""

    tokenizer: PromptTokenizer
    tokens: Sequence[list[int]] | None  # None if tokenising failed; the worker will say why
    max_model_len: int | None = None
    is_estimate: bool = False  # text stands in for images

    @property
    def real_tokens(self) -> Sequence[list[int]] | None:
        is_made_up = self.is_estimate or isinstance(self.tokenizer, PseudoTokenizer)
        return None if is_made_up else self.tokens


class Prediction(NamedTuple):
    """What a worker will make of one prompt."""

    token_ids: list[int]
    image_keys: Sequence[tuple[int, bytes]] = ()
    is_estimate: bool = False


async def predict(
    tokenizer: PromptTokenizer,
    prompt: Prompt,
    max_tokens: int | None,
    truncation: Truncation | None,
) -> Prediction:
    if not has_images(prompt):
        return Prediction(await tokenizer.encode(prompt, max_tokens, truncation=truncation))
    renderer, size = tokenizer.renderer, prompt_size(prompt)
    if renderer is None or needs_estimate(renderer, prompt):
        text = await in_lane(size, partial(with_stand_ins, prompt))
        return Prediction(await tokenizer.encode(text, max_tokens), is_estimate=True)
    encoded = await in_lane(size, partial(renderer.encode_with_images, prompt, max_tokens))
    return Prediction(encoded.token_ids, encoded.image_keys)


class LocalTokenizer:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self.key = renderer.fingerprint

    async def encode(self, prompt: Prompt, max_tokens: int | None, **options: Any) -> list[int]:
        encode = partial(self.renderer.encode, prompt, max_tokens, **options)
        return await in_lane(prompt_size(prompt), encode)


class PseudoTokenizer:
    """Stands in for an unknown tokenizer: equal prefixes of text give equal pseudo-tokens."""

    key = "text"
    renderer = None

    async def encode(self, prompt: Prompt, max_tokens: int | None, **options: Any) -> list[int]:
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


class RendererCache:
    """Loads each tokenizer once, however many workers have it, and keeps it while one does."""

    def __init__(self, given: Mapping[str, Renderer]) -> None:
        self.given = given  # by model name, from the operator
        self._loaded: WeakValueDictionary[str, Renderer] = WeakValueDictionary()
        self._loading: dict[str, asyncio.Future[Renderer]] = {}

    async def exported(self, fingerprint: str, fetch: Callable[[], Awaitable[bytes]]) -> Renderer:
        async def load() -> Renderer:
            renderer = await asyncio.to_thread(Renderer.from_export, await fetch())
            renderer.fingerprint = fingerprint  # the export is not the files, byte for byte
            return renderer

        return await self._once(fingerprint, load)

    async def from_source(self, source: str) -> Renderer:
        """Loads the folder or hub name that a worker reports. A worker cannot cause a download."""

        def load() -> Renderer:
            return Renderer.load(_folder_on_disk(source), options=AS_IN_TRANSFORMERS)

        return await self._once(source, lambda: asyncio.to_thread(load))

    async def _once(self, key: str, load: Callable[[], Awaitable[Renderer]]) -> Renderer:
        if (renderer := self._loaded.get(key)) is not None:
            return renderer

        def finish(loading: asyncio.Future[Renderer]) -> None:
            del self._loading[key]
            if not loading.cancelled() and loading.exception() is None:
                self._loaded[key] = loading.result()

        if key not in self._loading:
            self._loading[key] = asyncio.ensure_future(load())
            self._loading[key].add_done_callback(finish)
        return await asyncio.shield(self._loading[key])


def _folder_on_disk(source: str) -> Path:
    if os.path.exists(source):  # noqa: PTH110  (Path's method raises on a name that is too long)
        return locate_tokenizer(source)
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):  # it is not even a hub name
        for name in TOKENIZER_FILES:
            if isinstance(cached := try_to_load_from_cache(source, name), str):
                return Path(cached).parent
    raise StokerError(f"{source!r} is not on this machine; --model NAME=SOURCE would fetch it")
