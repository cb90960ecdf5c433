"""The requests and responses of embeddings and reranking, with OpenAI's and vLLM's field names."""

import base64
import time
import uuid
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from stoker.protocol.arrays import Floats
from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.keep_alive import parse_keep_alive
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.server.validation import Body


class PoolingBody(Body):
    # vLLM's older spellings.
    aliases: ClassVar = {"normalize": "use_activation", "activation": "use_activation"}

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    auto_truncate: bool = True
    use_activation: bool = True
    prompt_name: str | None = None
    keep_alive: float | str | None = None

    def _request(self, **own: Any) -> PoolingRequest:
        return PoolingRequest(
            model=self.model,
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            auto_truncate=self.auto_truncate,
            use_activation=self.use_activation,
            prompt_name=self.prompt_name,
            keep_alive=parse_keep_alive(self.keep_alive),
            **own,
        )


class EmbeddingBody(PoolingBody):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: bool = True
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"

    def to_request(self) -> PoolingRequest:
        return self._request(
            inputs=embedding_inputs(self.input, "input"),
            dimensions=self.dimensions,
            add_special_tokens=self.add_special_tokens,
        )

    def to_response(self, pooled: Pooled) -> Json:
        is_float = self.encoding_format == "float"
        data = [
            {
                "index": index,
                "object": "embedding",
                "embedding": row.tolist() if is_float else base64.b64encode(row.tobytes()).decode(),
            }
            for index, row in enumerate(pooled.values.astype("<f4", copy=False))
        ]
        header = {"id": f"embd-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
        return {**header, "data": data, **model_and_usage(pooled)}


class RerankBody(PoolingBody):
    accepted_when_off: ClassVar = Body.accepted_when_off | {"rank_fields": ["text"]}
    advice: ClassVar = {"max_chunks_per_doc": "send max_tokens_per_doc, which cuts a document"}

    query: str
    documents: Any
    instruction: str | None = None
    top_n: Annotated[int, Field(ge=0)] = 0  # 0: all
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=0)] = 0  # 0: no limit

    def to_request(self) -> PoolingRequest:
        request = self._request(
            inputs=self._texts(),
            query=self.query,
            instruction=self.instruction or None,
            max_tokens_per_doc=self.max_tokens_per_doc or None,
        )
        # Cohere's clients ask for thousands of tokens, and mean "cut what does not fit".
        is_cut = request.max_tokens_per_doc and request.truncate_to is None
        return replace(request, truncate_to=-1) if is_cut else request

    def to_response(self, pooled: Pooled) -> Json:
        scores, texts = pooled.values[:, 0], self._texts()
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in np.argsort(-scores, kind="stable")[: self.top_n or None].tolist()
        ]
        return {"id": f"rerank-{uuid.uuid4().hex}", "results": results, **model_and_usage(pooled)}

    def _texts(self) -> list[Any]:
        given = self.documents if isinstance(self.documents, list) else [self.documents]
        return [_text(*each) for each in enumerate(given)]


def model_and_usage(pooled: Pooled) -> Json:
    usage = {"prompt_tokens": pooled.num_tokens, "total_tokens": pooled.num_tokens}
    return {"model": pooled.model, "usage": usage}


def unit_vectors(rows: Floats) -> Floats:
    """For APIs that normalise, whether or not the model does."""
    lengths: Floats = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return rows / lengths


def embedding_inputs(given: object, param: str) -> list[Any]:
    inputs = given if isinstance(given, list) else [given]
    kinds = set(map(type, inputs))
    if kinds == {int} and inputs is given:
        return [inputs]
    if kinds not in (set(), {str}, {list}):
        raise RequestError(
            f"{param} must be a string, a list of token ids, or a list of either kind", param
        )
    return inputs


def _text(index: int, document: object) -> str:
    is_wrapped = isinstance(document, dict) and document.keys() == {"text"}
    text = document["text"] if isinstance(document, dict) and is_wrapped else document
    if not isinstance(text, str):
        raise RequestError(
            f"documents[{index}] must be a string, or an object with only a text", "documents"
        )
    return text
