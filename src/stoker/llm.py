"""Offline batches, in the caller's process."""

import asyncio
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tqdm.auto import tqdm

from stoker.checkpoint.adapter.files import locate_adapter
from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.config.media import checked_domains
from stoker.engine.adapters import Adapter
from stoker.multimodal.fetch import ImageFetcher
from stoker.multimodal.objects import read_multi_modal_data, read_pil_parts
from stoker.protocol.errors import RequestError
from stoker.protocol.outputs import Delta, FinishReason, Logprob, TokenLogprobs, join_deltas
from stoker.protocol.request import ChatPrompt, GenerationRequest, Prompt, TextPrompt, TokenPrompt
from stoker.protocol.sampling_params import SamplingParams
from stoker.runtime.generation.adapters import errors_naming_adapter
from stoker.runtime.loader import load_llm_engine

Conversation = Sequence[Mapping[str, Any]]
PromptInput = str | Sequence[int] | Mapping[str, Any]


@dataclass(frozen=True)
class CompletionOutput:
    """One choice. Each entry of `logprobs` maps token ids to logprobs, the chosen token first."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None


@dataclass(frozen=True)
class RequestOutput:
    """The answer to one prompt. The first entry of `prompt_logprobs` is None."""

    prompt: str | None  # None unless the prompt was text
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int
    outputs: list[CompletionOutput]


@dataclass(frozen=True)
class LoRARequest:
    """The LoRA adapter for a prompt, on an `LLM` that has `enable_lora=True`."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = False


