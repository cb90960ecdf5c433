"""The fleet's language models as a Generator, and the scores of its KV index."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial

import msgspec

from stoker.multimodal.placement import EncodedPrompt
from stoker.protocol.errors import LoadError, RequestError, UnavailableError, UnknownModelError
from stoker.protocol.generator import Generation, ModelCard
from stoker.protocol.request import GenerationRequest, Prompt, has_images
from stoker.protocol.tasks import check_task, default_model, serves
from stoker.router.dispatch import Dispatcher
from stoker.router.fleet.fleet import Fleet
from stoker.router.fleet.served_models import ServedModel
from stoker.router.image_estimates import takes_images, with_stand_ins
from stoker.router.metrics import RouterMetrics
from stoker.router.placement.balancer import Balancer
from stoker.router.pooling_router import PoolingRouter
from stoker.router.relay import Relay
from stoker.router.remotes.connection import WorkerError, WorkerLoadError
from stoker.router.remotes.foreign_tokenizer import RemoteTokenizer
from stoker.router.scoring.scorer import (
    MAX_SCORED_TOKENS,
    UNKNOWN_IMAGE,
    CachedAs,
    ScoreRequest,
    Scores,
    encode_for_scoring,
    score_tokens,
)
from stoker.router.selection import GenerationSelector
from stoker.router.tokenization import LocalTokenizer, PromptTokenizer, PseudoTokenizer
from stoker.text.renderer import Renderer
from stoker.utils.lanes import in_lane, prompt_size

_TRIES_PER_WORKER = 4


class Router:
    """Belongs to one event loop."""

    def __init__(
        self, fleet: Fleet, balancer: Balancer, metrics: RouterMetrics, max_requests: int
    ) -> None:
        """Generation and pooling may each have `max_requests` in flight."""
        self._fleet = fleet
        self._index = fleet.index
        self._renderers = fleet.renderers
        self.balancer = balancer
        self._dispatcher = Dispatcher(metrics, max_requests, _TRIES_PER_WORKER)
        self.pooling = PoolingRouter(fleet, metrics, max_requests)
        self._fetching: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by model

    def check_health(self) -> None:
        if self._fleet:
            self._fleet.check_any_up()

    def models(self) -> list[ModelCard]:
        self.check_health()
        names = {name: None for each in self._fleet if each.is_up for name in each.models}
        return [self.model(name) for name in names]

    def model(self, name: str | None) -> ModelCard:
        self._fleet.check_any_up()
        name = self._fleet.spelling_of(name) if name else self._default_model()
        cards = [worker.models[name] for worker in self._fleet if name in worker.models]
        if not cards:
            self._fleet.check_all_known(name)
            raise UnknownModelError(name, (card.name for card in self.models()))
        return max(cards, key=lambda card: (card.is_loaded, card.max_model_len or 0))

    async def tokenize(self, model: str | None, prompt: Prompt) -> list[int]:
        card = self.model(model)
        if not serves(card, "generate"):
            return await self.pooling.tokenize(card.name, prompt)
        await self._fetch_tokenizer(card.name)
        tokenizer = self._image_counter(card.name) if has_images(prompt) else None
        tokenizer = tokenizer or self._tokenizer(card.name)
        return await _encode(tokenizer, prompt, card.max_model_len, to_count=True)

    async def detokenize(self, model: str | None, token_ids: Sequence[int]) -> str:
        card = self.model(model)
        if not serves(card, "generate"):
            return await self.pooling.detokenize(card.name, token_ids)
        await self._fetch_tokenizer(card.name)
        renderer = _require_renderer(self._tokenizer(card.name).renderer, card.name)
        return await in_lane(len(token_ids), partial(renderer.decode, token_ids))

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        card = self.model(request.model)
        check_task(card, "generate")
        request = msgspec.structs.replace(request, model=card.name)
        selector = GenerationSelector(partial(self._served_models, card.name), self.balancer)
        with self._dispatcher.admit() as dispatch:
            async with aclosing(Relay(request, dispatch, selector)) as relay:
                await relay.connect()
                yield relay.generation

    async def score(self, request: ScoreRequest) -> Scores:
        name = request.model or self._default_model()
        if name not in self._renderers:
            await self._fetch_tokenizer(name)
        base = self._index.base_model(name)
        models: dict[CachedAs, set[str] | None] = {CachedAs(base or name, base and name): None}
        for served in self._served_models(name):
            card = served.worker.models[name]
            for cache in (target.feed.cache for target in served.targets if target.feed):
                key = CachedAs(cache.model, name if card.parent else None, card.adapter_digest)
                # A worker keeps the blocks of an adapter that it has unloaded or replaced.
                models[key] = {*(models.get(key) or ()), cache.pod} if key.adapter_digest else None

        renderer = self._renderers.get(name) or self._renderers.get(base or name)
        if has_images(request.prompt):  # only a worker's own tokenizer has its image processor
            own = (served.tokenizer.renderer for served in self._served_models(name))
            renderer = next(filter(takes_images, own), renderer)
        tokenizer = self._tokenizer(name) if renderer is None else LocalTokenizer(renderer)
        if isinstance(tokenizer, LocalTokenizer) or request.chat_template is not None:
            renderer = _require_renderer(tokenizer.renderer, name)
            encode = partial(encode_for_scoring, renderer, request)
            encodings, rendered = await in_lane(prompt_size(request.prompt), encode)
        else:
            prompt = with_stand_ins(request.prompt, UNKNOWN_IMAGE)
            token_ids = await _encode(tokenizer, prompt, MAX_SCORED_TOKENS)
            encodings, rendered = [EncodedPrompt(token_ids)], ""
        return score_tokens(self._index, request, models, encodings, rendered)

    def _served_models(self, model: str) -> list[ServedModel]:
        return [
            each for worker in self._fleet for each in worker.language_models if model in each.names
        ]

    async def _fetch_tokenizer(self, model: str) -> None:
        """Of a model that no worker has loaded, whose tokenizer is fetched only if it is needed."""
        if not self._lacks_tokenizer(model):
            return
        failure = None
        async with self._fetching[model]:
            for served in self._served_models(model):
                if not served.is_loaded and self._lacks_tokenizer(model):
                    try:
                        await served.worker.fetch_tokenizer(served)
                    except WorkerError as error:
                        failure = error
        if failure and self._lacks_tokenizer(model):
            if isinstance(failure, WorkerLoadError):
                raise LoadError(str(failure))
            raise UnavailableError(f"a worker was asked for the tokenizer, but {failure}")

    def _lacks_tokenizer(self, model: str) -> bool:
        served = self._served_models(model)
        has_unloaded = any(not each.is_loaded for each in served)
        return has_unloaded and all(each.tokenizer.renderer is None for each in served)

    def _tokenizer(self, model: str) -> PromptTokenizer:
        loaded_first = sorted(self._served_models(model), key=lambda each: not each.is_loaded)
        tokenizers = [served.tokenizer for served in loaded_first]
        if not tokenizers and (known := self._known_models()) and model not in known:
            raise UnknownModelError(model, known)
        if not tokenizers:
            raise UnavailableError(f"no worker for the model {model!r} is up")
        tokenizer = max(tokenizers, key=lambda each: isinstance(each, LocalTokenizer))
        if isinstance(tokenizer, PseudoTokenizer):
            _require_renderer(None, model)
        return tokenizer

    def _image_counter(self, model: str) -> PromptTokenizer | None:
        """A tokenizer that counts images. None where Stoker's workers will say why none does."""
        served = self._served_models(model)
        for tokenizer in (each.tokenizer for each in served):
            if takes_images(tokenizer.renderer) or isinstance(tokenizer, RemoteTokenizer):
                return tokenizer
        if any(each.kind != "stoker" for each in served):
            raise RequestError(f"the workers of {model!r} do not count images' tokens", "messages")
        return None

    def _known_models(self) -> list[str]:
        names = [*self._renderers, *(name for worker in self._fleet for name in worker.models)]
        return list(dict.fromkeys(names))

    def _default_model(self) -> str:
        """The model of a request that names none. Aliases and adapters do not count."""
        if cards := self._fleet.primary_models():
            return default_model(cards, None)
        names = set(self._renderers)
        if len(names) > 1:
            raise RequestError(f"model is required: one of {', '.join(sorted(names))}", "model")
        if not names:
            raise UnavailableError("no worker with a language model is up")
        return names.pop()


async def _encode(
    tokenizer: PromptTokenizer, prompt: Prompt, max_tokens: int | None, to_count: bool = False
) -> list[int]:
    try:
        return await tokenizer.encode(prompt, max_tokens, to_count=to_count)
    except WorkerError as error:
        raise UnavailableError(f"a worker was asked for the tokens, but {error}") from None


def _require_renderer(renderer: Renderer | None, model: str) -> Renderer:
    if renderer is None:
        raise RequestError(
            f"the router lacks the tokenizer of {model!r}; give it one with --model", "model"
        )
    return renderer
