"""A worker's pooling models, over the public routes that Stoker shares with other servers."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from stoker.protocol.arrays import Floats
from stoker.protocol.errors import RequestError
from stoker.protocol.pooling import Pooled, PoolingRequest, PoolingTask, TokenLabels
from stoker.protocol.request import Prompt, TextPrompt
from stoker.protocol.tasks import TASKS
from stoker.protocol.worker_protocol import RELAYED_HEADER, WorkerStatus
from stoker.router.remotes.base import FIRST_RELEASE, too_new
from stoker.router.remotes.connection import NO_LIMIT, Connection, MissingRouteError, WorkerError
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
    "aggregation_strategy": ("aggregation_strategy", {"stoker"}),
    "ignore_labels": ("ignore_labels", {"stoker"}),
}
# The kinds of worker that have a task's route, where not all do. SGLang means something else by
# /classify and /v1/score, and vLLM's /pooling gives no spans.
_KINDS = {"score": {"stoker", "vllm"}, "classify": {"stoker", "vllm"}, "token_classify": {"stoker"}}


class PoolingRemote:
    def __init__(self, connection: Connection, kind: str | None, status: WorkerStatus) -> None:
        self._connection = connection
        self._kind = kind
        self._status = status

    def has_route(self, task: PoolingTask) -> bool:
        if task not in _KINDS:
            return True
        return self._kind in _KINDS[task] and self._status.version != FIRST_RELEASE

    def unsupported_param(self, request: PoolingRequest, model: str) -> str | None:
        """Names a parameter of the request that the worker would ignore or refuse."""
        if not self.has_route(request.task):
            return TASKS[request.task].route
        if request.task == "rerank" and self._sglang_base(model):  # it would use the base model
            return f"{TASKS[request.task].route} with an adapter"
        request = self._adapted(request, model)
        options = (_OPTIONS[field] for field in _changed(request))
        ignored = [name for name, kinds in options if self._kind not in kinds]
        return next(iter(ignored or too_new(request, self._status.version)), None)

    async def pool(self, request: PoolingRequest, model: str) -> Pooled:
        request, kind = self._adapted(request, model), self._kind
        body = {_OPTIONS[field][0]: getattr(request, field) for field in _changed(request)}
        base = self._sglang_base(model)
        body |= {"model": f"{base}:{model}" if base else model} | _inputs(request, kind)
        if kind == "vllm" and request.truncate_to is not None:
            body["truncation_side"] = request.truncation_side  # it has its own default
        if self._status.on_demand and request.keep_alive is not None:
            body["keep_alive"] = request.keep_alive
        path = TASKS[request.task].route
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
        return pooled._replace(worker=self._connection.url, load_seconds=reply.load_seconds)

    async def tokenize(self, model: str, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, TextPrompt):
            raise RequestError(f"the model {model!r} reads no messages; give a prompt", "messages")
        body = {"prompt": prompt.text, "add_special_tokens": prompt.add_special_tokens}
        return await self._connection.tokenize(body | {"model": model}, self._tokenizing_seconds)

    async def detokenize(self, model: str, token_ids: Sequence[int]) -> str:
        body = {"model": model, "tokens": token_ids}
        seconds = self._tokenizing_seconds
        return (await self._connection.fetch_json("/detokenize", _Text, body, seconds)).prompt

    @property
    def _tokenizing_seconds(self) -> float | None:
        """The worker may have to load the model first."""
        return NO_LIMIT if self._status.on_demand else None

    def _sglang_base(self, model: str) -> str | None:
        """Of an adapter there. SGLang lists its name, but would answer to that with the base."""
        parents = {card.name: card.parent for card in self._status.cards}
        return parents[model] if self._kind == "sglang" else None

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
            request,
            model=model,
            inputs_name=None,  # the worker's route has the task's own name for them
            max_tokens_per_doc=per_doc,
            auto_truncate=auto_truncate,
        )


class _Text(msgspec.Struct):
    prompt: str


class _LabelledInput(TokenLabels):
    data: list[list[float]]


class _Labelled(msgspec.Struct):
    data: list[_LabelledInput]
    usage: dict[str, int]


def _inputs(request: PoolingRequest, kind: str | None) -> dict[str, Any]:
    if request.task == "score":
        return {"text_1": request.query, "text_2": request.inputs}  # every vLLM knows these names
    body: dict[str, Any] = {request.param: request.inputs}
    if request.task == "rerank":
        body["query"] = request.query
        if kind == "stoker":
            body["return_documents"] = False
    elif request.task == "embed" and kind in ("stoker", "vllm"):
        body["encoding_format"] = "base64"
    return body


def _changed(request: PoolingRequest) -> list[str]:
    return [each for each in _OPTIONS if getattr(request, each) != getattr(PoolingRequest, each)]


def _read(data: bytes, request: PoolingRequest) -> Pooled:
    if request.task == "token_classify":
        return _read_token_labels(data, request)
    answer, labels = msgspec.json.decode(data), {}
    if isinstance(answer, list):  # SGLang's ranking
        rows = {each["index"]: [each["score"]] for each in answer}
        num_tokens = sum((each.get("meta_info") or {}).get("prompt_tokens", 0) for each in answer)
    else:
        if request.task == "embed":
            rows = {each["index"]: _vector(each["embedding"]) for each in answer["data"]}
        elif request.task == "classify":
            rows = {each["index"]: each["probs"] for each in answer["data"]}
            labels = {each["index"]: each["label"] for each in answer["data"]}
        elif request.task == "score":
            rows = {each["index"]: [each["score"]] for each in answer["data"]}
        else:
            rows = {each["index"]: [each["relevance_score"]] for each in answer["results"]}
        usage = answer.get("usage") or {}
        num_tokens = usage.get("prompt_tokens") or usage.get("total_tokens") or 0
    indices = range(len(request.inputs))
    values = _numbers([rows[index] for index in indices])
    named = [labels[index] for index in indices] if request.task == "classify" else []
    return Pooled(request.model or "", values, int(num_tokens), labels=named)


def _read_token_labels(data: bytes, request: PoolingRequest) -> Pooled:
    answer = msgspec.json.decode(data, type=_Labelled)
    if len(answer.data) != len(request.inputs):
        raise ValueError("it has the wrong number of results")
    values = _numbers([row for each in answer.data for row in each.data])
    num_tokens = answer.usage["prompt_tokens"]
    return Pooled(request.model or "", values, num_tokens, token_labels=answer.data)


def _numbers(rows: list[Any]) -> Floats:
    values = np.array(rows, np.float32)
    if values.ndim != 2 or not values.size or not np.isfinite(values).all():
        raise ValueError("it holds something other than numbers")
    return values


def _vector(given: Any) -> Any:
    return np.frombuffer(base64.b64decode(given), "<f4") if isinstance(given, str) else given