class LLM:
    """A loaded model. Calls from several threads take turns.

    `options` are those of `stoker serve` that concern the model, with underscores: `weights`,
    `max_model_len`, `threads` and so on.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        settings = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {"model": model, **options}.items()
        }
        self._media_domains = checked_domains(settings.pop("allowed_media_domains", None) or ())
        self._engine = load_llm_engine(EngineConfig(**settings))
        self._lock = threading.Lock()
        self._enable_lora = bool(options.get("enable_lora"))
        self._adapters: dict[LoRAModule, Adapter] = {}  # the least recently used first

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
        given = [prompts] if isinstance(prompts, str | Mapping) else _to_list(prompts, "prompts")
        if given and isinstance(given[0], Integral):
            given = [given]
        batch = [_to_prompt(prompt) for prompt in given]
        return self._run(batch, sampling_params, use_tqdm, cache_salt, priority, lora_request)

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
        given = _to_list(messages, "messages")
        conversations = given if given and isinstance(given[0], list | tuple) else [given]
        batch = [
            ChatPrompt(
                read_pil_parts(_to_list(conversation, "a conversation")),
                tools=tools,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                template_kwargs=chat_template_kwargs or {},
            )
            for conversation in conversations
        ]
        if self._media_domains:
            with ThreadPoolExecutor(1) as thread:  # the caller's may run an event loop already
                batch = thread.submit(asyncio.run, self._with_fetched_images(batch)).result()
        return self._run(batch, sampling_params, use_tqdm, cache_salt, priority, lora_request)

    async def _with_fetched_images(self, batch: list[ChatPrompt]) -> list[ChatPrompt]:
        fetcher = ImageFetcher(self._media_domains)
        return [await fetcher.inline(prompt) for prompt in batch]

    def _run(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: bool,
        cache_salt: str | None,
        priority: int | Sequence[int] | None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None,
    ) -> list[RequestOutput]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        params = _to_list(params, "sampling_params")
        if not all(isinstance(settings, SamplingParams) for settings in params):
            raise RequestError("sampling_params must be a SamplingParams, or a list of them")
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(params)} SamplingParams")
        levels = _to_priorities(priority, len(prompts))
        requests = [
            GenerationRequest([prompt], settings, cache_salt=cache_salt, priority=level)
            for prompt, settings, level in zip(prompts, params, levels, strict=True)
        ]
        with self._lock:
            adapters = self._read_adapters(_to_lora_requests(lora_request, len(prompts)))
        deltas: list[list[Delta]] = [[] for _ in requests]
        total = sum(settings.n for settings in params)
        with (
            self._lock,
            tqdm(total=total, desc="Generating", unit="answer", disable=not use_tqdm) as progress,
            closing(self._engine.run(requests, adapters)) as stream,
        ):
            for number, delta in stream:
                deltas[number].append(delta)
                progress.update(delta.finish_reason is not None)
        return [_to_output(*pair) for pair in zip(prompts, deltas, strict=True)]

    def _read_adapters(self, requests: Mapping[int, LoRARequest]) -> dict[int, Adapter]:
        if requests and not self._enable_lora:
            raise RequestError("lora_request needs LLM(..., enable_lora=True)", "lora_request")
        reader, kept = self._engine.adapter_reader, self._adapters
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


def _to_list(given: object, name: str) -> list[Any]:
    # Bytes would pass for token ids, and a dict for its keys.
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | bytearray | Mapping):
        raise RequestError(f"{name} cannot be of type {type(given).__name__}")
    return list(given)


def _to_priorities(given: object, count: int) -> list[int]:
    if given is None or isinstance(given, Integral):
        given = [given or 0] * count
    if len(levels := _to_list(given, "priority")) != count:
        raise RequestError(f"there are {count} prompts but {len(levels)} priorities")
    return [int(each) if isinstance(each, Integral) else each for each in levels]


def _to_lora_requests(given: object, count: int) -> dict[int, LoRARequest]:
    """By the number of each prompt that has one."""
    if given is None or isinstance(given, LoRARequest):
        given = [given] * count
    if len(listed := _to_list(given, "lora_request")) != count:
        raise RequestError(f"there are {count} prompts but {len(listed)} LoRARequests")
    if not all(isinstance(each, LoRARequest | None) for each in listed):
        raise RequestError("lora_request must be a LoRARequest, or a list of them")
    return {number: each for number, each in enumerate(listed) if each is not None}


def _to_prompt(given: Any) -> Prompt:
    if isinstance(given, Mapping) and "multi_modal_data" in given:
        rest = {key: value for key, value in given.items() if key != "multi_modal_data"}
        prompt, images = _to_prompt(rest), read_multi_modal_data(given["multi_modal_data"] or {})
        if isinstance(prompt, TextPrompt):
            return TextPrompt(prompt.text, images=images)
        if images:
            raise RequestError("multi_modal_data needs a prompt that is text, not token ids")
        return prompt
    if isinstance(given, Mapping):
        if len(given) != 1 or not given.keys() <= {"prompt", "prompt_token_ids"}:
            raise RequestError("a prompt dict must hold only 'prompt' or 'prompt_token_ids'")
        (given,) = given.values()
    return TextPrompt(given) if isinstance(given, str) else TokenPrompt(_to_list(given, "a prompt"))


def _to_output(prompt: Prompt, deltas: list[Delta]) -> RequestOutput:
    choices = join_deltas(deltas)
    report = choices[0].prompt
    assert report is not None
    return RequestOutput(
        prompt=prompt.text if isinstance(prompt, TextPrompt) else None,
        prompt_token_ids=report.token_ids,
        prompt_logprobs=None if report.logprobs is None else [None, *_by_token(report.logprobs)],
        num_cached_tokens=report.num_cached_tokens,
        outputs=[
            CompletionOutput(
                index=choice.index,
                text=choice.text,
                token_ids=choice.token_ids,
                finish_reason=choice.finish_reason,
                stop_reason=choice.stop_reason,
                logprobs=None if choice.logprobs is None else list(_by_token(choice.logprobs)),
                cumulative_logprob=None
                if choice.logprobs is None
                else sum(entry.token.logprob for entry in choice.logprobs),
            )
            for choice in choices
        ],
    )


def _by_token(entries: list[TokenLogprobs]) -> Iterator[dict[int, Logprob]]:
    return ({item.token_id: item for item in (entry.token, *entry.top)} for entry in entries)
