"""The requests, responses and errors of Hugging Face's Text Embeddings Inference (TEI)."""

from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from starlette.responses import Response

from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.server.errors import retry_headers, status_and_message
from stoker.server.http_responses import json_response
from stoker.server.pooling.schemas import embedding_inputs, unit_vectors
from stoker.server.validation import Body

_ERROR_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy"}


class _TeiBody(Body):
    model: str | None = None  # TEI serves only one
    truncate: bool | None = None  # None: as the server was started
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"
    prompt_name: str | None = None

    def _request(self, **own: Any) -> PoolingRequest:
        return PoolingRequest(
            model=self.model,
            truncate_to=-1 if self.truncate else None,
            auto_truncate=self.truncate is not False,
            truncation_side="left" if self.truncation_direction.lower() == "left" else "right",
            prompt_name=self.prompt_name,
            **own,
        )


class TeiEmbedBody(_TeiBody):
    accepted_when_off: ClassVar = {"encoding_format": "float"}

    inputs: Any
    normalize: bool = True
    dimensions: int | None = None
    add_special_tokens: bool = True

    def to_request(self) -> PoolingRequest:
        return self._request(
            inputs=embedding_inputs(self.inputs, "inputs"),
            dimensions=self.dimensions,
            add_special_tokens=self.add_special_tokens,
            use_activation=self.normalize,
        )

    def to_response(self, pooled: Pooled) -> object:
        return (unit_vectors(pooled.values) if self.normalize else pooled.values).tolist()


class TeiRerankBody(_TeiBody):
    query: str
    texts: Annotated[list[str], Field(fail_fast=True)]
    raw_scores: bool = False
    return_text: bool = False

    def to_request(self) -> PoolingRequest:
        return self._request(inputs=self.texts, query=self.query, use_activation=False)

    def to_response(self, pooled: Pooled) -> object:
        """TEI takes the sigmoid, whichever activation the checkpoint names."""
        logits = pooled.values[:, 0]
        scores = logits if self.raw_scores else np.exp(-np.logaddexp(0, -logits))
        return [
            {"index": index, "score": float(scores[index])}
            | ({"text": self.texts[index]} if self.return_text else {})
            for index in np.argsort(-logits, kind="stable").tolist()
        ]


def tei_error(error: Exception) -> Response:
    status, message = status_and_message(error)
    # A worker gives its advice in vLLM's terms, in which a router speaks to it.
    message = message.replace("truncate_prompt_tokens to -1", "truncate to true")
    body = {"error": message, "error_type": _ERROR_TYPES.get(status, "Validation")}
    return json_response(body, status, retry_headers(status))
