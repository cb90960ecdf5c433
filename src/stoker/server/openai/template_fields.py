"""The fields that go into a chat template, which chats, /tokenize and a router's scoring share."""

from typing import Any, ClassVar

from pydantic import Field, SkipValidation

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.request import ChatPrompt
from stoker.server import conversations
from stoker.server.openai import fields
from stoker.server.validation import Body, Objects


class TemplateFields(Body):
    nested: ClassVar = fields.NESTED

    tools: Objects | None = None
    tool_choice: SkipValidation[str | dict[str, Any] | None] = None
    functions: Objects | None = None  # OpenAI's older form of the two above
    function_call: SkipValidation[str | dict[str, Any] | None] = None
    documents: Objects | None = None
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    think: bool | str | None = None  # Ollama's: a switch or an effort
    reasoning: Json = Field(default={})  # OpenRouter's: `enabled` and `effort`

    def chat_prompt(self, messages: list[Json], add_special_tokens: bool) -> ChatPrompt:
        add_prompt = self.add_generation_prompt
        is_continued = self.continue_final_message or (not add_prompt and _is_prefill(messages))
        return ChatPrompt(
            _in_current_form(messages),
            tools=self.offered_tools()[0] or None,
            documents=self.documents,
            add_generation_prompt=not is_continued if add_prompt is None else add_prompt,
            continue_final_message=is_continued,
            template_kwargs=self._thinking() | self.chat_template_kwargs,
            add_special_tokens=add_special_tokens,
        )

    def offered_tools(self) -> tuple[list[Json], object]:
        """The tools that the model is shown, and the `tool_choice` among them."""
        tools = [_with_strict_inside(tool) for tool in self.tools or ()]
        if self.functions:
            if tools:
                raise RequestError("give tools or functions, not both", "functions")
            tools = [{"type": "function", "function": each} for each in self.functions]
        choice = self.function_call
        if choice is None:
            choice = "auto" if self.tool_choice is None else self.tool_choice
        elif self.tool_choice is not None:
            raise RequestError("give tool_choice or function_call, not both", "function_call")
        elif isinstance(choice, dict):
            choice = {"type": "function", "function": choice}
        return _allowed_tools(tools, choice)

    def _thinking(self) -> Json:
        think, is_enabled = self.think, self.reasoning.get("enabled")
        if not isinstance(is_enabled, bool | None):
            raise RequestError("reasoning.enabled must be true or false", "reasoning.enabled")
        given = {
            "reasoning_effort": conversations.effort_kwargs(self.reasoning_effort),
            "enable_thinking": _switch(self.enable_thinking),
            "reasoning.effort": conversations.effort_kwargs(self.reasoning.get("effort")),
            "reasoning.enabled": _switch(is_enabled),
            "think": conversations.effort_kwargs(think)
            if isinstance(think, str)
            else _switch(think),
        }
        merged: Json = {}
        for name, options in given.items():
            if any(merged.setdefault(key, value) != value for key, value in options.items()):
                names = " and ".join(each for each in given if given[each])
                raise RequestError(f"{names} disagree; give only one", name)
        return merged


def _switch(is_on: bool | None) -> Json:
    return {} if is_on is None else {"enable_thinking": is_on}


def _is_prefill(messages: list[Json]) -> bool:
    """Whether the last message is to be continued, as Mistral, DeepSeek or Moonshot mark it."""
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and True in (last.get("prefix"), last.get("partial"))


def _in_current_form(messages: list[Json]) -> list[Json]:
    """Rewrites `refusal` and the older `function_call`, which no chat template reads."""
    current = []
    open_call = None  # the id that was made up for the last `function_call`
    for index, message in enumerate(messages):
        if (refusal := message.get("refusal")) and not message.get("content"):
            message = message | {"content": refusal}
        if (call := message.get("function_call")) and not message.get("tool_calls"):
            open_call = f"call{index:05}"
            calls = [{"id": open_call, "type": "function", "function": call}]
            message = message | {"tool_calls": calls}
            del message["function_call"]
        elif open_call and message.get("role") == "function":
            message = message | {"role": "tool", "tool_call_id": open_call}
        current.append(message)
    return current


def _with_strict_inside(tool: Json) -> Json:
    """Moves `strict` into the function, since some clients put it beside."""
    if tool.get("strict") is not True or not isinstance(tool.get("function"), dict):
        return tool
    rest = {key: value for key, value in tool.items() if key != "strict"}
    return rest | {"function": tool["function"] | {"strict": True}}


def _allowed_tools(tools: list[Json], choice: object) -> tuple[list[Json], object]:
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(listed)}}:
            allowed = set(map(_name, listed))
            if None in allowed or not allowed <= set(map(_name, tools)):
                raise RequestError("tool_choice allows a tool that is not in tools", "tool_choice")
            return [tool for tool in tools if _name(tool) in allowed], mode
    return tools, choice


def _name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None
