"""The routes under /v1/responses."""

import logging
from collections import defaultdict
from functools import cache

from fastapi import APIRouter, Request
from starlette.responses import Response

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.generator import Generator
from stoker.server.errors import describe_error
from stoker.server.exchanges import exchange
from stoker.server.guards import key_number
from stoker.server.json_routes import json_router, over_body
from stoker.server.openai.responses_api.answer import ResponsesAnswer
from stoker.server.openai.responses_api.request import ResponsesBody
from stoker.server.openai.responses_api.store import NotStoredError, ResponseStore
from stoker.server.responses import json_response

logger = logging.getLogger(__name__)


def responses_routes(generator: Generator) -> APIRouter:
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
        turn = await over_body(lambda: body.to_turn(store))
        for notice in sorted(turn.toolbox.notices):
            warn_once(notice)

        def keep(response: Json) -> None:
            if body.store:
                store.add(response, turn.items)

        return exchange(generator, turn.request, ResponsesAnswer(body, model, turn.toolbox, keep))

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
    """An unknown id in the path is 404, where one in a body is 400."""
    return json_response(describe_error(error)[1], 404)
