"""A worker's embedders and rerankers, over the public routes that every kind of worker has."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from stoker.protocol.errors import RequestError
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.protocol.request import Prompt, TextPrompt
from stoker.protocol.worker_protocol import RELAYED_HEADER, WorkerStatus
from stoker.router.remotes.base import too_new
from stoker.router.remotes.connection import Connection, MissingRouteError, WorkerError
from stoker.utils.lanes import off_loop_if_large

_BYTES_PER_VALUE = 5  # of an answer, in base64
# By the request's field: the API's name for it, and the kinds of worker that act on it.
_OPTIONS = {
    "dimensions": ("dimensions", {"stoker", "vllm", "sglang", "openai"}),
    "truncate_to": ("truncate_prompt_tokens", {"stoker", "vllm"}),
    "truncation_side": ("truncation_side", {"stoker", "vllm"}),
    "add_special_tokens": ("add_special_tokens", {"stoker", "vllm"}),
    "use_activation": ("use_activation", {"stoker", "vllm"}),
    "instruction": ("instruction", {"stoker", "vllm"}),
    "prompt_name": ("prompt_name", {"stoker"}),
    "max_tokens_per_doc": ("max_tokens_per_doc", {"stoker"}),
    "auto_truncate": ("auto_truncate", {"stoker"}),
}


class PoolingRemote:
    def __init__(self, connection: Connection, kind: str | None, status: WorkerStatus) -> None:
        self._connection = connection
        self._kind = kind
        self._status = status

    def unsupported_param(self, request: PoolingRequest, model: str) -> str | None:
        """Names a parameter of the request that the worker would ignore or refuse."""
        request = self._adapted(request, model)
        options = (_OPTIONS[field] for field in _changed(request))
        ignored = [name for name, kinds in options if self._kind not in kinds]
        return next(iter(ignored or too_new(request, self._status.version)), None)

    async def pool(self, request: PoolingRequest, model: str) -> Pooled:
        request, kind = self._adapted(request, model), self._kind
        body = {_OPTIONS[field][0]: getattr(request, field) for field in _changed(request)}
        body |= {"model": model, request.param: request.inputs}
        if request.query is not None:
            body["query"] = request.query
            if kind == "stoker":
                body["return_documents"] = False
        elif kind in ("stoker", "vllm"):
            body["encoding_format"] = "base64"
        if kind == "vllm" and request.truncate_to is not None:
            body["truncation_side"] = request.truncation_side  # it has its own default
        path = "/v1/embeddings" if request.query is None else "/v1/rerank"
        data = await off_loop_if_large(request.size, lambda: msgspec.json.encode(body))
        try:
            async with self._connection.open(path, data, {RELAYED_HEADER: "1"}) as reply:
                answer = b"".join([chunk async for chunk in reply.chunks])
        except MissingRouteError:
            if kind == "stoker":
                raise
            # Other servers list their models, but not what they are for.
            raise RequestError(f"the model {model!r} does not {request.task}", "model") from None
        try:
            pooled = await off_loop_if_large(
                len(answer) // _BYTES_PER_VALUE, lambda: _read(answer, request)
            )
        except (msgspec.DecodeError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise WorkerError(f"its answer at {path} cannot be read: {error!r}") from None
        if request.dimensions not in (None, pooled.values.shape[1]):
            raise RequestError("this model's workers do not support dimensions", "dimensions")
        return pooled._replace(worker=self._connection.url)

    async def tokenize(self, model: str, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, TextPrompt):
            raise RequestError(f"the model {model!r} reads no messages; give a prompt", "messages")
        body = {"prompt": prompt.text, "add_special_tokens": prompt.add_special_tokens}
        return await self._connection.tokenize(body | {"model": model})

    async def detokenize(self, model: str, token_ids: Sequence[int]) -> str:
        body = {"model": model, "tokens": token_ids}
        return (await self._connection.fetch_json("/detokenize", _Text, body)).prompt

    def _adapted(self, request: PoolingRequest, model: str) -> PoolingRequest:
        """Leaves out the parameters that would change nothing here, since few workers know them."""
        limit = {card.name: card.max_model_len for card in self._status.cards}[model]
        per_doc = request.max_tokens_per_doc
        if per_doc is not None and limit is not None and per_doc >= limit:
            per_doc = None
        # A worker that does not know auto_truncate never truncates unasked.
        is_known = self._kind == "stoker" and "auto_truncate" not in too_new(
            request, self._status.version
        )
        auto_truncate = request.auto_truncate or not is_known
        return replace(
            request, model=model, max_tokens_per_doc=per_doc, auto_truncate=auto_truncate
        )


class _Text(msgspec.Struct):
    prompt: str


def _changed(request: PoolingRequest) -> list[str]:
    return [each for each in _OPTIONS if getattr(request, each) != getattr(PoolingRequest, each)]


def _read(data: bytes, request: PoolingRequest) -> Pooled:
    answer = msgspec.json.decode(data)
    if isinstance(answer, list):  # SGLang's ranking
        rows = {each["index"]: [each["score"]] for each in answer}
        num_tokens = sum((each.get("meta_info") or {}).get("prompt_tokens", 0) for each in answer)
    else:
        if request.query is None:
            rows = {each["index"]: _vector(each["embedding"]) for each in answer["data"]}
        else:
            rows = {each["index"]: [each["relevance_score"]] for each in answer["results"]}
        usage = answer.get("usage") or {}
        num_tokens = usage.get("prompt_tokens") or usage.get("total_tokens") or 0
    values = np.array([rows[index] for index in range(len(request.inputs))], np.float32)
    if values.ndim != 2 or not values.size or not np.isfinite(values).all():
        raise ValueError("it holds something other than numbers")
    return Pooled(request.model or "", values, int(num_tokens))


def _vector(given: Any) -> Any:
    return np.frombuffer(base64.b64decode(given), "<f4") if isinstance(given, str) else given
