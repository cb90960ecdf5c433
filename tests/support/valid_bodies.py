"""For each route, a body that `full_fleet` serves, with as many nested parts as it takes."""

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x", 1]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
TEXT = {"type": "text", "text": "a"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "content": "b", "reasoning": "r", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "c"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "chat_template_kwargs": {"enable_thinking": False},
}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "r"}, USE]},
        {"role": "user", "content": [RESULT, TEXT]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "output_config": {"format": FORMAT, "effort": "low"},
    "max_tokens": 4,
}
VALID = {
    "/v1/completions": {
        "prompt": ["a", [5, 6]],
        "logit_bias": {"5": 1},
        "stop": ["z"],
        "structured_outputs": {"regex": "[a-c]+"},
        "logprobs": 1,
        "max_tokens": 4,
    },
    "/v1/chat/completions": CHAT
    | {"tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 4},
    "/completion": {
        "prompt": [5, 6],
        "n_predict": 4,
        "logit_bias": [[5, False]],
        "samplers": ["top_k"],
        "n_indent": 1,
        "t_max_predict_ms": 100,
        "repeat_last_n": 64,
        "truncate_prompt_tokens": 1,
        "response_fields": ["timings/prompt_n"],
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [TEXT]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "c"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": FORMAT},
        "max_output_tokens": 4,
    },
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "a", "images": []},
            {"role": "assistant", "thinking": "r", "tool_calls": [CALL]},
            {"role": "tool", "tool_name": "f", "content": "c"},
        ],
        "tools": CHAT["tools"],
        "format": SCHEMA,
        "think": False,
        "truncate": True,
        "options": {"num_predict": 4, "stop": ["z"], "seed": 1},
    },
    "/api/generate": {
        "prompt": "a",
        "system": "s",
        "context": [5, 6],
        "keep_alive": "1m",
        "options": {"num_predict": 4},
    },
    "/api/embed": {"model": "embedder", "input": ["a", "b"], "dimensions": 8},
    "/api/embeddings": {"model": "embedder", "prompt": "a"},
    "/api/show": {"model": "tiny"},
    "/api/pull": {"model": "tiny"},
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [5, 6]},
    "/v1/embeddings": {"model": "embedder", "input": [[0, 5, 6], [0, 7]]},
    "/v1/rerank": {"model": "reranker", "query": "a", "documents": ["b", {"text": "c"}]},
    "/score": {"model": "reranker", "queries": ["a", "b"], "documents": ["c", "d"]},
    "/classify": {"model": "reranker", "input": ["a", "b"]},
    "/pooling": {"model": "tagger", "input": ["a b"], "ignore_labels": ["O"]},
    "/score_completions": {"prompt": [5] * 40, "pod_identifiers": ["a"]},
    "/score_chat_completions": CHAT | {"chat_template": "{{ messages | tojson }}"},
}


def places(value):
    """Each container and key, at any depth."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])
