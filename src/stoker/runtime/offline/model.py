"""A loaded model with its adapters, which turns the arguments of a call into a job."""

import asyncio
import gc
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import Any

from stoker.checkpoint.adapter.files import locate_adapter
from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.config.media import checked_domains
from stoker.engine.adapters import Adapter
from stoker.multimodal.fetch import ImageFetcher
from stoker.protocol.errors import RequestError, UnavailableError
from stoker.protocol.request import ChatPrompt, Prompt, has_images
from stoker.runtime.generation.adapters import errors_naming_adapter
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.offline.arguments import (
    LoRARequest,
    to_lora_requests,
    to_prompts,
    to_requests,
)
from stoker.runtime.offline.jobs import EmbeddingJob, GenerationJob
from stoker.runtime.offline.loader import load_offline_model
from stoker.runtime.offline.pooling_engine import PoolingEngine
from stoker.runtime.offline.stepper import CLOSED, Stepper


class OfflineModel:
    """The base of `LLM` and `AsyncLLM`, which run its jobs. Any thread may make a job."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        settings = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {"model": model, **options}.items()
        }
        self._media_domains = checked_domains(settings.pop("allowed_media_domains", None) or ())
        engine = load_offline_model(EngineConfig(**settings))
        self._engine: LLMEngine | PoolingEngine | None = engine
        self._stepper = Stepper(engine)
        self._enable_lora = bool(options.get("enable_lora"))
        self._adapters: dict[LoRAModule, Adapter] = {}  # the least recently used first
        self._adapters_lock = threading.Lock()

    def _close(self) -> None:
        self._engine, self._adapters = None, {}
        self._stepper.close()
        gc.collect()

    def _generation_job(
        self,
        kind: type[GenerationJob],
        prompts: Sequence[Prompt],
        params: object,
        cache_salt: str | None,
        priority: object,
        lora_request: object,
    ) -> GenerationJob:
        if (engine := self._engine) is None:
            raise UnavailableError(CLOSED)
        if not isinstance(engine, LLMEngine):
            raise RequestError("the model is an embedder, and generates no text; call `embed`")
        if self._media_domains and any(map(has_images, prompts)):
            with ThreadPoolExecutor(1) as thread:  # the caller's may run an event loop already
                prompts = thread.submit(asyncio.run, self._with_fetched_images(prompts)).result()
        requests = to_requests(prompts, params, cache_salt, priority)
        with self._adapters_lock:
            adapters = self._read_adapters(engine, to_lora_requests(lora_request, len(prompts)))
        return kind(engine, requests, adapters)

    def _embedding_job(
        self, prompts: object, dimensions: object, truncate_to: object, prompt_name: str | None
    ) -> EmbeddingJob:
        if (engine := self._engine) is None:
            raise UnavailableError(CLOSED)
        if not isinstance(engine, PoolingEngine):
            raise RequestError(
                'the model was loaded to generate text; load it with runner="pooling" to embed'
            )
        return EmbeddingJob(
            engine.model,
            to_prompts(prompts),
            dimensions=_optional_integer(dimensions, "dimensions"),
            truncate_to=_optional_integer(truncate_to, "truncate_prompt_tokens"),
            prompt_name=prompt_name,
        )

    async def _with_fetched_images(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        fetcher = ImageFetcher(self._media_domains)
        return [
            await fetcher.inline(prompt) if isinstance(prompt, ChatPrompt) else prompt
            for prompt in prompts
        ]

    def _read_adapters(
        self, engine: LLMEngine, requests: Mapping[int, LoRARequest]
    ) -> dict[int, Adapter]:
        if requests and not self._enable_lora:
            raise RequestError("lora_request needs LLM(..., enable_lora=True)", "lora_request")
        reader, kept = engine.adapter_reader, self._adapters
        found: dict[LoRARequest, Adapter] = {}
        for request in dict.fromkeys(requests.values()):
            path = request.lora_path
            path = os.fspath(path) if isinstance(path, os.PathLike) else path
            module = LoRAModule(request.lora_name, path)
            if (adapter := kept.pop(module, None)) is None or request.load_inplace:
                with errors_naming_adapter(module.name):
                    files = locate_adapter(module.path)
                adapter = reader.read(module.name, files)
            found[request] = kept[module] = adapter
            if len(kept) > reader.config.max_cpu_loras:
                del kept[next(iter(kept))]
        return {number: found[request] for number, request in requests.items()}


def _optional_integer(given: object, name: str) -> int | None:
    if given is not None and not isinstance(given, Integral):
        raise RequestError(f"{name} must be an integer, not of type {type(given).__name__}", name)
    return None if given is None else int(given)
