"""A served language model: requests come from the event loop, and deltas go back to it."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from stoker.engine.adapters import Adapter
from stoker.engine.pacing import Pacer
from stoker.protocol.block_hash import HASH_SCHEME
from stoker.protocol.errors import RequestError, UnavailableError, UnknownModelError
from stoker.protocol.generator import Generation, ModelCard
from stoker.protocol.kv_events.publisher import Publisher
from stoker.protocol.outputs import Delta
from stoker.protocol.request import GenerationRequest
from stoker.protocol.worker_protocol import WorkerStatus
from stoker.runtime.generation.event_hub import EventHub
from stoker.runtime.generation.llm_engine import LLMEngine, Outcome
from stoker.runtime.generation.metrics import EngineMetrics
from stoker.runtime.generation.output_processor import OutputProcessor
from stoker.runtime.generation.shared_cache import SharedCache
from stoker.runtime.lora_modules import BaseNames
from stoker.runtime.worker import ModelWorker, WorkerContext
from stoker.utils.lanes import in_lane, prompt_size

logger = logging.getLogger(__name__)

# Outcomes that a reader may fall behind by, before its request is paused.
_MAX_UNREAD = 256
_MAX_UNREAD_PER_CHOICE = 8


@dataclass(eq=False)
class _Stream:
    """A request's unfinished choices, and their outcomes that its client has yet to read."""

    choices: list[OutputProcessor]
    outcomes: asyncio.Queue[Outcome] = field(default_factory=asyncio.Queue)
    is_paused: bool = False  # the event loop's, as is the next
    ended: set[OutputProcessor] = field(default_factory=set)
    set_aside: list[OutputProcessor] = field(default_factory=list)  # the model thread's, if paused


