"""OpenAI's routes and vLLM's for tokens. They include the Responses API and llama.cpp's routes."""

from fastapi import APIRouter
from starlette.responses import Response

from stoker.multimodal.fetch import ImageFetcher
from stoker.protocol.generator import Generator, ModelCard
from stoker.protocol.model_host import ModelHost
from stoker.server.http_responses import ResponseWriter, generation_response, json_response
from stoker.server.json_routes import json_router, process_body
from stoker.server.llama_cpp.routes import llama_cpp_routes
from stoker.server.openai.request import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from stoker.server.openai.response import ChatWriter, CompletionWriter, FunctionCallWriter
from stoker.server.openai.responses_api.routes import responses_routes


def openai_routes(
    generator: Generator, fetcher: ImageFetcher, host: ModelHost | None = None
) -> APIRouter:
    router = json_router()
    router.include_router(responses_routes(generator, fetcher))
    router.include_router(llama_cpp_routes(generator))

    async def generate(body: ChatBody | CompletionBody, writer: ResponseWriter) -> Response:
        request = await fetcher.inline_request(await process_body(body.to_request))
        return generation_response(lambda: generator.generate(request), body.stream, writer)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        """Generates the next message of a conversation (OpenAI's Chat Completions API)."""
        writer_type = FunctionCallWriter if body.functions else ChatWriter
        return await generate(body, writer_type(body, generator.model(body.model).name))

    @router.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        """Continues a prompt of text or token ids (OpenAI's Completions API)."""
        return await generate(body, CompletionWriter(body, generator.model(body.model).name))

    @router.get("/v1/models")
    async def models() -> Response:
        """Lists the language models, embedders, rerankers and classifiers that are served."""
        if host is not None:
            await host.refresh()
        return json_response({"object": "list", "data": list(map(_model, generator.models()))})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Describes one served model."""
        return json_response(_model(generator.model(name)))

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        """Returns the token ids of a prompt, or of a conversation in its chat template."""
        prompt = await fetcher.inline(await process_body(body.to_prompt))
        tokens = await generator.tokenize(body.model, prompt)
        max_len = generator.model(body.model).max_model_len
        return json_response({"count": len(tokens), "max_model_len": max_len, "tokens": tokens})

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        """Returns the text of token ids."""
        return json_response({"prompt": await generator.detokenize(body.model, body.tokens)})

    return router


def _model(card: ModelCard) -> dict[str, object]:
    return {
        "id": card.name,
        "object": "model",
        "created": card.created,
        "owned_by": "stoker",
        "root": card.source,
        "parent": card.parent,
        "max_model_len": card.max_model_len,
        "task": card.task,
        "loaded": card.is_loaded,
    }
