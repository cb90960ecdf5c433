"""The internal request, back in the form of OpenAI's API with vLLM's and SGLang's additions."""

from typing import Any

from stoker.core.request import ChatPrompt, GenerationRequest, Prompt, TextPrompt
from stoker.core.sampling import changed_settings
from stoker.router.readers import Reading

Json = dict[str, Any]

_SGLANG_NAMES = {"include_stop_str_in_output": "no_stop_trim"}
# Each would take generated tokens that come as part of the prompt for something else.
_NEEDS_OUTPUT_APART = {"presence_penalty", "frequency_penalty", "repetition_penalty", "stop"}


def unsupported(request: GenerationRequest, kind: str) -> str | None:
    """A parameter that this kind of server would ignore without a word."""
    prompt = request.prompts[0]
    is_chat = isinstance(prompt, ChatPrompt)
    if request.needs_token_ids and not _returns_token_ids(request, kind):
        return "return_token_ids"
    if _wants_prompt_logprobs(request) and (kind != "vllm" or request.stream):
        return "prompt_logprobs"
    if kind != "sglang":
        return None
    if isinstance(prompt, ChatPrompt):
        if prompt.tools:  # it leaves them out of the prompt when none may be called
            return "tools"
        if prompt.documents:
            return "documents"
        if prompt.add_generation_prompt == prompt.continue_final_message:
            return "add_generation_prompt"
    if getattr(prompt, "add_special_tokens", not is_chat) == is_chat:
        return "add_special_tokens"
    return None


def can_continue(request: GenerationRequest, reading: Reading) -> bool:
    """These servers can only be given the generated tokens as more prompt, which must not show."""
    encoder, params = reading.reader.encoder, request.params
    if request.num_choices > 1 or reading.tokens is None or encoder is None:
        return False
    token_ids = request.progress[0].token_ids
    is_seeded = params.seed is not None and params.temperature != 0
    skipped = encoder.tokenizer.special_ids if params.skip_special_tokens else ()
    text = encoder.tokenizer.decode(token for token in token_ids if token not in skipped)
    return (
        not (is_seeded or request.echo or _NEEDS_OUTPUT_APART & changed_settings(params).keys())
        and len(token_ids) < _output_limit(request, reading)
        and encoder.tokenizer.special_ids.isdisjoint(token_ids[-1:])  # it may have ended there
        and set(params.stop_token_ids).isdisjoint(token_ids[-1:])
        # No text was held back, and no character is half made.
        and len(text) == request.progress[0].num_characters
        and not text.endswith("\ufffd")
    )


def translate(request: GenerationRequest, reading: Reading, kind: str) -> tuple[str, Json]:
    """The path and the body."""
    names = _SGLANG_NAMES if kind == "sglang" else {}
    body = {names.get(key, key): value for key, value in changed_settings(request.params).items()}
    body["model"] = request.model
    if body.get("top_k") == 0:
        body["top_k"] = -1
    if not _wants_prompt_logprobs(request):
        body.pop("prompt_logprobs", None)
    if request.cache_salt is not None:
        body["cache_salt"] = request.cache_salt
    if _is_streamed(request, kind):
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if request.progress:
        return "/v1/completions", body | _continuation(request, reading)
    if _returns_token_ids(request, kind):
        body["return_token_ids"] = True

    first = request.prompts[0]
    if isinstance(first, ChatPrompt):
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        if first.tools:
            body["tool_choice"] = "none"
        return "/v1/chat/completions", body | prompt_fields(first)
    if request.echo:
        body["echo"] = True
    body |= prompt_fields(first)
    if len(request.prompts) > 1:
        body["prompt"] = [prompt_fields(prompt)["prompt"] for prompt in request.prompts]
    return "/v1/completions", body


def prompt_fields(prompt: Prompt) -> Json:
    """Without those that are at their defaults, which not every server knows."""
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
    else:
        fields = {"prompt": prompt.token_ids}
    return {name: value for name, value in fields.items() if value is not None}


def _continuation(request: GenerationRequest, reading: Reading) -> Json:
    assert reading.tokens is not None
    generated, params = request.progress[0].token_ids, request.params
    prompt = [*reading.tokens[0], *generated]
    return {
        "prompt": prompt,
        "max_tokens": _output_limit(request, reading) - len(generated),
        "min_tokens": max(params.min_tokens - len(generated), 0),
        "return_token_ids": True,
    }


def _output_limit(request: GenerationRequest, reading: Reading) -> int:
    """Spelled out, since completions default to 16 tokens and chats to the rest of the context."""
    assert reading.tokens is not None
    return request.params.max_tokens or (reading.max_model_len or 0) - len(reading.tokens[0])


def _wants_prompt_logprobs(request: GenerationRequest) -> bool:
    """Beyond those that `echo` with `logprobs` brings."""
    params = request.params
    is_implied = request.echo and params.prompt_logprobs == params.logprobs
    return params.prompt_logprobs is not None and not is_implied and not request.progress


def _is_streamed(request: GenerationRequest, kind: str) -> bool:
    """Where it can be, since the first token tells the router that prefill is over."""
    if request.stream:
        return True
    needs_whole = request.needs_token_ids and kind == "sglang"
    return request.params.prompt_logprobs is None and not request.echo and not needs_whole


def _returns_token_ids(request: GenerationRequest, kind: str) -> bool:
    if kind == "sglang" and isinstance(request.prompts[0], ChatPrompt):
        return not _is_streamed(request, kind)
    return kind != "openai"
