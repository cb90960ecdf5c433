"""The routes of pooling models: OpenAI's, vLLM's, Jina's, Cohere's and TEI's."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from stoker.protocol.errors import StokerError
from stoker.protocol.pooling import Pooler
from stoker.server.http_responses import (
    WORKER_HEADER,
    CancellableResponse,
    Respond,
    json_response,
    load_headers,
)
from stoker.server.json_routes import json_router, process_body
from stoker.server.pooling.classification import ClassifyBody, ScoreBody, TokenClassifyBody
from stoker.server.pooling.schemas import EmbeddingBody, RerankBody
from stoker.server.pooling.tei import TeiEmbedBody, TeiRerankBody, tei_error
from stoker.server.validation import validated
from stoker.utils.lanes import off_loop_if_large

_Body = EmbeddingBody | RerankBody | ScoreBody | ClassifyBody | TokenClassifyBody


def pooling_routes(pooler: Pooler) -> APIRouter:
    router = json_router()

    async def pool(body: _Body | TeiEmbedBody | TeiRerankBody) -> Response:
        pooled = await pooler.pool(await process_body(body.to_request))
        headers = {WORKER_HEADER: pooled.worker} if pooled.worker else {}
        headers |= load_headers(pooled.load_seconds)
        return await off_loop_if_large(
            pooled.values.size, lambda: json_response(body.to_response(pooled), headers=headers)
        )

    async def pool_for_tei(kind: type[TeiEmbedBody | TeiRerankBody], fields: object) -> Response:
        try:
            return await pool(await process_body(lambda: validated(kind, fields)))
        except StokerError as error:
            return tei_error(error)

    @router.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody) -> Response:
        """Returns an embedding for each input (OpenAI's Embeddings API)."""
        return _cancellable(pool, body)

    @router.post("/v1/rerank")
    @router.post("/v2/rerank", include_in_schema=False)
    async def rerank(body: RerankBody) -> Response:
        """Ranks documents by relevance to a query (vLLM's, Jina's and Cohere's API)."""
        return _cancellable(pool, body)

    @router.post("/score")
    @router.post("/v1/score", include_in_schema=False)
    async def score(body: ScoreBody) -> Response:
        """Scores pairs of texts, with a reranker or an embedder (vLLM's API)."""
        return _cancellable(pool, body)

    @router.post("/classify")
    async def classify(body: ClassifyBody) -> Response:
        """Returns a label for each input, and the probability of each class (vLLM's API)."""
        return _cancellable(pool, body)

    @router.post("/pooling")
    async def pooling(body: TokenClassifyBody) -> Response:
        """Labels each token, and finds entities with their spans (vLLM's API, extended)."""
        return _cancellable(pool, body)

    @router.post("/rerank", include_in_schema=False)  # vLLM and TEI both have this path
    async def either_rerank(request: Request) -> Response:
        """Ranks `documents` as /v1/rerank does, or `texts` as Text Embeddings Inference does."""
        fields = await request.json()
        if isinstance(fields, dict) and fields.get("texts") is not None:
            return _cancellable(pool_for_tei, TeiRerankBody, fields)
        return await rerank(await process_body(lambda: validated(RerankBody, fields)))

    @router.post("/embed", include_in_schema=False)
    @router.post("/", include_in_schema=False)  # huggingface_hub posts to the URL that it is given
    async def embed(request: Request) -> Response:
        """Returns an embedding for each input (the API of Text Embeddings Inference)."""
        try:
            return _cancellable(pool_for_tei, TeiEmbedBody, await request.json())
        except HTTPException as error:
            return tei_error(error)

    return router


def _cancellable(handle: Callable[..., Awaitable[Response]], *arguments: object) -> Response:
    async def run(respond: Respond) -> None:
        await respond(await handle(*arguments))

    return CancellableResponse(run)
