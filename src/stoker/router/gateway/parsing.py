"""Reads the model and the prompt from an HTTP request. Refusing a bad one is left to the worker."""

import codecs
import re
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec
import pydantic

from stoker.protocol.client_json import parse_client_json
from stoker.protocol.errors import RequestError
from stoker.protocol.pooling import PoolingTask
from stoker.protocol.request import GenerationRequest
from stoker.protocol.tasks import RequestTask
from stoker.server.anthropic.request import MessagesBody
from stoker.server.llama_cpp.request import InfillBody, LlamaCppBody, NativeCompletionBody
from stoker.server.ollama.request import OllamaChatBody, OllamaGenerateBody, OllamaGenerationBody
from stoker.server.openai.request import ChatBody, CompletionBody
from stoker.server.openai.responses_api.request import ResponsesBody
from stoker.server.pooling.classification import ClassifyBody, ScoreBody, TokenClassifyBody
from stoker.server.pooling.schemas import EmbeddingBody, RerankBody
from stoker.server.validation import Body, unsupported_fields
from stoker.tensor import MODEL_PATH

T = TypeVar("T", bound=Body)

_GENERATION_BODIES: dict[
    str,
    type[CompletionBody | ChatBody | ResponsesBody | MessagesBody]
    | type[LlamaCppBody | OllamaGenerationBody],
] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/infill": InfillBody,
    "/completion": NativeCompletionBody,
    "/api/chat": OllamaChatBody,
    "/api/generate": OllamaGenerateBody,
}
_POOLING: dict[str, PoolingTask] = {
    "/v1/embeddings": "embed",
    "/embed": "embed",
    "/api/embed": "embed",
    "/api/embeddings": "embed",
    "/v1/rerank": "rerank",
    "/v2/rerank": "rerank",
    "/rerank": "rerank",
    "/score": "score",
    "/v1/score": "score",
    "/classify": "classify",
    "/pooling": "token_classify",
}
_POOLING_BODIES: dict[
    PoolingTask, type[EmbeddingBody | RerankBody | ScoreBody | ClassifyBody | TokenClassifyBody]
] = {
    "embed": EmbeddingBody,
    "rerank": RerankBody,
    "score": ScoreBody,
    "classify": ClassifyBody,
    "token_classify": TokenClassifyBody,
}
_NAMING_A_MODEL = {"/tokenize", "/detokenize", "/v1/messages/count_tokens", "/api/show"}
_INFER = re.compile(f"{MODEL_PATH}/(?:infer|generate|generate_stream)")
_ABOUT_A_MODEL = re.compile(f"{MODEL_PATH}(?:/ready|/config|/stats)?")


class ParsedRequest(msgspec.Struct, frozen=True):
    """What the picker could read from an HTTP request."""

    kind: RequestTask | Literal["tensor", "other"]
    model: str | None = None
    version: str = ""  # of a tensor model
    request: GenerationRequest | None = None
    size: int = 0  # of the inputs to a pooling model, in characters or tokens
    is_ollama: bool = False  # so `model` may differ from the served name in its case and its tag


def depends_on_body(method: str, path: str) -> bool:
    return method == "POST" and (
        path in _GENERATION_BODIES or path in _POOLING or path in _NAMING_A_MODEL
    )


def parse_request(method: str, path: str, body: bytes) -> ParsedRequest:
    if not depends_on_body(method, path):
        if method == "POST" and (found := _INFER.fullmatch(path)):
            return ParsedRequest("tensor", found["name"], found["version"] or "")
        if found := _ABOUT_A_MODEL.fullmatch(path):
            return ParsedRequest("other", found["name"], found["version"] or "")
        return ParsedRequest("other", path.partition("/v1/models/")[2] or None)

    parsed = _parse_body(path, body)
    return msgspec.structs.replace(parsed, is_ollama=path.startswith("/api/"))


def _parse_body(path: str, body: bytes) -> ParsedRequest:
    fields = _fields(body)
    model = name if isinstance(name := fields.get("model"), str) and name else None
    if schema := _GENERATION_BODIES.get(path):
        with suppress(RequestError, pydantic.ValidationError):
            return ParsedRequest("generate", model, request=_validated(schema, fields).to_request())
        return ParsedRequest("generate", model)
    if task := _POOLING.get(path):
        size = len(body)
        with suppress(RequestError, pydantic.ValidationError):
            size = _validated(_POOLING_BODIES[task], fields).to_request().size
        return ParsedRequest(task, model, size=size)
    return ParsedRequest("other", model)


def _fields(body: bytes) -> dict[str, Any]:
    try:
        parsed = parse_client_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _validated(schema: type[T], fields: dict[str, Any]) -> T:
    """Another server may know parameters that Stoker refuses. The prompt is still worth reading."""
    with unsupported_fields("skip"):
        try:
            return schema.model_validate(fields)
        except pydantic.ValidationError as error:
            refused = {problem["loc"][0] for problem in error.errors() if problem["loc"]}
            rest = {k: v for k, v in fields.items() if schema.aliases.get(k, k) not in refused}
            return schema.model_validate(rest)
