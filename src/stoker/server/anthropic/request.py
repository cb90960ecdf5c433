"""The request, as a conversation."""

import json
import re
from typing import Annotated, ClassVar

from pydantic import Field, SkipValidation

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.protocol.structured_outputs import ToolUse
from stoker.server import conversations as shared
from stoker.server.anthropic.fields import NESTED
from stoker.server.anthropic.tools import HOSTED_BLOCKS, Toolbox, log_skipped
from stoker.server.bodies import ConversationBody, Objects
from stoker.server.conversations import objects, string

# Claude Code begins with this. It changes with each request, so no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_THINKING_TYPES = ("enabled", "adaptive", "between_tools", "disabled")


class CountBody(ConversationBody):
    nested: ClassVar = NESTED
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
        system = _BILLING_LINE.sub("", _text(self.system, "system"))
        messages = [{"role": "system", "content": system}] if system else []
        toolbox, effort = Toolbox(self.tools), self.output_config.get("effort")
        users = [index for index, each in enumerate(self.messages) if each.get("role") == "user"]
        for index, (given, where) in enumerate(objects(self.messages, "messages")):
            translated = _messages(given, where, toolbox)
            is_past = bool(users) and index < users[-1]
            if not (is_past and given.get("clear_at") == "next_user_message"):
                messages += translated
            if isinstance(config := given.get("output_config"), dict):
                effort = config.get("effort") or effort
        if not self.messages or not messages:
            raise RequestError("messages must not be empty", "messages")
        if isinstance(chosen := self.tool_choice.get("name"), str):
            toolbox.load(chosen)
        options = shared.effort_kwargs(effort)
        if self.thinking is not None:
            if (mode := self.thinking.get("type") or "enabled") not in _THINKING_TYPES:
                raise RequestError(
                    f"thinking.type must be one of {', '.join(_THINKING_TYPES)}", "thinking.type"
                )
            options["enable_thinking"] = mode != "disabled"
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return ChatPrompt(
            messages,
            tools=toolbox.shown() or None,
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
            structured_outputs=shared.structure(given_format, "output_config.format"),
        )

    def _tool_use(self, has_tools: bool) -> ToolUse | None:
        choice = self.tool_choice
        is_parallel = not choice.get("disable_parallel_tool_use")
        match choice.get("type"):
            case "auto" | "none" as kind:
                return shared.tool_use(kind, has_tools, is_parallel)
            case "any":
                return ToolUse(is_required=True, is_parallel=is_parallel)
            case "tool":
                return ToolUse(is_required=True, name=string(choice, "name", "tool_choice"))
        raise RequestError("tool_choice.type must be auto, any, tool or none", "tool_choice")


def _messages(given: Json, where: str, toolbox: Toolbox) -> list[Json]:
    """The results of tools become messages of their own, before the rest."""
    role, content = given.get("role"), given.get("content")
    if role not in ("user", "assistant", "system"):
        raise RequestError(f"{where}.role must be user, assistant or system", f"{where}.role")
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    if role == "system" and content is None:  # it only sets the effort
        return []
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
                toolbox.load(name)
            case "tool_result", "user":
                results.append(_result(block, place, toolbox))
            case "tool_addition" | "tool_removal", "system":
                toolbox.change(block, place)
            case str(kind), "assistant" if kind in HOSTED_BLOCKS:
                log_skipped(f"a {kind} block in a conversation")
            case _:
                raise shared.unsupported_part(block, place)
    if thoughts:
        message["reasoning"] = "".join(thoughts)
    if not texts and (results or role == "system"):
        return results
    return [*results, message | {"content": "\n".join(texts)}]


def _result(block: Json, where: str, toolbox: Toolbox) -> Json:
    content = block.get("content") or ""
    if not isinstance(content, str):
        parts = objects(content, f"{where}.content")
        content = [_reference_as_text(part, place, toolbox) for part, place in parts]
    text = _text(content, f"{where}.content")
    if block.get("is_error") or block.get("status") == "failed":
        text = f"Error: {text}"
    elif block.get("status") == "running":
        text = f"Still running: {text}"
    return {"role": "tool", "tool_call_id": string(block, "tool_use_id", where), "content": text}


def _reference_as_text(part: Json, where: str, toolbox: Toolbox) -> Json:
    if part.get("type") != "tool_reference":
        return part
    toolbox.load(name := string(part, "tool_name", where))
    return {"type": "text", "text": f"Tool found: {name}"}


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    blocks = objects(content, where)
    for block, place in blocks:
        if block.get("type") != "text":
            raise shared.unsupported_part(block, place)
    return "\n".join(string(block, "text", place) for block, place in blocks)
