"""The body of /v1/messages, and its translation to a chat's `GenerationRequest`."""

import re
from typing import Annotated, ClassVar

from pydantic import Field, SkipValidation

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.image_parts import image_part
from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.protocol.structured_outputs import ToolUse
from stoker.server.anthropic.tools import HOSTED_BLOCKS, DeferredToolSet, log_skipped
from stoker.server.conversations import (
    ConversationBody,
    effort_kwargs,
    function_call,
    joined_content,
    mixed_content,
    objects,
    string,
    structured_outputs,
    text_content,
    tool_use,
    unsupported_part,
)
from stoker.server.validation import ByType, Fields, Objects

# Claude Code begins with this. It changes with each request, so no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_THINKING_TYPES = ("enabled", "adaptive", "between_tools", "disabled")
_TEXT_KEYS = {"text": "text"}
_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")


# What a response has beside its role and content, for clients that send it back whole.
_RESPONSE_FIELDS = {"id", "type", "model", "stop_reason", "stop_sequence", "usage"}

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
_IMAGE = Fields(
    nested={"source": ByType({"base64": Fields({"data", "media_type"}), "url": Fields({"url"})})}
)
_RESULT_PARTS = ByType({"text": _TEXT, "image": _IMAGE, "tool_reference": Fields({"tool_name"})})
_BLOCKS = ByType(
    {
        "text": _TEXT,
        "image": _IMAGE,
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

_NESTED: dict[str, Fields | ByType] = {
    "system": ByType({"text": _TEXT}),
    "messages": Fields(
        {"role", "clear_at"},
        {"content": _BLOCKS, "output_config": Fields({"effort"})},
        ignored=_RESPONSE_FIELDS,
    ),
    "tools": _TOOLS,
    "tool_choice": Fields({"type", "name", "disable_parallel_tool_use"}),
    # Budgets are targets, not limits. Thoughts are always shown: no signature could carry them.
    "thinking": Fields({"type"}, ignored={"budget_tokens", "display", "block_binding"}),
    "output_config": Fields({"effort"}, {"format": _FORMAT}, ignored={"task_budget"}),
    "output_format": _FORMAT,
}


class CountBody(ConversationBody):
    nested: ClassVar = _NESTED
    ignored: ClassVar = ConversationBody.ignored | {
        "billing_policy",
        "cache_control",  # caching needs no marks here
        "context_management",  # it allows edits, and the context is never edited
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",  # for refusals by Anthropic's classifiers
        "inference_geo",
        "server_timeout_minutes",
        "speed",
    }
    accepted_when_off: ClassVar = {"mcp_servers": []}

    messages: Objects
    system: SkipValidation[str | list[Json]] = ""
    tools: Objects = Field(default_factory=list)
    tool_choice: Json = Field(default_factory=lambda: {"type": "auto"})
    thinking: Json | None = None
    output_config: Json = Field(default_factory=dict)
    output_format: Json | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None

    def to_prompt(self) -> ChatPrompt:
        system = _BILLING_LINE.sub("", text_content(self.system, "system", _TEXT_KEYS))
        messages = [{"role": "system", "content": system}] if system else []
        tool_set, effort = DeferredToolSet(self.tools), self.output_config.get("effort")
        users = [index for index, each in enumerate(self.messages) if each.get("role") == "user"]
        for index, (given, where) in enumerate(objects(self.messages, "messages")):
            translated = _messages(given, where, tool_set)
            is_past = bool(users) and index < users[-1]
            if not (is_past and given.get("clear_at") == "next_user_message"):
                messages += translated
            if isinstance(config := given.get("output_config"), dict):
                effort = config.get("effort") or effort
        if not self.messages or not messages:
            raise RequestError("messages must not be empty", "messages")
        if isinstance(chosen := self.tool_choice.get("name"), str):
            tool_set.load(chosen)
        options = effort_kwargs(effort)
        if self.thinking is not None:
            if (mode := self.thinking.get("type") or "enabled") not in _THINKING_TYPES:
                raise RequestError(
                    f"thinking.type must be one of {', '.join(_THINKING_TYPES)}", "thinking.type"
                )
            options["enable_thinking"] = mode != "disabled"
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return ChatPrompt(
            messages,
            tools=tool_set.shown() or None,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            template_kwargs=options | self.chat_template_kwargs,
        )


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=1)]
    stop_sequences: list[str] = Field(default_factory=list)

    def to_request(self) -> GenerationRequest:
        given_format = self.output_config.get("format") or self.output_format
        prompt = self.to_prompt()
        return self._conversation(
            prompt,
            self._tool_use(bool(prompt.tools)),
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            structured_outputs=structured_outputs(given_format, "output_config.format"),
        )

    def _tool_use(self, has_tools: bool) -> ToolUse | None:
        choice = self.tool_choice
        is_parallel = not choice.get("disable_parallel_tool_use")
        match choice.get("type"):
            case "auto" | "none" | "any" as kind:
                return tool_use("required" if kind == "any" else kind, has_tools, is_parallel)
            case "tool":
                return ToolUse(is_required=True, name=string(choice, "name", "tool_choice"))
        raise RequestError("tool_choice.type must be auto, any, tool or none", "tool_choice")


