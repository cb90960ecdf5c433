"""A model in the caller's process: batches, streams and embeddings."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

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
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
)

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "RequestOutput",
]

R = TypeVar("R")


class LLM(OfflineModel):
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
