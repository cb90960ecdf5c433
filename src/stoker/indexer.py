"""Scoring pods by what they have cached, as a library."""

import asyncio
import threading
from collections.abc import Callable, Collection, Coroutine, Hashable, Mapping, Sequence
from typing import Any, Self

import pydantic

from stoker.checkpoint.loader import locate_tokenizer
from stoker.config.engine import DEFAULT_MAX_INDEX_ENTRIES
from stoker.protocol.errors import RequestError
from stoker.protocol.kv_events.events import CacheId
from stoker.protocol.kv_events.wire import decode_batch
from stoker.protocol.request import TextPrompt
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_events.subscriber import EventSource, Listener, Subscription
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.scoring.schemas import ChatScoreBody
from stoker.router.scoring.scorer import ScoreRequest, best_scores, encode_for_scoring, pod_scores
from stoker.text.renderer import AS_IN_TRANSFORMERS, Renderer


class KVIndexer:
    """Follows the KV events of vLLM, SGLang and Stoker pods, and scores prompts against them.

    `tokenizers` maps a model's name to a hub name or a folder, where the name itself is neither.
    `tier_weights` change those of `gpu` (1), `cpu` (0.8), `disk` (0.5) and any `other` tier (0.3).
    Safe to call from several threads.
    """

    def __init__(
        self,
        *,
        tokenizers: Mapping[str, str] | None = None,
        tier_weights: Mapping[str, float] | None = None,
        max_entries: int = DEFAULT_MAX_INDEX_ENTRIES,
    ) -> None:
        self._index = KVIndex(tier_weights, max_entries)
        self._sources = dict(tokenizers or {})
        self._renderers: dict[str, Renderer] = {}
        self._loading = threading.Lock()
        self._subscribers = _SubscriberThread()

    def get_pod_scores(
        self,
        render_request: Mapping[str, Any] | None,
        prompt: str | None,
        model_name: str,
        pod_identifiers: Collection[str] | None = None,
        *,
        cache_salt: str | None = None,
    ) -> dict[str, float]:
        """For each pod that holds the first block, the blocks in its longest unbroken prefix.

        Each block counts at the weight of its best tier. A `render_request`, which has `messages`
        and the chat template's options, takes the place of the prompt. No pods means all.
        """
        if render_request is not None:
            request = _chat_request(render_request)
        elif isinstance(prompt, str):
            request = ScoreRequest(TextPrompt(prompt), model_name)
        else:
            raise RequestError("give a render request, or a prompt as a string", "prompt")
        base = self._index.base_model(model_name)
        encodings, _ = encode_for_scoring(self._renderer(base or model_name), request)
        salt = cache_salt or request.cache_salt
        return best_scores(
            self.score_tokens(each.token_ids, model_name, pod_identifiers, cache_salt=salt)
            for each in encodings
        )

    def score_tokens(
        self,
        token_ids: Sequence[int],
        model_name: str,
        pod_identifiers: Collection[str] | None = None,
        *,
        cache_salt: str | None = None,
    ) -> dict[str, float]:
        """Like `get_pod_scores`, but from token ids, for which no tokenizer is loaded."""
        if isinstance(pod_identifiers, str):
            raise RequestError("pod_identifiers must be a list of names", "pod_identifiers")
        base = self._index.base_model(model_name)
        model, lora_name = (model_name, None) if base is None else (base, model_name)
        pods = pod_identifiers or ()
        return pod_scores(self._index, model, token_ids, pods, lora_name, cache_salt)

    def listen(self, endpoint: str) -> str:
        """Binds a socket for pods that publish under `kv@POD@MODEL`, and returns its address."""
        listener = Listener(self._index, endpoint)
        self._subscribers.start(listener.endpoint, listener.run)
        return listener.endpoint

    def subscribe(
        self,
        pod: str,
        model_name: str,
        endpoint: str,
        replay_endpoint: str | None = None,
        *,
        rank: int = 0,
    ) -> None:
        """Connects to the publisher of a pod, or of one of its data-parallel ranks."""
        cache = CacheId(pod, model_name, rank)
        source = EventSource(endpoint, replay_endpoint)
        self._subscribers.start(cache, Subscription(EventFeed(self._index, cache), source).run)

    def add_events(self, pod: str, model_name: str, payload: bytes) -> None:
        """Takes the msgpack of one batch, for events that arrive by other means."""
        batch = decode_batch(payload)
        EventFeed(self._index, CacheId(pod, model_name, batch.rank or 0)).apply(batch)

    def remove_pod(self, pod: str) -> None:
        """Forgets the pod's blocks, and ends the subscriptions to it."""
        self._subscribers.stop(lambda key: isinstance(key, CacheId) and key.pod == pod)
        self._index.clear_pod(pod)

    def close(self) -> None:
        """Closes all sockets. What is known can still be scored."""
        self._subscribers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _renderer(self, model: str) -> Renderer:
        if model not in self._renderers:
            with self._loading:
                if model not in self._renderers:
                    folder = locate_tokenizer(str(self._sources.get(model, model)))
                    self._renderers[model] = Renderer.load(folder, options=AS_IN_TRANSFORMERS)
        return self._renderers[model]


class _SubscriberThread:
    """Runs subscribers on an event loop of its own, from the first `start` to `close`.

    Safe to call from several threads.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}

    def start(self, key: Hashable, run: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Replaces any subscriber that has the same key."""

        async def begin() -> None:
            self._tasks[key] = asyncio.create_task(run())
            await asyncio.sleep(0)  # once it has begun, cancelling it closes its sockets

        with self._lock:
            self.stop(lambda other: other == key)
            if self._running is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(target=loop.run_forever, name="stoker-kv", daemon=True)
                thread.start()
                self._running = loop, thread
            asyncio.run_coroutine_threadsafe(begin(), self._running[0]).result()

    def stop(self, matches: Callable[[Hashable], bool]) -> None:
        async def end() -> None:
            tasks = [self._tasks.pop(key) for key in list(self._tasks) if matches(key)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        with self._lock:
            if self._running is not None:
                asyncio.run_coroutine_threadsafe(end(), self._running[0]).result()

    def close(self) -> None:
        with self._lock:
            self.stop(lambda key: True)
            if self._running is not None:
                loop, thread = self._running
                self._running = None
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
                loop.close()


def _chat_request(render_request: Mapping[str, Any]) -> ScoreRequest:
    if not isinstance(render_request, Mapping):
        raise RequestError("the render request must be a dict with messages", "render_request")
    try:
        return ChatScoreBody.model_validate(dict(render_request)).to_request()
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"]))
        raise RequestError(f"{param}: {problem['msg']}", param) from None
