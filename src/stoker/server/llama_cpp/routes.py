"""The routes /infill and /completion."""

import msgspec
from fastapi import APIRouter
from starlette.responses import Response

from stoker.protocol.generator import Generator
from stoker.server.http_responses import generation_response
from stoker.server.json_routes import json_router, process_body
from stoker.server.llama_cpp.request import InfillBody, LlamaCppBody, NativeCompletionBody
from stoker.server.llama_cpp.response import LlamaCppWriter


def llama_cpp_routes(generator: Generator) -> APIRouter:
    router = json_router()

    async def generate(body: LlamaCppBody) -> Response:
        # Even a full response watches the text as it comes, to stop early and to time it.
        request = msgspec.structs.replace(await process_body(body.to_request), stream=True)
        writer = LlamaCppWriter(body, generator.model(body.model))
        return generation_response(lambda: generator.generate(request), body.stream, writer)

    @router.post("/infill")
    async def infill(body: InfillBody) -> Response:
        """Generates the code between a prefix and a suffix (llama.cpp's API)."""
        return await generate(body)

    @router.post("/completion")
    async def completion(body: NativeCompletionBody) -> Response:
        """Continues a prompt of text or token ids (llama.cpp's API)."""
        return await generate(body)

    return router
