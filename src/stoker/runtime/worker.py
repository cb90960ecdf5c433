"""What a served model is, whatever its task: an engine on the model thread, with its own health."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from stoker.backends.sizing import cache_bytes
from stoker.config.server import DEFAULT_QUEUE_SIZE
from stoker.engine.engine import Engine
from stoker.protocol.errors import OverloadedError, UnavailableError, first_line
from stoker.protocol.generator import ModelCard
from stoker.protocol.request import Prompt
from stoker.runtime.footprint import Footprint
from stoker.runtime.generation.shared_cache import Peers
from stoker.runtime.metric_families import MetricFamilies, ModelSeries
from stoker.runtime.model_thread import ModelThread
from stoker.text.renderer import Renderer
from stoker.utils.lanes import in_lane, prompt_size

logger = logging.getLogger(__name__)


class WorkerContext(NamedTuple):
    """What the models of one process share."""

    thread: ModelThread
    metrics: MetricFamilies
    queue_size: int = DEFAULT_QUEUE_SIZE  # requests, for each model
    paces_steps: bool = True
    peers: Peers | None = None  # with which KV blocks are shared


class ModelWorker(ABC):
    """`is_busy`, `step` and `crash` belong to the model thread, and the rest to one event loop."""

    def __init__(
        self, engine: Engine, renderer: Renderer, cards: list[ModelCard], context: WorkerContext
    ) -> None:
        """`cards` has one for each of its names."""
        self.cards = cards
        self.footprint = Footprint(0)
        self._name = cards[0].name
        self._engine = engine
        self.renderer = renderer
        self._thread = context.thread
        self._queue_size = context.queue_size
        self._series = ModelSeries(context.metrics, self._name)
        self._rejections = self._series.counter("rejected_requests")
        self._failure: str | None = None
        self._thread.add(self)

    @property
    def is_busy(self) -> bool:
        return self._failure is None and self._engine.is_busy

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @property
    def host_cache_bytes(self) -> int:
        """What its KV cache takes of the host's memory, once it is full."""
        backend = self._engine.backend
        return 0 if backend.accelerator else cache_bytes(self._engine.limits.num_blocks, backend)

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def fail_requests(self, cause: str) -> None:
        """Ends the requests in flight with an UnavailableError. Any thread may call it."""

    def crash(self, error: BaseException) -> None:
        logger.error("The engine of %s died", self._name, exc_info=error)
        self.close(f"the engine died: {first_line(error)}")

    def close(self, cause: str = "the server is shutting down") -> None:
        """It takes no more steps or requests. Any thread may call it."""
        self._failure = cause
        self.fail_requests(cause)

    def remove_metrics(self) -> None:
        self._series.remove()

    def release(self) -> None:
        """Once it is off the model thread. It may block, and leaves the memory to the collector."""
        self._engine.close()

    def check_health(self) -> None:
        if self._failure is not None:
            raise UnavailableError(self._failure)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        encode = partial(self.renderer.encode, prompt, self.cards[0].max_model_len, to_count=True)
        return await in_lane(prompt_size(prompt), encode)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return await in_lane(len(token_ids), partial(self.renderer.decode, token_ids))

    def _between_steps(self, command: Callable[[], None]) -> None:
        self._thread.call(self, command)

    def _overloaded(self) -> OverloadedError:
        self._rejections.inc()
        size = self._queue_size
        return OverloadedError(f"the queue of {self._name!r} is full, at {size} requests")