def _messages(given: Json, where: str, tool_set: DeferredToolSet) -> list[Json]:
    """One message as chat messages. Its tool results become messages that precede the rest."""
    role, content = given.get("role"), given.get("content")
    if role not in ("user", "assistant", "system"):
        raise RequestError(f"{where}.role must be user, assistant or system", f"{where}.role")
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    if role == "system" and content is None:  # it only sets the effort
        return []
    message: Json = {"role": role}
    pieces: list[str | Json] = []
    thoughts, results = [], []
    for block, place in objects(content, f"{where}.content"):
        match block.get("type"), role:
            case "text", _:
                pieces.append(string(block, "text", place))
            case "image", "user":
                pieces.append(image_part(_image_url(block, place)))
            case "thinking", "assistant":
                thoughts.append(string(block, "thinking", place))
            case "redacted_thinking", "assistant":
                pass  # only the server that wrote it can read it
            case "tool_use", "assistant":
                if not isinstance(arguments := block.get("input"), dict):
                    raise RequestError(f"{place}.input must be an object", f"{place}.input")
                call_id, name = string(block, "id", place), string(block, "name", place)
                call = function_call(call_id, name, arguments)
                message.setdefault("tool_calls", []).append(call)
                tool_set.load(name)
            case "tool_result", "user":
                results.append(_result(block, place, tool_set))
            case "tool_addition" | "tool_removal", "system":
                tool_set.change(block, place)
            case str(kind), "assistant" if kind in HOSTED_BLOCKS:
                log_skipped(f"a {kind} block in a conversation")
            case _:
                raise unsupported_part(block, place)
    if thoughts:
        message["reasoning"] = "".join(thoughts)
    if not pieces and (results or role == "system"):
        return results
    return [*results, message | {"content": joined_content(pieces)}]


def _result(block: Json, where: str, tool_set: DeferredToolSet) -> Json:
    content = block.get("content") or ""
    if not isinstance(content, str):
        parts = objects(content, f"{where}.content")
        content = [_reference_as_text(part, place, tool_set) for part, place in parts]
    content = mixed_content(content, f"{where}.content", _TEXT_KEYS, _image_url)
    if block.get("is_error") or block.get("status") == "failed":
        content = _labelled("Error: ", content)
    elif block.get("status") == "running":
        content = _labelled("Still running: ", content)
    return {"role": "tool", "tool_call_id": string(block, "tool_use_id", where), "content": content}


def _labelled(label: str, content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return label + content
    text = content[0].get("text")
    rest = content if text is None else content[1:]
    return [{"type": "text", "text": label + (text or "")}, *rest]


def _image_url(block: Json, where: str) -> str | None:
    if block.get("type") != "image":
        return None
    source: Json = block.get("source", {})
    match source:
        case {"type": "url"}:
            return string(source, "url", f"{where}.source")
        case {"type": "base64"}:
            given = source.get("media_type")  # only other servers, behind a router, go by it
            media_type = given if given in _MEDIA_TYPES else _MEDIA_TYPES[0]
            return f"data:{media_type};base64,{string(source, 'data', f'{where}.source')}"
    raise RequestError(f"{where}.source must have the type base64 or url", f"{where}.source")


def _reference_as_text(part: Json, where: str, tool_set: DeferredToolSet) -> Json:
    if part.get("type") != "tool_reference":
        return part
    tool_set.load(name := string(part, "tool_name", where))
    return {"type": "text", "text": f"Tool found: {name}"}
