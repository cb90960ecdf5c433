"""The routes under /v1/responses."""

import logging
from collections import defaultdict
from functools import cache

from fastapi import APIRouter, Request
from starlette.responses import Response

from stoker.multimodal.fetch import ImageFetcher
from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.generator import Generator
from stoker.server.errors import describe_error
from stoker.server.http_responses import generation_response, json_response
from stoker.server.json_routes import json_router, process_body
from stoker.server.middleware.auth import key_number
from stoker.server.openai.responses_api.request import ResponsesBody
from stoker.server.openai.responses_api.response import ResponsesWriter
from stoker.server.openai.responses_api.store import NotStoredError, ResponseStore

logger = logging.getLogger(__name__)


def responses_routes(generator: Generator, fetcher: ImageFetcher) -> APIRouter:
    router = json_router()
    stores: defaultdict[int | None, ResponseStore] = defaultdict(ResponseStore)
    warn_once = cache(logger.warning)  # agents send the same tools with every request

    def store_of(request: Request) -> ResponseStore:
        for store in stores.values():  # also those of keys that have fallen silent
            store.evict()
        return stores[key_number(request.scope)]

    @router.post("/v1/responses")
    async def responses(body: ResponsesBody, request: Request) -> Response:
        """Generates a response, which may continue a stored one (OpenAI's Responses API)."""
        store, model = store_of(request), generator.model(body.model).name
        turn = await process_body(lambda: body.to_turn(store))
        for notice in sorted(turn.tool_set.notices):
            warn_once(notice)

        def save(response: Json) -> None:
            if body.store:
                store.add(response, turn.items)

        inlined = await fetcher.inline_request(turn.request)
        writer = ResponsesWriter(body, model, turn.tool_set, save)
        return generation_response(lambda: generator.generate(inlined), body.stream, writer)

    @router.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str, request: Request, stream: bool = False) -> Response:
        """Returns a response that this server has stored for the caller's API key."""
        if stream:
            raise RequestError("a stored response cannot be streamed again", "stream")
        try:
            return json_response(store_of(request).get(response_id))
        except NotStoredError as error:
            return _not_found(error)

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        """Deletes a stored response, without affecting those that continued it."""
        try:
            store_of(request).delete(response_id)
        except NotStoredError as error:
            return _not_found(error)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    return router


def _not_found(error: NotStoredError) -> Response:
    """An unknown id gives 404 in the path, and 400 in a body."""
    return json_response(describe_error(error)[1], 404)
