"""The routes under /v1/messages."""

from functools import partial

from fastapi import APIRouter
from starlette.responses import Response

from stoker.multimodal.fetch import ImageFetcher
from stoker.protocol.generator import Generator
from stoker.server.anthropic.request import CountBody, MessagesBody
from stoker.server.anthropic.response import MessagesWriter
from stoker.server.http_responses import generation_response, json_response
from stoker.server.json_routes import json_router, process_body
from stoker.server.output_room import generate_within_context


def anthropic_routes(generator: Generator, fetcher: ImageFetcher) -> APIRouter:
    router = json_router()

    @router.post("/v1/messages")
    async def messages(body: MessagesBody) -> Response:
        """Generates the next message of a conversation (Anthropic's Messages API)."""
        writer = MessagesWriter(generator.model(body.model).name)
        request = await fetcher.inline_request(await process_body(body.to_request))
        start = partial(generate_within_context, generator, request, writer.note_max_tokens_lowered)
        return generation_response(start, body.stream, writer)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountBody) -> Response:
        """Counts the prompt tokens of a Messages API request, without generating."""
        prompt = await fetcher.inline(await process_body(body.to_prompt))
        tokens = await generator.tokenize(body.model, prompt)
        return json_response({"input_tokens": len(tokens)})

    return router
