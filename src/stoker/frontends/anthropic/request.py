"""The request, as a conversation."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from stoker.core.client_json import Json
from stoker.core.errors import RequestError
from stoker.core.request import ChatPrompt, GenerationRequest
from stoker.core.structure import ToolUse
from stoker.frontends import conversations as shared
from stoker.frontends.bodies import ConversationBody, Objects
from stoker.frontends.conversations import objects, string

# Claude Code begins with this. It changes with each request, so no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class CountBody(ConversationBody):
    # Caching needs no marks here, and the context is never edited.
    ignored: ClassVar = ConversationBody.ignored | {"cache_control", "context_management"}
    accepted_when_off: ClassVar = {"mcp_servers": []}

    messages: Objects
    system: SkipValidation[str | list[Json]] = ""
    tools: Objects = Field(default_factory=list)
    tool_choice: Json = Field(default_factory=lambda: {"type": "auto"})
    thinking: Json | None = None
    output_config: dict[Literal["format", "effort"], Any] = Field(default_factory=dict)
    output_format: Json | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None

    def to_prompt(self) -> ChatPrompt:
        system = _BILLING_LINE.sub("", _text(self.system, "system"))
        messages = [{"role": "system", "content": system}] if system else []
        for given, where in objects(self.messages, "messages"):
            messages += _messages(given, where)
        if not self.messages:
            raise RequestError("messages must not be empty", "messages")
        options = shared.effort_kwargs(self.output_config.get("effort"))
        if self.thinking is not None:
            options["enable_thinking"] = self.thinking.get("type") != "disabled"
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return ChatPrompt(
            messages,
            tools=[_tool(*pair) for pair in objects(self.tools, "tools")] or None,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            template_kwargs=options | self.chat_template_kwargs,
        )


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=1)]
    stop_sequences: list[str] = Field(default_factory=list)

    def to_request(self) -> GenerationRequest:
        given_format = self.output_config.get("format") or self.output_format
        return self._conversation(
            self.to_prompt(),
            self._tool_use(),
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            structured_outputs=shared.structure(given_format, "output_config.format"),
        )

    def _tool_use(self) -> ToolUse | None:
        choice = self.tool_choice
        is_parallel = not choice.get("disable_parallel_tool_use")
        match choice.get("type"):
            case "auto" | "none" as kind:
                return shared.tool_use(kind, bool(self.tools), is_parallel)
            case "any":
                return ToolUse(is_required=True, is_parallel=is_parallel)
            case "tool":
                return ToolUse(is_required=True, name=string(choice, "name", "tool_choice"))
        raise RequestError("tool_choice.type must be auto, any, tool or none", "tool_choice")


def _messages(given: Json, where: str) -> list[Json]:
    """The results of tools become messages of their own, before the rest."""
    role, content = given.get("role"), given.get("content")
    if role not in ("user", "assistant", "system"):
        raise RequestError(f"{where}.role must be user or assistant", f"{where}.role")
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    message: Json = {"role": role}
    texts, thoughts, results = [], [], []
    for block, place in objects(content, f"{where}.content"):
        match block.get("type"), role:
            case "text", _:
                texts.append(string(block, "text", place))
            case "thinking", "assistant":
                thoughts.append(string(block, "thinking", place))
            case "redacted_thinking", "assistant":
                pass  # only the server that wrote it can read it
            case "tool_use", "assistant":
                if not isinstance(arguments := block.get("input"), dict):
                    raise RequestError(f"{place}.input must be an object", f"{place}.input")
                call_id, name = string(block, "id", place), string(block, "name", place)
                call = shared.function_call(
                    call_id, name, json.dumps(arguments, ensure_ascii=False)
                )
                message.setdefault("tool_calls", []).append(call)
            case "tool_result", "user":
                text = _text(block.get("content") or "", f"{place}.content")
                text = f"Error: {text}" if block.get("is_error") else text
                call_id = string(block, "tool_use_id", place)
                results.append({"role": "tool", "tool_call_id": call_id, "content": text})
            case _:
                raise shared.unsupported_part(block, place)
    if thoughts:
        message["reasoning"] = "".join(thoughts)
    return [*results, message | {"content": "\n".join(texts)}] if texts or not results else results


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    blocks = objects(content, where)
    for block, place in blocks:
        if block.get("type") != "text":
            raise shared.unsupported_part(block, place)
    return "\n".join(string(block, "text", place) for block, place in blocks)


def _tool(given: Json, where: str) -> Json:
    if given.get("type") not in (None, "custom"):
        raise RequestError(
            f"{where} has type {given['type']!r}; only custom tools are supported", where
        )
    return shared.function_tool(given, given.get("input_schema"))
