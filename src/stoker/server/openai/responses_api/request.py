"""The body of /v1/responses, and its translation to a chat's `GenerationRequest`."""

from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec
from pydantic import Field, SkipValidation

from stoker.protocol.client_json import MAX_BODY_BYTES, Json
from stoker.protocol.errors import RequestError, TooLargeError
from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.server.conversations import (
    ConversationBody,
    effort_kwargs,
    objects,
    string,
    structured_outputs,
)
from stoker.server.openai.responses_api.items import to_messages
from stoker.server.openai.responses_api.store import ResponseStore
from stoker.server.openai.responses_api.tools import ToolSet
from stoker.server.validation import ByType, Fields, Objects

# `parsed` and `parsed_arguments` are the SDK's copies of what stands beside them.
_PART_NOTES = {"annotations", "logprobs", "parsed"}
_ITEM_NOTES = {"id", "status", "phase", "caller", "created_by", "parsed_arguments"}
# Every tool is shown to the model at once, and the model calls each one directly.
_TOOL_HINTS = {"defer_loading", "allowed_callers"}

_TEXT = Fields({"text"}, ignored=_PART_NOTES)
_IMAGE = Fields({"image_url"}, ignored={"detail", "uuid"}, advice={"file_id": "send image_url"})
_PARTS = ByType(
    dict.fromkeys(("input_text", "output_text", "text", "summary_text", "reasoning_text"), _TEXT)
    | {"refusal": Fields({"refusal"}), "input_image": _IMAGE}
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

_NESTED: dict[str, Fields | ByType] = {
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


class Turn(NamedTuple):
    request: GenerationRequest
    items: list[Json]  # the whole conversation, with what was recalled from the store
    tool_set: ToolSet


class ResponsesBody(ConversationBody):
    nested: ClassVar = _NESTED
    ignored: ClassVar = ConversationBody.ignored | {
        "access_programs",
        "background_options",
        "client_metadata",
        "image",
        "max_tool_calls",  # of hosted tools
        "storage_routing",
        "stream_options",
    }
    accepted_when_off: ClassVar = {
        "background": False,
        "top_logprobs": 0,
        "context_management": [],
        "conversation": ("", {}),
        "prompt": ("", {}),
    }
    advice: ClassVar = {
        "conversation": "use previous_response_id",
        "prompt": "send its text as instructions",
        "top_logprobs": "use /v1/chat/completions",
        "max_tokens": "use max_output_tokens",
        "response_format": "use text.format",
    }

    input: SkipValidation[str | list[Json]] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: Annotated[bool, Field(strict=False)] = True  # some clients send "false"
    tools: Objects = Field(default_factory=list)
    tool_choice: SkipValidation[str | Json] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    text: Json = Field(default_factory=dict)
    reasoning: Json = Field(default_factory=dict)
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    prompt_cache_options: Json | None = None
    # "auto" allows cutting, which is never done: a prompt that does not fit is refused.
    truncation: Literal["auto", "disabled"] = "disabled"

    def to_request(self) -> GenerationRequest:
        """The request without stored responses, for a reader such as the endpoint picker."""
        return self.to_turn(ResponseStore()).request

    def to_turn(self, store: ResponseStore) -> Turn:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("for logprobs, use /v1/chat/completions", "include")
        items = self._items(store)
        tool_set = ToolSet()
        tool_set.add(self.tools, "tools")
        messages = to_messages(self.instructions, items, tool_set)
        if not messages:
            raise RequestError("input must not be empty", "input")
        use = tool_set.choose(self.tool_choice, self.parallel_tool_calls)
        prompt = ChatPrompt(
            messages,
            tools=list(tool_set.functions.values()) or None,
            template_kwargs=effort_kwargs(self.reasoning.get("effort")) | self.chat_template_kwargs,
        )
        request = self._conversation(
            prompt,
            use,
            max_tokens=self.max_output_tokens,
            structured_outputs=structured_outputs(self.text.get("format"), "text.format"),
        )
        return Turn(request, [item for item, _ in items], tool_set)

    def _items(self, store: ResponseStore) -> list[tuple[Json, str]]:
        """The whole conversation, each item with its path in the body."""
        earlier = store.conversation(self.previous_response_id) if self.previous_response_id else []
        items = objects(earlier, "previous_response_id")
        is_text = isinstance(self.input, str)
        given = [{"role": "user", "content": self.input}] if is_text else self.input
        num_recalled_bytes = 0
        for item, where in objects(given, "input"):
            kind = item.get("type")
            if kind == "item_reference" or (kind is None and item.keys() - {"type"} == {"id"}):
                stored = store.output_item(string(item, "id", where), where)
                if (num_recalled_bytes := num_recalled_bytes + len(stored)) > MAX_BODY_BYTES:
                    raise TooLargeError(
                        f"the items that input refers to take more than {MAX_BODY_BYTES} bytes",
                        "input",
                    )
                item = msgspec.json.decode(stored)
            items.append((item, where))
        return items
