"""A model in the caller's process: batches, streams and embeddings, blocking or async."""

import asyncio
import gc
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from numbers import Integral
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from stoker.checkpoint.adapter.files import locate_adapter
from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.config.media import checked_domains
from stoker.engine.adapters import Adapter
from stoker.multimodal.fetch import ImageFetcher
from stoker.protocol.errors import RequestError, UnavailableError
from stoker.protocol.request import ChatPrompt, Prompt, has_images
from stoker.protocol.sampling_params import SamplingParams
from stoker.runtime.generation.adapters import errors_naming_adapter
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.offline.arguments import (
    Conversation,
    LoRARequest,
    PromptInput,
    to_chats,
    to_lora_requests,
    to_prompts,
    to_requests,
)
from stoker.runtime.offline.jobs import EmbeddingJob, GenerationJob, Job, StreamJob
from stoker.runtime.offline.loader import load_offline_model
from stoker.runtime.offline.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
)
from stoker.runtime.offline.pooling_engine import PoolingEngine
from stoker.runtime.offline.stepper import CLOSED, Stepper

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "RequestOutput",
]

R = TypeVar("R")


class _LoadedModel:
    """What both forms share: the model, and making jobs for it, which any thread may do."""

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


class LLM(_LoadedModel):
    """A loaded language model or embedder. Calls from several threads are batched together.

    `options` are those of `stoker serve` that concern the model, with underscores: `weights`,
    `max_model_len`, `threads` and so on. A `with` block closes it at its end.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        cache_salt: str | None = None,
        priority: int | Sequence[int] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt: text, token ids, or `{"prompt_token_ids": [...]}`.

        With images, it is `{"prompt": text, "multi_modal_data": {"image": [...]}}`, and the text
        has the model's placeholder for each.
        """
        settings = sampling_params, cache_salt, priority, lora_request
        job = self._generation_job(GenerationJob, to_prompts(prompts), *settings)
        return self._finish(job, use_tqdm, "Generating", "answer")

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        cache_salt: str | None = None,
        priority: int | Sequence[int] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list."""
        options = tools, add_generation_prompt, continue_final_message, chat_template_kwargs
        settings = sampling_params, cache_salt, priority, lora_request
        job = self._generation_job(GenerationJob, to_chats(messages, *options), *settings)
        return self._finish(job, use_tqdm, "Generating", "answer")

    def stream(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        cache_salt: str | None = None,
        priority: int | None = None,
        lora_request: LoRARequest | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Continues one prompt, and yields what one of its choices has gained, as it comes.

        Leaving the loop, or closing the generator, stops the answer.
        """
        settings = sampling_params, cache_salt, priority, lora_request
        job = self._generation_job(StreamJob, to_prompts(prompt), *settings)
        return self._pieces(job)

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        cache_salt: str | None = None,
        priority: int | None = None,
        lora_request: LoRARequest | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """As `stream`, for one conversation."""
        options = tools, add_generation_prompt, continue_final_message, chat_template_kwargs
        settings = sampling_params, cache_salt, priority, lora_request
        job = self._generation_job(StreamJob, to_chats(messages, *options), *settings)
        return self._pieces(job)

    def embed(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        *,
        use_tqdm: bool = True,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds each prompt, which is text or token ids, as `/v1/embeddings` does.

        One that is too long is refused, unless `truncate_prompt_tokens` is a length to cut it to,
        or -1 for the model's limit.
        """
        job = self._embedding_job(prompts, dimensions, truncate_prompt_tokens, prompt_name)
        return self._finish(job, use_tqdm, "Embedding", "prompt")

    def close(self) -> None:
        """Frees the model's memory and threads. Unfinished and later calls raise StokerError."""
        self._close()

    def _finish(self, job: Job[R], use_tqdm: bool, activity: str, unit: str) -> list[R]:
        results, total = {}, job.num_unfinished
        with (
            tqdm(total=total, desc=activity, unit=unit, disable=not use_tqdm) as progress,
            closing(self._run(job)) as stream,
        ):
            for number, result in stream:
                results[number] = result
                progress.update(total - job.num_unfinished - progress.n)
        self._stepper.flush()
        return [results[number] for number in range(len(results))]

    def _pieces(self, job: Job[R]) -> Generator[R, None, None]:
        with closing(self._run(job)) as stream:
            for _, piece in stream:
                yield piece

    def _run(self, job: Job[R]) -> Generator[tuple[int, R], None, None]:
        try:
            self._stepper.submit(job.call)
            while job.num_unfinished:
                self._stepper.step_until(lambda: job.call.outcomes)
                if result := job.take():
                    yield result
        finally:
            self._stepper.cancel(job.call)


class AsyncLLM(_LoadedModel):
    """`LLM` for asyncio. Concurrent calls are batched together, and cancelling one stops its work.

    Making one blocks while the model loads. An `async with` block closes it at its end.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._thread = ThreadPoolExecutor(1, "stoker-steps")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        cache_salt: str | None = None,
        priority: int | Sequence[int] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestOutput]:
        """As `LLM.generate`, awaited."""
        settings = sampling_params, cache_salt, priority, lora_request
        return await self._finish(
            lambda: self._generation_job(GenerationJob, to_prompts(prompts), *settings)
        )

    async def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        cache_salt: str | None = None,
        priority: int | Sequence[int] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `LLM.chat`, awaited."""
        options = tools, add_generation_prompt, continue_final_message, chat_template_kwargs
        settings = sampling_params, cache_salt, priority, lora_request
        return await self._finish(
            lambda: self._generation_job(GenerationJob, to_chats(messages, *options), *settings)
        )

    def stream(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        cache_salt: str | None = None,
        priority: int | None = None,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """As `LLM.stream`, for `async for`."""
        settings = sampling_params, cache_salt, priority, lora_request
        return self._pieces(lambda: self._generation_job(StreamJob, to_prompts(prompt), *settings))

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        cache_salt: str | None = None,
        priority: int | None = None,
        lora_request: LoRARequest | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """As `LLM.stream_chat`, for `async for`."""
        options = tools, add_generation_prompt, continue_final_message, chat_template_kwargs
        settings = sampling_params, cache_salt, priority, lora_request
        return self._pieces(
            lambda: self._generation_job(StreamJob, to_chats(messages, *options), *settings)
        )

    async def embed(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        *,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """As `LLM.embed`, awaited."""
        return await self._finish(
            lambda: self._embedding_job(prompts, dimensions, truncate_prompt_tokens, prompt_name)
        )

    async def close(self) -> None:
        """As `LLM.close`."""

        def close() -> None:
            self._close()
            self._thread.shutdown()

        await asyncio.shield(asyncio.to_thread(close))

    async def _finish(self, make_job: Callable[[], Job[R]]) -> list[R]:
        async with aclosing(self._run(make_job)) as stream:
            results = {number: result async for number, result in stream}
        return [results[number] for number in range(len(results))]

    async def _pieces(self, make_job: Callable[[], Job[R]]) -> AsyncGenerator[R, None]:
        async with aclosing(self._run(make_job)) as stream:
            async for _, piece in stream:
                yield piece

    async def _run(self, make_job: Callable[[], Job[R]]) -> AsyncGenerator[tuple[int, R], None]:
        job = await asyncio.to_thread(make_job)
        loop, arrival, call = asyncio.get_running_loop(), asyncio.Event(), job.call
        stepper = self._stepper

        def wake() -> None:
            try:
                loop.call_soon_threadsafe(arrival.set)
            except RuntimeError:  # the loop has closed, so no one will read on
                stepper.cancel(call)

        call.wake = wake
        try:
            stepper.submit(call)
            self._step_in_background()
            while job.num_unfinished:
                while not call.outcomes:
                    await arrival.wait()
                    arrival.clear()
                if result := job.take():
                    yield result
        finally:
            stepper.cancel(call)
            self._step_in_background()

    def _step_in_background(self) -> None:
        with suppress(RuntimeError):  # it is closed, which has failed every call
            self._thread.submit(self._stepper.step_until, lambda: False)


def _optional_integer(given: object, name: str) -> int | None:
    if given is not None and not isinstance(given, Integral):
        raise RequestError(f"{name} must be an integer, not of type {type(given).__name__}", name)
    return None if given is None else int(given)
