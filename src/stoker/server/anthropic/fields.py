"""The fields that the objects inside a request may have."""

from stoker.server.fields import ByType, Fields

# What an answer has beside its role and content, for clients that send it back whole.
_ANSWER_NOTES = {"id", "type", "model", "stop_reason", "stop_sequence", "usage"}

# `parsed_output` is the SDK's copy of the text.
_TEXT = Fields({"text"}, ignored={"citations", "parsed_output"})
_TOOLS = ByType(
    {
        "custom": Fields(
            {"name", "description", "input_schema", "input_examples", "strict", "defer_loading"},
            ignored={"allowed_callers", "eager_input_streaming"},
        )
    },
    default="custom",
)
_TOOL_CHANGE = Fields(
    nested={
        "tool": ByType(
            {
                "tool_reference": Fields({"name"}),
                "tool_definition": Fields(nested={"definition": _TOOLS}),
            }
        )
    }
)
_RESULT_PARTS = ByType({"text": _TEXT, "tool_reference": Fields({"tool_name"})})
_BLOCKS = ByType(
    {
        "text": _TEXT,
        "thinking": Fields({"thinking"}, ignored={"signature"}),
        "tool_use": Fields({"id", "name", "input"}, ignored={"caller"}),
        "tool_result": Fields(
            {"tool_use_id", "is_error", "status"}, {"content": _RESULT_PARTS}, ignored={"name"}
        ),
        "tool_addition": _TOOL_CHANGE,
        "tool_removal": _TOOL_CHANGE,
    }
)
_FORMAT = ByType({"json_schema": Fields({"schema"}, ignored={"name", "description", "strict"})})

NESTED: dict[str, Fields | ByType] = {
    "system": ByType({"text": _TEXT}),
    "messages": Fields(
        {"role", "clear_at"},
        {"content": _BLOCKS, "output_config": Fields({"effort"})},
        ignored=_ANSWER_NOTES,
    ),
    "tools": _TOOLS,
    "tool_choice": Fields({"type", "name", "disable_parallel_tool_use"}),
    # Budgets are targets, not limits. Thoughts are always shown: no signature could carry them.
    "thinking": Fields({"type"}, ignored={"budget_tokens", "display", "block_binding"}),
    "output_config": Fields({"effort"}, {"format": _FORMAT}, ignored={"task_budget"}),
    "output_format": _FORMAT,
}