class LLMWorker(ModelWorker):
    def __init__(
        self,
        llm: LLMEngine,
        cards: list[ModelCard],
        context: WorkerContext,
        publisher: Publisher | None = None,
        shares_events: bool = True,
        kv_identity: bytes | None = None,
    ) -> None:
        """`cards` describe the base model, even if an adapter was given as the model.

        With a `kv_identity`, it shares its cache with the context's peers.
        """
        self._base = cards[0]
        # By the names of the model itself.
        self._own: dict[str, Adapter | None] = dict.fromkeys(card.name for card in cards)
        if own := llm.own_adapter:
            self._base = replace(self._base, name=self._base.source)
            self._own = {name: replace(own, name=name) for name in self._own}
            cards = [self._card(each) for each in self._own.values() if each]
        llm.input_processor.output_formats.warm_up()
        self._load_id = uuid.uuid4().hex
        super().__init__(llm.engine, llm.input_processor.renderer, cards, context)
        self.adapter_reader = llm.adapter_reader
        self.adapters: dict[str, Adapter] = {}  # served beside it
        llm.engine.pacer = Pacer() if context.paces_steps else None
        self._llm = llm
        self._publisher = publisher
        self._shares_events = shares_events
        self._loop: asyncio.AbstractEventLoop | None = None
        self._streams: dict[OutputProcessor, _Stream] = {}
        self._num_requests = 0  # unfinished
        self._num_preparing = 0  # sequences that are being tokenised, or that wait for peers
        # Each has one writer. Their difference is what arrived during the current step.
        self._num_submitted = self._num_added = 0
        self._peers = context.peers
        self.shared_cache: SharedCache | None = None
        if kv_identity is not None:
            self.shared_cache = SharedCache(
                llm.engine, kv_identity, self._series, self._between_steps, self._flush_events
            )
        self._metrics = EngineMetrics(self._series, llm.engine, lambda: self._num_arriving)
        self._events = EventHub(llm.engine, publisher, self._between_steps, self._on_loop)
        if llm.engine.limits.max_loras:
            self._series.lora_requests(self._lora_labels)

    @property
    def base_names(self) -> BaseNames:
        return BaseNames(list(self._own), self._base.source)

    @property
    def has_requests(self) -> bool:
        return self._num_requests > 0

    def add_adapter(self, adapter: Adapter) -> None:
        """It replaces any of its name, for new requests."""
        self.remove_adapter(adapter.name)
        self.adapters[adapter.name] = adapter
        self.cards = [*self.cards, self._card(adapter)]

    def remove_adapter(self, name: str) -> None:
        if self.adapters.pop(name, None):
            self.cards = [card for card in self.cards if card.name != name]

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        self._check_room(request)
        self._num_requests += 1
        try:
            choices = await self._prepare(request)
            stream = _Stream([choice for choice in choices if not choice.is_finished])
            owed = [choice.last_delta for choice in choices if choice.last_delta]
            self._attach_loop()
            self._streams.update(dict.fromkeys(stream.choices, stream))
            try:
                with ExitStack() as offers:
                    self._start(request, stream, offers)
                    yield Generation(self._deltas(stream, owed))
            finally:
                for choice in stream.choices:
                    del self._streams[choice]
                self._between_steps(partial(self._abort, stream))
        finally:
            self._num_requests -= 1

    def step(self) -> None:
        outcomes = self._llm.step()
        self._events.flush()
        self._metrics.record_step(outcomes)
        if outcomes:
            self._on_loop(partial(self._deliver, outcomes))

    def fail_requests(self, cause: str) -> None:
        def fail() -> None:
            for stream in set(self._streams.values()):
                stream.outcomes.put_nowait(UnavailableError(cause))

        self._on_loop(fail)

    def close(self, cause: str = "the server is shutting down") -> None:
        super().close(cause)
        if self.shared_cache:
            self.shared_cache.close()
        self._on_loop(self.end_kv_events)

    async def status(self) -> WorkerStatus:
        limits, stats = self._engine.limits, self._engine.stats()
        num_waiting, cache = stats.num_waiting + self._num_arriving, self.shared_cache
        return WorkerStatus(
            self.cards,
            num_sequences=stats.num_running + num_waiting,
            num_waiting=num_waiting,
            cache_usage=stats.kv_cache_usage,
            block_size=limits.block_size,
            cache_tokens=limits.num_blocks.full * limits.block_size * limits.enable_prefix_caching,
            hash_scheme=HASH_SCHEME if self._shares_events else "",
            tokenizer=self.renderer.fingerprint,
            load_id=self._load_id,
            transfer=cache.status(self._peers) if cache and self._peers else None,
        )

    def kv_events(self) -> AsyncGenerator[bytes, None]:
        if not self._shares_events:
            raise RequestError("this worker was started with --no-share-kv-events")
        self._attach_loop()
        self._events.check_room()
        return self._events.follow()

    def end_kv_events(self) -> None:
        self._events.close()

    def kv_event_sources(self) -> dict[str, Any]:
        return self._publisher.describe() if self._publisher else {}

    @property
    def _num_arriving(self) -> int:
        """Sequences that the engine has yet to be told of."""
        return self._num_submitted - self._num_added

    def _card(self, adapter: Adapter) -> ModelCard:
        return replace(
            self._base,
            name=adapter.name,
            source=adapter.source,
            created=int(time.time()),
            parent=self._base.name,
            weights=f"{self._base.weights} with the adapter {adapter.digest[:12]}",
            adapter_digest=adapter.digest,
        )

    def _adapter_of(self, request: GenerationRequest) -> Adapter | None:
        """An adapter that has just been unloaded must not be answered for by its base."""
        if (name := request.model or self._name) in self._own:
            return self._own[name]
        if name not in self.adapters:
            raise UnknownModelError(name, (card.name for card in self.cards))
        return self.adapters[name]

    def _lora_labels(self) -> dict[str, str]:
        running: set[str] = set()
        waiting: set[str] = set()
        for choice, stream in self._streams.items():
            sequence = choice.sequence
            if sequence.adapter and choice not in stream.ended:
                (running if sequence.block_ids else waiting).add(sequence.adapter.name)
        return {
            "model_name": self._name,
            "max_lora": str(self._engine.limits.max_loras),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }

    def _check_room(self, request: GenerationRequest) -> None:
        """A request of any size fits while there is room at all, so that each can be served.

        Of a burst that the scheduler has not seen yet, as many as can run do not count as waiting.
        """
        if request.num_choices == 1 and self._num_requests < self._queue_size:
            return  # a few requests with many choices do not shut everyone out
        stats = self._engine.stats()
        total = stats.num_running + stats.num_waiting + self._num_arriving + self._num_preparing
        if max(stats.num_waiting, total - self._engine.limits.max_num_seqs) >= self._queue_size:
            raise self._overloaded()

    async def _prepare(self, request: GenerationRequest) -> list[OutputProcessor]:
        self._num_preparing += request.num_choices
        try:
            prepare = partial(self._llm.input_processor.prepare, request, self._adapter_of(request))
            has_grammar = bool(request.params.structured_outputs or request.tool_use)
            return await in_lane(prompt_size(*request.prompts), prepare, has_grammar=has_grammar)
        finally:
            self._num_preparing -= request.num_choices

    def _start(self, request: GenerationRequest, stream: _Stream, offers: ExitStack) -> None:
        """Peers are asked in the background, so that a stream's head does not wait for them."""
        if self._peers and self.shared_cache:
            sequences = [choice.sequence for choice in stream.choices]
            if search := self._peers.search(self.shared_cache, request, sequences, offers):
                self._num_preparing += len(sequences)
                task = asyncio.create_task(search)
                task.add_done_callback(partial(self._end_search, stream))
                offers.callback(task.cancel)
                return
        self._submit(stream)

    def _end_search(self, stream: _Stream, task: asyncio.Task[None]) -> None:
        self._num_preparing -= len(stream.choices)
        if not task.cancelled() and (error := task.exception()):
            logger.error("The search for other workers' KV blocks failed", exc_info=error)
        if any(choice in self._streams for choice in stream.choices):  # its client is still there
            self._submit(stream)

    def _submit(self, stream: _Stream) -> None:
        self._num_submitted += len(stream.choices)
        self._between_steps(partial(self._add, stream))

    async def _deltas(self, stream: _Stream, owed: list[Delta]) -> AsyncIterator[Delta]:
        for delta in owed:
            yield delta
        num_unfinished = len(stream.choices)
        while num_unfinished:
            if stream.is_paused and stream.outcomes.empty():
                stream.is_paused = False
                self._between_steps(partial(self._resume, stream))
            outcome = await stream.outcomes.get()
            if not isinstance(outcome, Delta):
                raise outcome
            num_unfinished -= outcome.finish_reason is not None
            yield outcome

    def _deliver(self, outcomes: list[tuple[OutputProcessor, Outcome]]) -> None:
        for choice, outcome in outcomes:
            if stream := self._streams.get(choice):
                stream.outcomes.put_nowait(outcome)
                if not isinstance(outcome, Delta) or outcome.finish_reason:
                    stream.ended.add(choice)
                limit = _MAX_UNREAD + _MAX_UNREAD_PER_CHOICE * len(stream.choices)
                if stream.outcomes.qsize() > limit and not stream.is_paused:
                    stream.is_paused = True
                    self._between_steps(partial(self._pause, stream))

    def _attach_loop(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.check_health()  # after `_loop` is set: a failure is seen here, or reaches the loop

    def _on_loop(self, callback: Callable[[], None]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # at shutdown, the loop closes first
                self._loop.call_soon_threadsafe(callback)

    # The rest run on the model thread.

    def _flush_events(self) -> None:
        self._events.flush()

    def _add(self, stream: _Stream) -> None:
        self._llm.add_request(stream.choices)
        self._num_added += len(stream.choices)

    def _abort(self, stream: _Stream) -> None:
        self._metrics.record_end("abort", len(self._llm.abort(stream.choices) + stream.set_aside))

    def _pause(self, stream: _Stream) -> None:
        """As in a preemption, its blocks stay cached until others need them."""
        stream.set_aside = self._llm.abort(stream.choices)

    def _resume(self, stream: _Stream) -> None:
        self._llm.add_request(stream.set_aside)
        stream.set_aside = []
