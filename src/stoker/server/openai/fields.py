"""The extra parameters that clients of vLLM, SGLang, llama.cpp and Ollama send, as `Body` rules."""

from stoker.server.validation import Body, ByType, Fields

ALIASES = {
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
    "json_schema": "guided_json",
    "regex": "guided_regex",
    "grammar": "guided_grammar",
    "ebnf": "guided_grammar",
}

_HINTS = {
    "verbosity",
    "prompt_cache_options",
    "cache_control",
    "cache_prompt",
    "n_cache_reuse",
    "id_slot",
    "session_id",
    "rid",
    "stream_interval",
    "sse_ping_interval",
    "timings_per_token",
    "return_progress",
    "t_max_prompt_ms",
    "backend_sampling",
    "guided_decoding_backend",
}
# These only tune a feature that is refused unless it is off, or context shifting, which never runs.
_IDLE_SETTINGS = {
    "mirostat_tau",
    "mirostat_eta",
    "dynatemp_exponent",
    "xtc_threshold",
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "adaptive_decay",
    "early_stopping",
    "n_keep",
    "num_keep",
    "n_discard",
}
IGNORED = Body.ignored | _HINTS | _IDLE_SETTINGS

_TRUNCATING_SAMPLERS: dict[str, object] = {
    "typical_p": 1,
    "tfs_z": 1,
    "top_a": 0,
    "top_n_sigma": (-1, 0),
    "mirostat": 0,
    "mirostat_mode": 0,
    "xtc_probability": 0,
    "dynatemp_range": 0,
    "adaptive_target": -1,
}
ACCEPTED_WHEN_OFF = (
    Body.accepted_when_off
    | _TRUNCATING_SAMPLERS
    | {
        "min_keep": (0, 1),
        "dry_multiplier": 0,
        "penalize_nl": True,
        "n_probs": 0,
        "n_indent": 0,
        "t_max_predict_ms": (0, -1),
        "post_sampling_probs": False,
        "return_tokens": False,
        "grammar_lazy": False,
        "grammar_triggers": [],
        "preserved_tokens": [],
        "reasoning_format": ("auto", "deepseek"),
        "lora": [],
        "options": {},
        "include_reasoning": True,
        "spaces_between_special_tokens": True,
        "watermarking": False,
        "logprob_token_ids": [],
        "logits_processors": [],
        "vllm_xargs": {},
        "mm_processor_kwargs": {},
        "media_io_kwargs": {},
        "return_tokens_as_token_ids": False,
        "return_token_offsets": False,
        "return_token_strs": False,
        "return_prompt_text": False,
        "return_weight_versions": False,
        "return_routed_experts": False,
        "routed_experts_prompt_start": 0,
        "return_cached_tokens_details": False,
    }
)

ADVICE = dict.fromkeys(_TRUNCATING_SAMPLERS, "use temperature, top_k, top_p or min_p") | {
    "best_of": "use n, with logprobs to choose by",
    "use_beam_search": "use n",
    "dry_multiplier": "use repetition_penalty or frequency_penalty",
    "samplers": "leave it out: the order is penalties, temperature, min_p, top_k, top_p",
    "allowed_token_ids": "use logit_bias or structured_outputs.choice",
    "n_probs": "use logprobs of /v1/completions",
    "return_tokens": "use return_token_ids",
    "return_tokens_as_token_ids": "use return_token_ids",
    "options": "give each option as a parameter of its own",
    "num_ctx": "start the server with --max-model-len",
    "chat_template": "start the server with --chat-template",
    "thinking": "use reasoning_effort",
    "thinking_token_budget": "use reasoning_effort",
    "guided_whitespace_pattern": "use structured_outputs.grammar",
    "suffix": "use /v1/completions",
    "input_ids": "give them as the prompt of /v1/completions",
    "max_output_tokens": "use max_tokens",
    "system": "send a message with the role system",
}

# Chat templates read keys of their own, so messages are open. Only media are known to be lost.
_MEDIA = ("images", "image", "image_url", "image_urls", "audio", "audios", "video", "videos")
_ATTACHMENTS = (*_MEDIA, "files", "attachments", "experimental_attachments")
_NO_ATTACHMENTS: dict[str, object] = dict.fromkeys(_ATTACHMENTS, ([], "", {}))
_AS_PARTS = dict.fromkeys(
    _ATTACHMENTS, "send text and image_url parts: nothing else reaches the model"
)
# These move from turn to turn. A template that prints them would spoil the cached prefix.
_CACHE_MARKS = {"cache_control", "prompt_cache_breakpoint"}
_TEXT_PART = Fields(
    ignored=_CACHE_MARKS, accepted_when_off=_NO_ATTACHMENTS, advice=_AS_PARTS, is_open=True
)
# An image is cached by its content, so no client's uuid can name another's. `detail` is a hint.
_IMAGE_PART = Fields(nested={"image_url": Fields({"url", "detail"})}, ignored={"uuid", "detail"})
_FORMAT_LABELS = {"name", "title", "description", "strict"}  # every schema is enforced
_SCHEMA_FORMAT = Fields(
    {"schema"},
    nested={"json_schema": Fields({"schema"}, ignored=_FORMAT_LABELS | {"type"})},
    ignored=_FORMAT_LABELS,
)

MESSAGE = Fields(
    nested={
        "content": ByType({"text": _TEXT_PART, "refusal": _TEXT_PART, "image_url": _IMAGE_PART})
    },
    ignored=_CACHE_MARKS,
    accepted_when_off=_NO_ATTACHMENTS,
    advice=_AS_PARTS,
    is_open=True,
)
NESTED: dict[str, Fields | ByType] = {
    "messages": MESSAGE,
    # The model is shown all else that a tool has.
    "tools": Fields(
        nested={"function": Fields(ignored=_CACHE_MARKS, is_open=True)},
        ignored=_CACHE_MARKS,
        is_open=True,
    ),
    "reasoning": Fields(
        {"enabled", "effort"},
        accepted_when_off={"exclude": False},
        advice={"max_tokens": "use reasoning.effort"},
    ),
    "response_format": ByType(
        {
            "text": Fields(ignored=_FORMAT_LABELS),
            "json_object": _SCHEMA_FORMAT,
            "json_schema": _SCHEMA_FORMAT,
        }
    ),
    "structured_outputs": Fields(
        accepted_when_off={
            "disable_any_whitespace": False,
            "disable_additional_properties": False,
            "disable_fallback": (False, True),
        },
        is_open=True,  # SamplingParams checks the kinds
    ),
}
