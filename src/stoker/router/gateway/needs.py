"""What an HTTP request needs of a worker. The worker has the last word on what is wrong with it."""

import codecs
import re
from contextlib import suppress
from typing import Any, Literal, TypeVar

import pydantic

from stoker.protocol.client_json import parse_client_json
from stoker.protocol.errors import RequestError
from stoker.router.gateway.picking import Need
from stoker.server.anthropic.request import MessagesBody
from stoker.server.bodies import Body
from stoker.server.fields import unsupported_fields
from stoker.server.llama_cpp.request import InfillBody, NativeBody, NativeCompletionBody
from stoker.server.openai.responses_api.request import ResponsesBody
from stoker.server.openai.schemas import ChatBody, CompletionBody
from stoker.server.pooling.schemas import EmbeddingBody, RerankBody
from stoker.tensor.kserve.service import MODEL_PATH

T = TypeVar("T", bound=Body)

_GENERATING: dict[
    str, type[CompletionBody | ChatBody | ResponsesBody | MessagesBody | NativeBody]
] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/infill": InfillBody,
    "/completion": NativeCompletionBody,
}
_POOLING: dict[str, Literal["embed", "rerank"]] = {
    "/v1/embeddings": "embed",
    "/embed": "embed",
    "/v1/rerank": "rerank",
    "/v2/rerank": "rerank",
    "/rerank": "rerank",
}
_NAMING_A_MODEL = {"/tokenize", "/detokenize", "/v1/messages/count_tokens"}
_INFER = re.compile(f"{MODEL_PATH}/infer")
_ABOUT_A_MODEL = re.compile(f"{MODEL_PATH}(?:/ready|/config|/stats)?")


def depends_on_body(method: str, path: str) -> bool:
    return method == "POST" and (path in _GENERATING or path in _POOLING or path in _NAMING_A_MODEL)


def need_of(method: str, path: str, body: bytes) -> Need:
    if not depends_on_body(method, path):
        if method == "POST" and (found := _INFER.fullmatch(path)):
            return Need("tensor", found["name"], found["version"] or "")
        if found := _ABOUT_A_MODEL.fullmatch(path):
            return Need("other", found["name"], found["version"] or "")
        return Need("other", path.partition("/v1/models/")[2] or None)

    fields = _fields(body)
    model = name if isinstance(name := fields.get("model"), str) and name else None
    if kind := _GENERATING.get(path):
        with suppress(RequestError, pydantic.ValidationError):
            return Need("generate", model, request=_validated(kind, fields).to_request())
        return Need("generate", model)
    if task := _POOLING.get(path):
        pooling: type[EmbeddingBody | RerankBody] = EmbeddingBody if task == "embed" else RerankBody
        with suppress(RequestError, pydantic.ValidationError):
            return Need(task, model, size=_validated(pooling, fields).to_request().size)
        return Need(task, model, size=len(body))
    return Need("other", model)


def _fields(body: bytes) -> dict[str, Any]:
    try:
        parsed = parse_client_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _validated(kind: type[T], fields: dict[str, Any]) -> T:
    """Another server may know parameters that Stoker refuses. The prompt is still worth reading."""
    with unsupported_fields("skip"):
        try:
            return kind.model_validate(fields)
        except pydantic.ValidationError as error:
            refused = {problem["loc"][0] for problem in error.errors() if problem["loc"]}
            rest = {k: v for k, v in fields.items() if kind.aliases.get(k, k) not in refused}
            return kind.model_validate(rest)
