"""OpenAI's route for embeddings, the reranking that vLLM, Jina and Cohere share, and TEI's."""

import base64
import time
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from stoker.protocol.errors import StokerError
from stoker.protocol.pooling import Pooled, Pooler, PoolingRequest
from stoker.server.json_routes import json_router, over_body, validated
from stoker.server.pooling.schemas import EmbeddingBody, RerankBody
from stoker.server.pooling.tei import TeiEmbedBody, TeiRerankBody, tei_error
from stoker.server.responses import WORKER_HEADER, Exchange, Respond, json_response
from stoker.utils.lanes import off_loop_if_large


def pooling_routes(pooler: Pooler) -> APIRouter:
    router = json_router()

    async def answer(request: PoolingRequest, write: Callable[[Pooled], object]) -> Response:
        pooled = await pooler.pool(request)

        def encode() -> Response:
            headers = {WORKER_HEADER: pooled.worker} if pooled.worker else None
            return json_response(write(pooled), headers=headers)

        return await off_loop_if_large(pooled.values.size, encode)

    def exchange(request: PoolingRequest, write: Callable[[Pooled], dict[str, Any]]) -> Response:
        def with_usage(pooled: Pooled) -> object:
            usage = {"prompt_tokens": pooled.num_tokens, "total_tokens": pooled.num_tokens}
            return write(pooled) | {"model": pooled.model, "usage": usage}

        async def run(respond: Respond) -> None:
            await respond(await answer(request, with_usage))

        return Exchange(run)

    def tei_exchange(kind: type[TeiEmbedBody | TeiRerankBody], fields: object) -> Response:
        async def run(respond: Respond) -> None:
            try:
                body = await over_body(lambda: validated(kind, fields))
                response = await answer(await over_body(body.to_request), body.answer)
            except StokerError as error:
                response = tei_error(error)
            await respond(response)

        return Exchange(run)

    @router.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody) -> Response:
        """Returns an embedding for each input (OpenAI's Embeddings API)."""
        request = await over_body(body.to_request)
        return exchange(request, lambda pooled: _embeddings(body, pooled))

    @router.post("/v1/rerank")
    @router.post("/v2/rerank", include_in_schema=False)
    async def rerank(body: RerankBody) -> Response:
        """Ranks documents by relevance to a query (vLLM's, Jina's and Cohere's API)."""
        request = await over_body(body.to_request)
        return exchange(request, lambda pooled: _ranking(body, request, pooled))

    @router.post("/rerank", include_in_schema=False)  # vLLM and TEI both have this path
    async def either_rerank(request: Request) -> Response:
        """Ranks `documents` as /v1/rerank does, or `texts` as Text Embeddings Inference does."""
        try:
            fields = await request.json()
        except ClientDisconnect:
            return Response(status_code=400)
        if isinstance(fields, dict) and fields.get("texts") is not None:
            return tei_exchange(TeiRerankBody, fields)
        return await rerank(await over_body(lambda: validated(RerankBody, fields)))

    @router.post("/embed", include_in_schema=False)
    @router.post("/", include_in_schema=False)  # huggingface_hub posts to the URL that it is given
    async def embed(request: Request) -> Response:
        """Returns an embedding for each input (the API of Text Embeddings Inference)."""
        try:
            return tei_exchange(TeiEmbedBody, await request.json())
        except ClientDisconnect:
            return Response(status_code=400)
        except HTTPException as error:
            return tei_error(error)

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
