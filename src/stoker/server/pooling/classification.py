"""The requests and responses of vLLM's /classify, /score and /pooling."""

import time
import uuid
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.pooling import AggregationStrategy, Pooled, PoolingRequest
from stoker.server.pooling.schemas import PoolingBody, embedding_inputs, model_and_usage
from stoker.server.validation import Body

_WHEN_OFF = Body.accepted_when_off | {"padding": "do_not_pad"}


class _InputBody(PoolingBody):
    accepted_when_off: ClassVar = _WHEN_OFF
    advice: ClassVar = {"messages": "apply the chat template yourself, and send its text as input"}

    input: Any
    add_special_tokens: bool = True

    def _request(self, **own: Any) -> PoolingRequest:
        inputs = embedding_inputs(self.input, "input")
        return super()._request(inputs=inputs, add_special_tokens=self.add_special_tokens, **own)


class ClassifyBody(_InputBody):
    def to_request(self) -> PoolingRequest:
        return self._request(task="classify")

    def to_response(self, pooled: Pooled) -> Json:
        rows = zip(pooled.labels, pooled.values.tolist(), strict=True)
        data = [{"label": label, "probs": row, "num_classes": len(row)} for label, row in rows]
        return _listed("classify", data, pooled)


class TokenClassifyBody(_InputBody):
    accepted_when_off: ClassVar = _WHEN_OFF | {
        "encoding_format": "float",
        "embed_dtype": "float32",
        "endianness": "native",
    }

    task: Literal["token_classify"] = "token_classify"
    aggregation_strategy: AggregationStrategy = "none"
    ignore_labels: list[str] = Field(["O"], fail_fast=True)

    def to_request(self) -> PoolingRequest:
        return self._request(
            task=self.task,
            aggregation_strategy=self.aggregation_strategy,
            ignore_labels=tuple(self.ignore_labels),
        )

    def to_response(self, pooled: Pooled) -> Json:
        data: list[Json] = []
        end = 0
        for each in pooled.token_labels:
            start, end = end, end + len(each.tokens)
            own = {"tokens": each.tokens, "entities": each.entities}
            data.append({"object": "pooling", "data": pooled.values[start:end].tolist(), **own})
        return _listed("pool", data, pooled)


class ScoreBody(PoolingBody):
    aliases: ClassVar = (
        PoolingBody.aliases
        | dict.fromkeys(("text_1", "data_1"), "queries")
        | dict.fromkeys(("text_2", "data_2", "items"), "documents")
    )
    accepted_when_off: ClassVar = _WHEN_OFF | {"max_tokens_per_query": 0}

    queries: Any
    documents: Any
    instruction: str | None = None
    add_special_tokens: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=0)] = 0  # 0: no limit

    def to_request(self) -> PoolingRequest:
        queries = _texts(self.queries, "queries")
        request = self._request(
            task="score",
            inputs=_texts(self.documents, "documents"),
            query=queries[0] if len(queries) == 1 else queries,
            instruction=self.instruction or None,
            add_special_tokens=self.add_special_tokens,
            max_tokens_per_doc=self.max_tokens_per_doc or None,
        )
        is_cut = request.max_tokens_per_doc and request.truncate_to is None  # as when reranking
        return replace(request, truncate_to=-1) if is_cut else request

    def to_response(self, pooled: Pooled) -> Json:
        data = [{"object": "score", "score": score} for score in pooled.values[:, 0].tolist()]
        return _listed("score", data, pooled)


def _texts(given: object, param: str) -> list[str]:
    texts: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(each, str) for each in texts):
        raise RequestError(f"{param} must be a string or a list of strings", param)
    return texts


def _listed(kind: str, data: list[Json], pooled: Pooled) -> Json:
    header = {"id": f"{kind}-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
    numbered = [{"index": index, **each} for index, each in enumerate(data)]
    return {**header, "data": numbered, **model_and_usage(pooled)}
