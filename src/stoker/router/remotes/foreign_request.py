"""The internal request, back in the form of OpenAI's API with vLLM's and SGLang's additions."""

import re
from dataclasses import replace

import msgspec

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.request import (
    ChatPrompt,
    GenerationRequest,
    InfillPrompt,
    Prompt,
    TextPrompt,
    TokenPrompt,
)
from stoker.protocol.sampling_params import changed_settings
from stoker.protocol.structured_outputs import ToolUse
from stoker.router.tokenization import TokenizedPrompts
from stoker.text.detokenizer import Detokenizer

_SGLANG_NAMES = {"include_stop_str_in_output": "no_stop_trim"}
# vLLM has defaults of its own for these, which would overrule a client that asks for the usual.
_VLLM_DEFAULTED = ("presence_penalty", "frequency_penalty", "skip_special_tokens")
# Each tells output from prompt, so it would go wrong if generated tokens came back as prompt.
_DEPEND_ON_OUTPUT = {
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "bad_words",
    "stop",
    "structured_outputs",
}
_INFILL_PROBLEM = (
    "the router could not make this fill-in-the-middle prompt for a vLLM or SGLang worker: it must "
    "fit the context, and the router needs a tokenizer that agrees with the worker's (see --model)"
)
_STRUCTURED_OUTPUTS = {
    "vllm": {"json", "json_object", "regex", "choice", "grammar"},
    "sglang": {"json", "json_object", "regex", "choice"},
    "openai": {"json", "json_object"},
}


def unsupported_param(request: GenerationRequest, kind: str) -> str | None:
    """Names a parameter that this kind of server would silently ignore."""
    prompt = request.prompts[0]
    is_chat = isinstance(prompt, ChatPrompt)
    if request.needs_token_ids and not _returns_token_ids(request, kind):
        return "return_token_ids"
    if _wants_prompt_logprobs(request) and (kind != "vllm" or request.stream):
        return "prompt_logprobs"
    structure = request.params.structured_outputs or {}
    if structure.keys() - _STRUCTURED_OUTPUTS.get(kind, _STRUCTURED_OUTPUTS["openai"]):
        return f"structured_outputs.{min(structure)}"
    if structure and request.tool_use:  # they keep one of the two
        return "tools with a structured answer"
    if request.is_infill and kind == "openai":  # it could not be told where to stop
        return "suffix"
    if request.params.repeat_last_n:
        return "repeat_last_n"
    if request.params.bad_words and kind != "vllm":
        return "bad_words"
    if request.truncation and kind != "vllm":
        return "truncate_prompt_tokens"
    if request.priority and kind != "vllm":  # SGLang's flags decide which way round it counts
        return "priority"
    if kind != "sglang":
        return None
    if isinstance(prompt, ChatPrompt):
        # It leaves them out of the prompt when none may be called.
        if prompt.tools and not request.tool_use:
            return "tools"
        if prompt.documents:
            return "documents"
        if prompt.add_generation_prompt == prompt.continue_final_message:
            return "add_generation_prompt"
    if getattr(prompt, "add_special_tokens", not is_chat) == is_chat:
        return "add_special_tokens"
    return None


def can_continue(request: GenerationRequest, tokenized: TokenizedPrompts) -> bool:
    """Whether sending the generated tokens as more prompt would leave the output unchanged."""
    renderer, params = tokenized.tokenizer.renderer, request.params
    if request.num_choices > 1 or tokenized.tokens is None or renderer is None:
        return False
    if request.tool_use is not None or request.has_images:  # token ids carry no images
        return False
    if request.is_infill:
        return can_continue(_infill_as_tokens(request, tokenized), tokenized)
    token_ids = request.progress[0].token_ids
    is_seeded = params.seed is not None and params.temperature != 0
    prompt = request.prompts[0]
    detokenizer = Detokenizer(
        renderer.tokenizer,
        skip_special_tokens=params.skip_special_tokens,
        starts_text=isinstance(prompt, ChatPrompt) and not prompt.continue_final_message,
    )
    text = "".join(map(detokenizer.push, token_ids))
    return (
        not (is_seeded or request.echo or _DEPEND_ON_OUTPUT & changed_settings(params).keys())
        and len(token_ids) < _output_limit(request, tokenized)
        and renderer.tokenizer.special_ids.isdisjoint(token_ids[-1:])  # it may have ended there
        and set(params.stop_token_ids).isdisjoint(token_ids[-1:])
        # No text was held back, and no character is half made.
        and len(text) == request.progress[0].num_characters
        and not detokenizer.flush()
    )


