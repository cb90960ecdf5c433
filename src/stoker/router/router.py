"""The fleet's language models as a Generator, and as a Scorer."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import msgspec

from stoker.config.engine import PolicyName
from stoker.protocol.errors import RequestError, UnavailableError, UnknownModelError
from stoker.protocol.generator import Generation, ModelCard
from stoker.protocol.request import GenerationRequest, Prompt
from stoker.protocol.tasks import check_task, default_model
from stoker.router.dispatch import Dispatch
from stoker.router.fleet.fleet import Fleet
from stoker.router.fleet.worker import Service
from stoker.router.metrics import RouterMetrics
from stoker.router.placement.balancer import Balancer
from stoker.router.pooling_router import PoolingRouter
from stoker.router.readers import LocalReader, PromptReader, TextReader
from stoker.router.relay import Relay
from stoker.router.remotes.connection import WorkerError
from stoker.router.request_limit import RequestLimit
from stoker.router.scoring.base import ScoreRequest, Scores
from stoker.router.scoring.scorer import MAX_SCORED_TOKENS, encode_for_scoring, score_tokens
from stoker.text.renderer import Renderer
from stoker.utils.lanes import in_lane, prompt_size

_POOLING_TASKS = ("embed", "rerank")


class Router:
    """Belongs to one event loop."""

    def __init__(
        self, fleet: Fleet, policy: PolicyName, metrics: RouterMetrics, max_requests: int
    ) -> None:
        """Generation and pooling may each have `max_requests` in flight."""
        self._fleet = fleet
        self._index = fleet.index
        self._renderers = fleet.renderers
        self.balancer = Balancer(fleet.index, policy)
        self._metrics = metrics
        self._limit = RequestLimit(max_requests)
        self.pooling = PoolingRouter(fleet, metrics, max_requests)

    def check_health(self) -> None:
        if self._fleet:
            self._fleet.check_any_up()

    def models(self) -> list[ModelCard]:
        self.check_health()
        names = {name: None for each in self._fleet if each.is_up for name in each.models}
        return [self.model(name) for name in names]

    def model(self, name: str | None) -> ModelCard:
        self._fleet.check_any_up()
        name = name or self._only_model()
        cards = [worker.models[name] for worker in self._fleet if name in worker.models]
        if not cards:
            self._fleet.check_all_known(name)
            raise UnknownModelError(name, (card.name for card in self.models()))
        return max(cards, key=lambda card: card.max_model_len or 0)

    async def tokenize(self, model: str | None, prompt: Prompt) -> list[int]:
        card = self.model(model)
        if card.task in _POOLING_TASKS:
            return await self.pooling.tokenize(card.name, prompt)
        return await _read(self._reader(card.name), prompt, card.max_model_len, to_count=True)

    async def detokenize(self, model: str | None, token_ids: Sequence[int]) -> str:
        card = self.model(model)
        if card.task in _POOLING_TASKS:
            return await self.pooling.detokenize(card.name, token_ids)
        renderer = _needed(self._reader(card.name).renderer, card.name)
        return await in_lane(len(token_ids), partial(renderer.decode, token_ids))

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        card = self.model(request.model)
        check_task(card, "generate")
        name = card.name
        dispatch = Dispatch(partial(self._services, name), self.balancer)
        relay = Relay(msgspec.structs.replace(request, model=name), dispatch, self._metrics)
        with self._limit:
            try:
                await relay.connect()
                yield relay.generation
            finally:
                await relay.close()

    async def score(self, request: ScoreRequest) -> Scores:
        name = request.model or self._only_model()
        base = self._index.base_model(name)
        models = {(base or name, base and name)}
        for service in self._services(name):
            lora_name = name if service.worker.models[name].parent else None
            models |= {(t.feed.cache.model, lora_name) for t in service.targets if t.feed}

        renderer = self._renderers.get(name) or self._renderers.get(base or name)
        reader = self._reader(name) if renderer is None else LocalReader(renderer)
        if isinstance(reader, LocalReader) or request.chat_template is not None:
            renderer = _needed(reader.renderer, name)
            encode = partial(encode_for_scoring, renderer, request)
            encodings, rendered = await in_lane(prompt_size(request.prompt), encode)
        else:
            encodings, rendered = [await _read(reader, request.prompt, MAX_SCORED_TOKENS)], ""
        return score_tokens(self._index, request, models, encodings, rendered)

    def _services(self, model: str) -> list[Service]:
        return [each for worker in self._fleet for each in worker.services if model in each.names]

    def _reader(self, model: str) -> PromptReader:
        readers = [service.reader for service in self._services(model)]
        if not readers and (known := self._known_models()) and model not in known:
            raise UnknownModelError(model, known)
        if not readers:
            raise UnavailableError(f"no worker for the model {model!r} is up")
        reader = max(readers, key=lambda each: isinstance(each, LocalReader))
        if isinstance(reader, TextReader):
            _needed(None, model)
        return reader

    def _known_models(self) -> list[str]:
        names = [*self._renderers, *(name for worker in self._fleet for name in worker.models)]
        return list(dict.fromkeys(names))

    def _only_model(self) -> str:
        """For a request that names none. Aliases and adapters do not count."""
        if cards := [card for worker in self._fleet for card in worker.primary_models]:
            return default_model(cards, None)
        names = set(self._renderers)
        if len(names) > 1:
            raise RequestError(f"model is required: one of {', '.join(sorted(names))}", "model")
        if not names:
            raise UnavailableError("no worker with a language model is up")
        return names.pop()


async def _read(
    reader: PromptReader, prompt: Prompt, max_tokens: int | None, to_count: bool = False
) -> list[int]:
    try:
        return await reader.read(prompt, max_tokens, to_count=to_count)
    except WorkerError as error:
        raise UnavailableError(f"a worker was asked for the tokens, but {error}") from None


def _needed(renderer: Renderer | None, model: str) -> Renderer:
    if renderer is None:
        raise RequestError(
            f"the router lacks the tokenizer of {model!r}; give it one with --model", "model"
        )
    return renderer
