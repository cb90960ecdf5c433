"""The request, as a conversation."""

from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec
from pydantic import Field, SkipValidation

from stoker.protocol.client_json import MAX_BODY_BYTES, Json
from stoker.protocol.errors import RequestError, TooLargeError
from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.server import conversations as shared
from stoker.server.bodies import ConversationBody, Objects
from stoker.server.conversations import objects, string
from stoker.server.openai.responses_api.fields import NESTED
from stoker.server.openai.responses_api.items import to_messages
from stoker.server.openai.responses_api.store import ResponseStore
from stoker.server.openai.responses_api.tools import Toolbox


class Turn(NamedTuple):
    request: GenerationRequest
    items: list[Json]  # the whole conversation, with what was recalled from the store
    toolbox: Toolbox


class ResponsesBody(ConversationBody):
    nested: ClassVar = NESTED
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
        """For a reader that has no store, such as the endpoint picker."""
        return self.to_turn(ResponseStore()).request

    def to_turn(self, store: ResponseStore) -> Turn:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("for logprobs, use /v1/chat/completions", "include")
        items = self._items(store)
        toolbox = Toolbox()
        toolbox.add(self.tools, "tools")
        messages = to_messages(self.instructions, items, toolbox)
        if not messages:
            raise RequestError("input must not be empty", "input")
        use = toolbox.choose(self.tool_choice, self.parallel_tool_calls)
        prompt = ChatPrompt(
            messages,
            tools=list(toolbox.functions.values()) or None,
            template_kwargs=shared.effort_kwargs(self.reasoning.get("effort"))
            | self.chat_template_kwargs,
        )
        request = self._conversation(
            prompt,
            use,
            max_tokens=self.max_output_tokens,
            structured_outputs=shared.structure(self.text.get("format"), "text.format"),
        )
        return Turn(request, [item for item, _ in items], toolbox)

    def _items(self, store: ResponseStore) -> list[tuple[Json, str]]:
        """The whole conversation, each item with its place in the request."""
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
