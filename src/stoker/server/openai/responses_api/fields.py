"""The fields that the objects inside a request may have."""

from stoker.server.fields import ByType, Fields

# `parsed` and `parsed_arguments` are the SDK's copies of what stands beside them.
_PART_NOTES = {"annotations", "logprobs", "parsed"}
_ITEM_NOTES = {"id", "status", "phase", "caller", "created_by", "parsed_arguments"}
# Every tool is shown to the model at once, and the model calls each one directly.
_TOOL_HINTS = {"defer_loading", "allowed_callers"}

_TEXT = Fields({"text"}, ignored=_PART_NOTES)
_PARTS = ByType(
    dict.fromkeys(("input_text", "output_text", "text", "summary_text", "reasoning_text"), _TEXT)
    | {"refusal": Fields({"refusal"})}
)

_CALLABLE = {
    "function": Fields(
        {"name", "description", "parameters", "strict", "output_schema"}, ignored=_TOOL_HINTS
    ),
    "custom": Fields(
        {"name", "description"},
        {"format": ByType({"text": Fields(), "grammar": Fields({"syntax", "definition"})})},
        ignored=_TOOL_HINTS,
    ),
}
_TOOLS = ByType(
    {
        **_CALLABLE,
        "namespace": Fields({"name", "description"}, {"tools": ByType(_CALLABLE)}),
        "tool_search": Fields({"execution", "description", "parameters"}),
    }
)

_RESULT = Fields({"call_id"}, {"output": _PARTS}, ignored=_ITEM_NOTES | {"name", "namespace"})
_ITEMS = ByType(
    {
        # The id is kept, since an item with nothing else is a reference.
        "message": Fields({"role", "name", "id"}, {"content": _PARTS}, ignored=_ITEM_NOTES),
        "reasoning": Fields(
            nested={"content": _PARTS, "summary": _PARTS},
            # Only their maker can read these.
            ignored=_ITEM_NOTES | {"encrypted_content", "format", "signature"},
        ),
        "function_call": Fields({"call_id", "name", "namespace", "arguments"}, ignored=_ITEM_NOTES),
        "custom_tool_call": Fields({"call_id", "name", "namespace", "input"}, ignored=_ITEM_NOTES),
        "tool_search_call": Fields({"call_id", "execution", "arguments"}, ignored=_ITEM_NOTES),
        "function_call_output": _RESULT,
        "custom_tool_call_output": _RESULT,
        "tool_search_output": Fields(
            {"call_id", "execution"}, {"tools": _TOOLS}, ignored=_ITEM_NOTES
        ),
        "additional_tools": Fields({"role"}, {"tools": _TOOLS}, ignored=_ITEM_NOTES),
        "item_reference": Fields({"id"}),
    },
    default="message",
)

# The last three are only echoed: a schema is always enforced, and never shown to the model.
_SCHEMA = {"schema", "name", "description", "strict"}
_FORMAT = ByType(
    {
        "text": Fields(_SCHEMA - {"schema"}),
        "json_object": Fields(_SCHEMA),
        "json_schema": Fields(_SCHEMA, {"json_schema": Fields(_SCHEMA)}),
    }
)
_NAMED = Fields({"name", "namespace"}, {"function": Fields({"name"})})

NESTED: dict[str, Fields | ByType] = {
    "input": _ITEMS,
    "tools": _TOOLS,
    "tool_choice": ByType(
        {"function": _NAMED, "custom": _NAMED, "allowed_tools": Fields({"mode", "tools"})}
    ),
    "text": Fields(nested={"format": _FORMAT}, ignored={"verbosity"}),
    "reasoning": Fields(
        {"effort"},
        # Thoughts are returned whole, and the template decides which earlier ones it shows.
        ignored={"summary", "generate_summary", "context"},
        accepted_when_off={"mode": "standard", "exclude": False},
    ),
    "prompt_cache_options": Fields(
        ignored={"mode", "ttl", "comparison_response_id"}, accepted_when_off={"prewarm": False}
    ),
}
