"""OpenAI's route for embeddings, and the one for reranking that vLLM, Jina and Cohere share."""

import asyncio
import base64
import time
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
from fastapi import APIRouter
from starlette.responses import Response

from stoker.core.pooling import Pooled, Pooler, PoolingRequest
from stoker.frontends.guards import json_router
from stoker.frontends.pooling.schemas import EmbeddingBody, RerankBody
from stoker.frontends.responses import WORKER_HEADER, Exchange, Respond, json_response

_MANY_VALUES = 2**16  # past which writing them would hold up other requests' streams


def pooling_routes(pooler: Pooler) -> APIRouter:
    router = json_router()

    def exchange(request: PoolingRequest, write: Callable[[Pooled], dict[str, Any]]) -> Response:
        def answer(pooled: Pooled) -> Response:
            usage = {"prompt_tokens": pooled.num_tokens, "total_tokens": pooled.num_tokens}
            headers = {WORKER_HEADER: pooled.worker} if pooled.worker else None
            body = write(pooled) | {"model": pooled.model, "usage": usage}
            return json_response(body, headers=headers)

        async def run(respond: Respond) -> None:
            pooled = await pooler.pool(request)
            is_large = pooled.values.size > _MANY_VALUES
            await respond(await asyncio.to_thread(answer, pooled) if is_large else answer(pooled))

        return Exchange(run)

    @router.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody) -> Response:
        """A vector for each text."""
        return exchange(body.to_request(), lambda pooled: _embeddings(body, pooled))

    @router.post("/v1/rerank")
    @router.post("/v2/rerank", include_in_schema=False)
    @router.post("/rerank", include_in_schema=False)
    async def rerank(body: RerankBody) -> Response:
        """The documents, the most relevant to the query first."""
        request = body.to_request()
        return exchange(request, lambda pooled: _ranking(body, request, pooled))

    return router


def _embeddings(body: EmbeddingBody, pooled: Pooled) -> dict[str, Any]:
    is_float = body.encoding_format == "float"
    data = [
        {
            "index": index,
            "object": "embedding",
            "embedding": row.tolist() if is_float else base64.b64encode(row.tobytes()).decode(),
        }
        for index, row in enumerate(pooled.values.astype("<f4", copy=False))
    ]
    created = int(time.time())
    return {"id": f"embd-{uuid.uuid4().hex}", "object": "list", "created": created, "data": data}


def _ranking(body: RerankBody, request: PoolingRequest, pooled: Pooled) -> dict[str, Any]:
    scores = pooled.values[:, 0]
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": request.inputs[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
    ]
    return {"id": f"rerank-{uuid.uuid4().hex}", "results": results}