def translate(
    request: GenerationRequest, tokenized: TokenizedPrompts, kind: str
) -> tuple[str, Json]:
    """Returns the path and the JSON body for this kind of server."""
    if request.is_infill:
        request = _infill_as_tokens(request, tokenized)
    names = _SGLANG_NAMES if kind == "sglang" else {}
    body = {names.get(key, key): value for key, value in changed_settings(request.params).items()}
    body["model"] = request.model
    if kind == "vllm":
        body |= {name: getattr(request.params, name) for name in _VLLM_DEFAULTED}
    if body.get("top_k") == 0:
        body["top_k"] = -1
    if not _wants_prompt_logprobs(request):
        body.pop("prompt_logprobs", None)
    if structure := body.pop("structured_outputs", None):
        body |= _structure_fields(structure, kind)
    if request.cache_salt is not None:
        body["cache_salt"] = request.cache_salt
    if request.priority:
        body["priority"] = request.priority
    if _is_streamed(request, kind):
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    first = request.prompts[0]
    if request.progress:
        token_ids, limits = _continuation(request, tokenized)
        body |= limits
        # SGLang's completions lack the model's default sampling, which its chats have.
        if not (kind == "sglang" and isinstance(first, ChatPrompt)):
            return "/v1/completions", body | {"prompt": token_ids, "return_token_ids": True}
        body |= {"input_ids": token_ids, "separate_reasoning": False}
    if _returns_token_ids(request, kind):
        body["return_token_ids"] = True
    if truncation := request.truncation:
        # vLLM's own -1 leaves room for a single token, whatever max_tokens is.
        body["truncate_prompt_tokens"] = request.prompt_limit(tokenized.max_model_len) or -1
        body["truncation_side"] = truncation.side

    if isinstance(first, ChatPrompt):
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        if first.tools:
            body |= _tool_fields(request.tool_use)
        return "/v1/chat/completions", body | prompt_fields(first)
    if request.params.max_tokens is None:  # left out, it would mean 16
        body["max_tokens"] = _max_output_tokens(tokenized)
    if request.echo:
        body["echo"] = True
        if kind == "sglang" and body.get("logprobs") == 0:  # it would give no prompt logprobs
            body["logprobs"] = 1
    body |= prompt_fields(first)
    if len(request.prompts) > 1:
        body["prompt"] = [prompt_fields(prompt)["prompt"] for prompt in request.prompts]
    return "/v1/completions", body


def prompt_fields(prompt: Prompt) -> Json:
    """The body's fields for a prompt, without those at their defaults, which some servers lack."""
    fields: Json
    if isinstance(prompt, TextPrompt):
        fields = {"prompt": prompt.text, "add_special_tokens": prompt.add_special_tokens and None}
    elif isinstance(prompt, ChatPrompt):
        fields = {
            "messages": prompt.messages,
            "tools": prompt.tools,
            "documents": prompt.documents,
            "chat_template_kwargs": prompt.template_kwargs or None,
            "add_generation_prompt": prompt.add_generation_prompt and None,
            "continue_final_message": prompt.continue_final_message or None,
            "add_special_tokens": prompt.add_special_tokens or None,
        }
    elif isinstance(prompt, InfillPrompt):
        raise RequestError(_INFILL_PROBLEM, "suffix")
    else:
        fields = {"prompt": prompt.token_ids}
    return {name: value for name, value in fields.items() if value is not None}


