"""Scoring requests. Callers often send a whole generation request, so the rest is ignored."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, SkipValidation

from stoker.protocol.errors import RequestError
from stoker.protocol.request import MAX_SALT_LENGTH
from stoker.router.scoring.scorer import ScoreRequest
from stoker.server.openai.request import completion_prompt
from stoker.server.openai.template_fields import TemplateFields
from stoker.server.validation import Body, Objects


class _ScoreBody(Body):
    model_config = ConfigDict(extra="ignore")

    model: str | None = None
    pod_identifiers: list[str] = Field(default_factory=list)
    cache_salt: Annotated[str, Field(min_length=1, max_length=MAX_SALT_LENGTH)] | None = None


class CompletionScoreBody(_ScoreBody):
    prompt: SkipValidation[str | list[int]]
    suffix: str = ""
    add_special_tokens: bool = True

    def to_request(self) -> ScoreRequest:
        given: Any = self.prompt
        if not isinstance(given, str | list) or not (given or self.suffix):
            raise RequestError("prompt must be a string or token ids, and not empty", "prompt")
        prompt = completion_prompt(given, self.suffix, self.add_special_tokens)
        return ScoreRequest(prompt, self.model, self.pod_identifiers, self.cache_salt)


class ChatScoreBody(TemplateFields, _ScoreBody):
    """llm-d's render request."""

    model_config = ConfigDict(extra="ignore")

    messages: Objects
    chat_template: str = ""
    add_special_tokens: bool = False

    def to_request(self) -> ScoreRequest:
        prompt = self.chat_prompt(self.messages, self.add_special_tokens)
        template = self.chat_template or None
        return ScoreRequest(prompt, self.model, self.pod_identifiers, self.cache_salt, template)
