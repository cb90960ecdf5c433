"""The routes."""

import msgspec
from fastapi import APIRouter
from starlette.responses import Response

from stoker.protocol.generator import Generator
from stoker.server.exchanges import answer_with
from stoker.server.json_routes import json_router, over_body
from stoker.server.llama_cpp.answer import NativeAnswer
from stoker.server.llama_cpp.request import InfillBody, NativeBody, NativeCompletionBody


def llama_cpp_routes(generator: Generator) -> APIRouter:
    router = json_router()

    async def answer(body: NativeBody) -> Response:
        # Even a whole answer watches the text as it comes, to stop early and to time it.
        request = msgspec.structs.replace(await over_body(body.to_request), stream=True)
        results = NativeAnswer(body, generator.model(body.model))
        return answer_with(lambda: generator.generate(request), body.stream, results)

    @router.post("/infill")
    async def infill(body: InfillBody) -> Response:
        """Generates the code between a prefix and a suffix (llama.cpp's API)."""
        return await answer(body)

    @router.post("/completion")
    async def completion(body: NativeCompletionBody) -> Response:
        """Continues a prompt of text or token ids (llama.cpp's API)."""
        return await answer(body)

    return router
