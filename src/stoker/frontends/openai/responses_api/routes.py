"""The routes under /v1/responses."""

from fastapi import APIRouter
from starlette.responses import Response

from stoker.core.generator import Generator
from stoker.frontends.exchanges import exchange
from stoker.frontends.guards import json_router
from stoker.frontends.openai.responses_api.answer import ResponsesAnswer
from stoker.frontends.openai.responses_api.request import ResponsesBody


def responses_routes(generator: Generator) -> APIRouter:
    router = json_router()

    @router.post("/v1/responses")
    async def responses(body: ResponsesBody) -> Response:
        """Answers a conversation that is given as items. Nothing is stored."""
        answer = ResponsesAnswer(body, generator.model(body.model).name)
        return exchange(generator, body.to_request(), answer)

    return router
