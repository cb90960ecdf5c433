"""The routes."""

from functools import partial

from fastapi import APIRouter
from starlette.responses import Response

from stoker.protocol.generator import Generator
from stoker.server.anthropic.answer import MessagesAnswer
from stoker.server.anthropic.context import generate_within_context
from stoker.server.anthropic.request import CountBody, MessagesBody
from stoker.server.exchanges import answer_with
from stoker.server.json_routes import json_router, over_body
from stoker.server.responses import json_response


def anthropic_routes(generator: Generator) -> APIRouter:
    router = json_router()

    @router.post("/v1/messages")
    async def messages(body: MessagesBody) -> Response:
        """Generates the next message of a conversation (Anthropic's Messages API)."""
        answer = MessagesAnswer(generator.model(body.model).name)
        request = await over_body(body.to_request)
        start = partial(generate_within_context, generator, request, answer.note_lowered)
        return answer_with(start, body.stream, answer)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountBody) -> Response:
        """Counts the prompt tokens of a Messages API request, without generating."""
        tokens = await generator.tokenize(body.model, await over_body(body.to_prompt))
        return json_response({"input_tokens": len(tokens)})

    return router
