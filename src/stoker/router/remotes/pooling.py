"""A worker's embedders and rerankers, over the public routes that every kind of worker has."""

import base64
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from stoker.protocol.errors import RequestError
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.protocol.request import Prompt, TextPrompt
from stoker.protocol.worker_protocol import RELAYED_HEADER
from stoker.router.remotes.connection import Connection, WorkerError
from stoker.utils.lanes import off_loop_if_large

_BYTES_PER_VALUE = 5  # of an answer, in base64
# By the request's field: the API's name for it, and the kinds of worker that act on it.
_OPTIONS = {
    "dimensions": ("dimensions", {"stoker", "vllm", "sglang", "openai"}),
    "truncate_to": ("truncate_prompt_tokens", {"stoker", "vllm"}),
    "truncation_side": ("truncation_side", {"stoker", "vllm"}),
    "add_special_tokens": ("add_special_tokens", {"stoker", "vllm"}),
    "use_activation": ("use_activation", {"stoker", "vllm"}),
    "prompt_name": ("prompt_name", {"stoker"}),
    "max_tokens_per_doc": ("max_tokens_per_doc", {"stoker"}),
}


def refusal(request: PoolingRequest, kind: str | None) -> str | None:
    """Names a parameter of the request that such a worker would ignore."""
    ignored = (_OPTIONS[field] for field in _changed(request))
    return next((name for name, kinds in ignored if kind not in kinds), None)


class PoolingRemote:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.num_requests = 0  # in flight
        self.size = 0  # of their inputs, in characters or tokens
        self.last_turn = 0  # when it was last chosen, in the router's count of requests

    async def pool(self, request: PoolingRequest, kind: str | None) -> Pooled:
        if kind == "stoker" and not request.auto_truncate:
            try:
                return await self._pool(request, kind, auto_truncate=False)
            except RequestError as error:
                if error.param != "auto_truncate":  # a worker that lacks it never cuts unasked
                    raise
        return await self._pool(request, kind)

    async def _pool(self, request: PoolingRequest, kind: str | None, **body: Any) -> Pooled:
        body |= {_OPTIONS[field][0]: getattr(request, field) for field in _changed(request)}
        body |= {"model": request.model, request.param: request.inputs}
        if request.query is not None:
            body["query"] = request.query
            if kind == "stoker":
                body["return_documents"] = False
        elif kind in ("stoker", "vllm"):
            body["encoding_format"] = "base64"
        if kind == "vllm" and request.truncate_to is not None:
            body["truncation_side"] = request.truncation_side  # it has its own default
        path = "/v1/embeddings" if request.query is None else "/v1/rerank"
        size = request.size
        self.num_requests += 1
        self.size += size
        try:
            data = await off_loop_if_large(size, lambda: msgspec.json.encode(body))
            async with self._connection.open(path, data, {RELAYED_HEADER: "1"}) as reply:
                answer = b"".join([chunk async for chunk in reply.chunks])
        finally:
            self.num_requests -= 1
            self.size -= size
        try:
            pooled = await off_loop_if_large(
                len(answer) // _BYTES_PER_VALUE, lambda: _read(answer, request)
            )
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise WorkerError(f"its answer at {path} cannot be read: {error!r}") from None
        if request.dimensions not in (None, pooled.values.shape[1]):
            raise RequestError("this model's workers do not support dimensions", "dimensions")
        return pooled

    async def tokenize(self, model: str, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, TextPrompt):
            raise RequestError(f"the model {model!r} reads no messages; give a prompt", "messages")
        body = {"prompt": prompt.text, "add_special_tokens": prompt.add_special_tokens}
        return await self._connection.tokenize(body | {"model": model})

    async def detokenize(self, model: str, token_ids: Sequence[int]) -> str:
        body = {"model": model, "tokens": token_ids}
        return (await self._connection.fetch_json("/detokenize", _Text, body)).prompt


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
