"""The routes."""

from fastapi import APIRouter
from starlette.responses import Response

from stoker.core.generator import Generator
from stoker.frontends.anthropic.answer import MessagesAnswer
from stoker.frontends.anthropic.request import CountBody, MessagesBody
from stoker.frontends.exchanges import exchange
from stoker.frontends.guards import json_router
from stoker.frontends.responses import json_response


def anthropic_routes(generator: Generator) -> APIRouter:
    router = json_router()

    @router.post("/v1/messages")
    async def messages(body: MessagesBody) -> Response:
        """Answers a conversation, in Anthropic's form."""
        answer = MessagesAnswer(generator.model(body.model).name)
        return exchange(generator, body.to_request(), answer)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountBody) -> Response:
        tokens = await generator.tokenize(body.model, body.to_prompt())
        return json_response({"input_tokens": len(tokens)})

    return router
