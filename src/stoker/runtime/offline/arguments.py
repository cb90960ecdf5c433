"""Reads prompts and their settings in the forms that vLLM's `LLM` takes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from stoker.multimodal.objects import read_multi_modal_data, read_pil_parts
from stoker.protocol.errors import RequestError
from stoker.protocol.request import ChatPrompt, GenerationRequest, Prompt, TextPrompt, TokenPrompt
from stoker.protocol.sampling_params import SamplingParams

Conversation = Sequence[Mapping[str, Any]]
PromptInput = str | Sequence[int] | Mapping[str, Any]


@dataclass(frozen=True)
class LoRARequest:
    """The LoRA adapter for a prompt, on an `LLM` that has `enable_lora=True`."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = False


def to_prompts(prompts: object) -> list[Prompt]:
    given = [prompts] if isinstance(prompts, str | Mapping) else _to_list(prompts, "prompts")
    if given and isinstance(given[0], Integral):
        given = [given]
    return [_to_prompt(prompt) for prompt in given]


def to_chats(
    messages: object,
    tools: Sequence[Mapping[str, Any]] | None,
    add_generation_prompt: bool,
    continue_final_message: bool,
    template_kwargs: Mapping[str, Any] | None,
) -> list[Prompt]:
    given = _to_list(messages, "messages")
    conversations = given if given and isinstance(given[0], list | tuple) else [given]
    return [
        ChatPrompt(
            read_pil_parts(_to_list(conversation, "a conversation")),
            tools=tools,
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
            template_kwargs=template_kwargs or {},
        )
        for conversation in conversations
    ]


def to_requests(
    prompts: Sequence[Prompt], params: object, cache_salt: str | None, priority: object
) -> list[GenerationRequest]:
    if params is None or isinstance(params, SamplingParams):
        params = [params or SamplingParams()] * len(prompts)
    listed = _to_list(params, "sampling_params")
    if not all(isinstance(settings, SamplingParams) for settings in listed):
        raise RequestError("sampling_params must be a SamplingParams, or a list of them")
    if len(listed) != len(prompts):
        raise RequestError(f"there are {len(prompts)} prompts but {len(listed)} SamplingParams")
    levels = _to_priorities(priority, len(prompts))
    return [
        GenerationRequest([prompt], settings, cache_salt=cache_salt, priority=level)
        for prompt, settings, level in zip(prompts, listed, levels, strict=True)
    ]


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


def to_lora_requests(given: object, count: int) -> dict[int, LoRARequest]:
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
