"""The bodies of /api/chat and /api/generate, and their translation to `GenerationRequest`."""

import re
from typing import Any, ClassVar

from pydantic import Field, SkipValidation

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.keep_alive import parse_keep_alive
from stoker.protocol.request import ChatPrompt, GenerationRequest, Prompt
from stoker.protocol.sampling_params import SamplingParams
from stoker.server.conversations import effort_kwargs, tool_use
from stoker.server.ollama.messages import MESSAGE, chat_messages, content
from stoker.server.ollama.options import Options
from stoker.server.openai import fields
from stoker.server.openai.request import LogprobCount, TokenIds, completion_prompt, stated_presets
from stoker.server.validation import Body, Objects
from stoker.text.adaptation.reasoning_effort import EFFORTS

_BARE_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")  # editors send it in place of `raw`


class OllamaBody(Body):
    """A request that runs a model."""

    model: str | None = None
    keep_alive: SkipValidation[float | str | None] = None

    @property
    def keep_alive_seconds(self) -> float | None:
        return None if self.keep_alive == "" else parse_keep_alive(self.keep_alive)

    @property
    def is_empty(self) -> bool:
        """Such a request only loads its model, or unloads it."""
        raise NotImplementedError


class OllamaGenerationBody(OllamaBody):
    # A full context ends the answer, and done_reason says so.
    ignored: ClassVar = Body.ignored | {"shift"}
    accepted_when_off: ClassVar = {"_debug_render_only": False, "template": ""}
    advice: ClassVar = dict.fromkeys(Options.model_fields, "give it in options") | {
        "max_tokens": "use options.num_predict",
        "_debug_render_only": "use /tokenize",
    }

    stream: bool = True
    options: Options = Options()
    format: SkipValidation[str | dict[str, Any]] = ""
    think: SkipValidation[bool | str | None] = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    truncate: bool = False
    cache_salt: str | None = None
    priority: int = 0

    @property
    def asks_to_think(self) -> bool:
        return bool(self._thinking().get("enable_thinking"))

    def to_request(self) -> GenerationRequest:
        """Even a full response is made from a stream, to time the first token."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        prompt = self._prompt()
        params = SamplingParams(
            **self.options.to_settings(),
            logprobs=self.top_logprobs if self.logprobs else None,
            structured_outputs=self._structure(),
        )
        return GenerationRequest(
            [prompt],
            params,
            self.model,
            self.cache_salt,
            tool_use=tool_use("auto", bool(getattr(prompt, "tools", None)), is_parallel=True),
            priority=self.priority,
            keep_alive=self.keep_alive_seconds,
            presets=stated_presets(self.options, self.options.repeat_last_n),
        )

    def _prompt(self) -> Prompt:
        raise NotImplementedError

    def _structure(self) -> Json | None:
        if isinstance(self.format, dict):
            return {"json": self.format}
        if self.format not in ("", "json"):
            raise RequestError('format must be "json", or a JSON schema as an object', "format")
        return {"json_object": True} if self.format else None

    def _thinking(self) -> Json:
        if isinstance(self.think, bool):
            return {"enable_thinking": self.think}
        if self.think is not None and self.think not in EFFORTS:
            raise RequestError(f"think must be true, false or one of {', '.join(EFFORTS)}", "think")
        return effort_kwargs(self.think)


class OllamaChatBody(OllamaGenerationBody):
    nested: ClassVar = {"messages": MESSAGE, "tools": fields.NESTED["tools"]}
    accepted_when_off: ClassVar = OllamaGenerationBody.accepted_when_off | {
        "tool_choice": "auto",
        "raw": False,
        "images": [],
    }

    messages: Objects = Field(default=[])
    tools: Objects = Field(default=[])
    truncate: bool = True  # Ollama's clients send a whole history, and most have no such setting

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def _prompt(self) -> Prompt:
        messages = chat_messages(self.messages)
        if messages[1:] and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()  # a chat window's place for the answer
        last = messages[-1] if messages else {}
        is_prefilled = last.get("role") == "assistant" and "tool_calls" not in last
        return ChatPrompt(
            messages,
            # Go's clients leave the type blank.
            tools=[tool | {"type": tool.get("type") or "function"} for tool in self.tools] or None,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            template_kwargs=self._thinking(),
        )


class OllamaGenerateBody(OllamaGenerationBody):
    accepted_when_off: ClassVar = {"_debug_render_only": False, "tools": []}

    prompt: str = ""
    system: str = ""
    images: SkipValidation[list[str]] = Field(default=[])
    suffix: str = ""
    raw: bool = False
    template: str = ""
    context: TokenIds = Field(default=[])

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def returns_context(self) -> bool:
        """Tokens cannot carry an image, and no turn follows what was not a conversation."""
        return not (self.raw or self.template or self.suffix or self.images)

    def _prompt(self) -> Prompt:
        if self.template and not _BARE_TEMPLATE.fullmatch(self.template):
            raise RequestError(
                "Stoker does not run Go templates, so template can only be {{ .Prompt }}; send the "
                "whole prompt with raw, or start the server with --chat-template",
                "template",
            )
        for name in ("suffix", "raw", "template"):
            if getattr(self, name):
                self._refuse_beside(name, "system", "context", "images", "think")
                return completion_prompt(self.prompt, self.suffix, add_special_tokens=True)
        thinking = self._thinking()
        if self.context:  # the prompt will be tokens, in whose answer no reasoning is looked for
            self._refuse_beside("context", "images", "think")
            thinking["enable_thinking"] = False
        system = [{"role": "system", "content": self.system}] if self.system else []
        user = {"role": "user", "content": content(self.prompt, self.images, "images")}
        return ChatPrompt([*system, user], template_kwargs=thinking)

    def _refuse_beside(self, name: str, *others: str) -> None:
        for other in others:
            if self.asks_to_think if other == "think" else getattr(self, other):
                raise RequestError(f"{name} cannot be combined with {other}; use /api/chat", other)