def _infill_as_tokens(request: GenerationRequest, tokenized: TokenizedPrompts) -> GenerationRequest:
    """Foreign servers take no suffix, so they get the router's tokens, and those to stop at."""
    if (renderer := tokenized.tokenizer.renderer) is None:
        raise RequestError(_INFILL_PROBLEM, "suffix")
    params, end_ids = request.params, renderer.infill.end_ids
    if tokenized.tokens is None:
        raise RequestError(_INFILL_PROBLEM, "suffix")
    if not params.ignore_eos:
        params = replace(params, stop_token_ids=sorted({*params.stop_token_ids, *end_ids}))
    prompts = [TokenPrompt(token_ids) for token_ids in tokenized.tokens]
    return msgspec.structs.replace(request, prompts=prompts, params=params)


def _structure_fields(structure: Json, kind: str) -> Json:
    if "json_object" in structure:
        return {"response_format": {"type": "json_object"}}
    if "json" in structure:
        named = {"name": "answer", "schema": structure["json"]}
        return {"response_format": {"type": "json_schema", "json_schema": named}}
    if kind == "vllm":
        return {"structured_outputs": structure}
    return {"regex": structure.get("regex") or "|".join(map(re.escape, structure["choice"]))}


def _tool_fields(use: ToolUse | None) -> Json:
    if use is None:
        return {"tool_choice": "none"}
    if use.name is not None:
        return {"tool_choice": {"type": "function", "function": {"name": use.name}}}
    choice = {"tool_choice": "required" if use.is_required else "auto"}
    return choice if use.is_parallel else {**choice, "parallel_tool_calls": False}


def _continuation(
    request: GenerationRequest, tokenized: TokenizedPrompts
) -> tuple[list[int], Json]:
    """The new prompt, and what is left of the limits."""
    assert tokenized.tokens is not None
    generated, params = request.progress[0].token_ids, request.params
    return [*tokenized.tokens[0], *generated], {
        "max_tokens": _output_limit(request, tokenized) - len(generated),
        "min_tokens": max(params.min_tokens - len(generated), 0),
    }


def _output_limit(request: GenerationRequest, tokenized: TokenizedPrompts) -> int:
    """An explicit max_tokens: completions default to 16, and chats to the rest of the context."""
    assert tokenized.tokens is not None
    return request.params.max_tokens or (tokenized.max_model_len or 0) - len(tokenized.tokens[0])


def _max_output_tokens(tokenized: TokenizedPrompts) -> int | None:
    """The context that the longest prompt leaves free, if that is known."""
    if not (tokenized.real_tokens and tokenized.max_model_len):
        return None
    return max(tokenized.max_model_len - max(map(len, tokenized.real_tokens)), 1)


def _wants_prompt_logprobs(request: GenerationRequest) -> bool:
    """Whether it wants more prompt logprobs than `echo` with `logprobs` already brings."""
    params = request.params
    is_implied = request.echo and params.prompt_logprobs == params.logprobs
    return params.prompt_logprobs is not None and not is_implied and not request.progress


def _is_streamed(request: GenerationRequest, kind: str) -> bool:
    """Streams whenever possible, since the first token tells the router that prefill is over."""
    if request.stream:
        return True
    needs_whole = request.needs_token_ids and kind == "sglang"
    return request.params.prompt_logprobs is None and not request.echo and not needs_whole


def _returns_token_ids(request: GenerationRequest, kind: str) -> bool:
    if kind == "sglang" and isinstance(request.prompts[0], ChatPrompt):
        return not _is_streamed(request, kind)
    if kind == "vllm":
        return not request.echo  # given both, it leaves the prompt out of the text
    return kind != "openai"
