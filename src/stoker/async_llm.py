"""A model in the caller's process, for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any, Self, TypeVar

from stoker.protocol.sampling_params import SamplingParams
from stoker.runtime.offline.arguments import (
    Conversation,
    LoRARequest,
    PromptInput,
    to_chats,
    to_prompts,
)
from stoker.runtime.offline.jobs import GenerationJob, Job, StreamJob
from stoker.runtime.offline.model import OfflineModel
from stoker.runtime.offline.outputs import (
    EmbeddingRequestOutput,
    RequestOutput,
)

R = TypeVar("R")


class AsyncLLM(OfflineModel):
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
