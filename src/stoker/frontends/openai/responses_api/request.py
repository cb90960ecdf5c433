"""The request, as a conversation."""

from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from stoker.core.client_json import Json
from stoker.core.errors import RequestError
from stoker.core.request import SYSTEM_ROLES, ChatPrompt, GenerationRequest
from stoker.frontends import conversations as shared
from stoker.frontends.bodies import ConversationBody, Objects
from stoker.frontends.conversations import objects, string

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


class ResponsesBody(ConversationBody):
    ignored: ClassVar = ConversationBody.ignored | {"client_metadata", "stream_options"}
    accepted_when_off: ClassVar = {"background": False, "top_logprobs": 0, "truncation": "disabled"}

    input: SkipValidation[str | list[Json]]
    instructions: str | None = None
    tools: Objects = Field(default_factory=list)
    tool_choice: SkipValidation[str | Json] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    text: dict[Literal["format", "verbosity"], Any] = Field(default_factory=dict)
    reasoning: Json = Field(default_factory=dict)
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    def to_request(self) -> GenerationRequest:
        if stateful := next((name for name in _STATEFUL if getattr(self, name)), None):
            raise RequestError(
                f"{stateful} is not supported, since nothing is stored; send the whole "
                "conversation as input",
                stateful,
            )
        if "message.output_text.logprobs" in self.include:
            raise RequestError("for logprobs, use /v1/chat/completions", "include")
        if self.text.get("verbosity") not in (None, "medium"):
            raise RequestError("text.verbosity is not supported", "text.verbosity")
        prompt = ChatPrompt(
            self._messages(),
            tools=[_tool(*pair) for pair in objects(self.tools, "tools")] or None,
            template_kwargs=shared.effort_kwargs(self.reasoning.get("effort"))
            | self.chat_template_kwargs,
        )
        return self._conversation(
            prompt,
            shared.tool_use(self.tool_choice, bool(self.tools), self.parallel_tool_calls),
            max_tokens=self.max_output_tokens,
            structured_outputs=shared.structure(self.text.get("format"), "text.format"),
        )

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        given = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        for item, where in objects(given, "input"):
            _add_item(messages, item, where)
        # Many templates take only one system message.
        if leading := list(takewhile(lambda each: each["role"] in SYSTEM_ROLES, messages)):
            content = "\n\n".join(each["content"] for each in leading)
            messages[: len(leading)] = [leading[0] | {"content": content}]
        return messages


def _add_item(messages: list[Json], item: Json, where: str) -> None:
    """An assistant's reasoning, text and calls are items of their own, but one message."""

    def assistant(*later_keys: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in later_keys):
            messages.append({"role": "assistant"})
        return messages[-1]

    match item.get("type", "message"):
        case "message":
            role, text = string(item, "role", where), _text(item.get("content"), f"{where}.content")
            if role == "assistant":
                assistant("content")["content"] = text
            else:
                messages.append({"role": role, "content": text})
        case "function_call":
            fields = (string(item, key, where) for key in ("call_id", "name", "arguments"))
            assistant().setdefault("tool_calls", []).append(shared.function_call(*fields))
        case "function_call_output":
            call_id, text = (
                string(item, "call_id", where),
                _text(item.get("output"), f"{where}.output"),
            )
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        case "reasoning":
            parts = objects(item.get("content") or item.get("summary") or [], f"{where}.content")
            if text := "\n".join(string(part, "text", place) for part, place in parts):
                assistant("reasoning", "content", "tool_calls")["reasoning"] = text
        case other:
            raise RequestError(f"{where} has type {other!r}, which is not supported", where)


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part, place in objects(content, where):
        if (key := _TEXT_KEYS.get(str(part.get("type")))) is None:
            raise shared.unsupported_part(part, place)
        texts.append(string(part, key, place))
    return "\n".join(texts)


def _tool(given: Json, where: str) -> Json:
    if given.get("type") != "function":
        raise RequestError(
            f"{where} has type {given.get('type')!r}; only functions are supported", where
        )
    return shared.function_tool(given, given.get("parameters"))
