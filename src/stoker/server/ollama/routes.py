"""The routes under /api that run a model. They include those that manage models."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
from fastapi import APIRouter
from starlette.responses import Response

from stoker.protocol.errors import RequestError
from stoker.protocol.generator import Generation, Generator, ModelCard
from stoker.protocol.model_host import ModelHost
from stoker.protocol.pooling import Pooler
from stoker.protocol.tasks import RequestTask, check_task, default_model
from stoker.server.http_responses import (
    NDJSON,
    WORKER_HEADER,
    CancellableResponse,
    Respond,
    generation_response,
    json_response,
)
from stoker.server.json_routes import json_router, process_body
from stoker.server.ollama.embeddings import (
    OllamaEmbedBody,
    OllamaEmbeddingsBody,
    pool_on_any_worker,
)
from stoker.server.ollama.history import after_context, can_be_truncated, truncated
from stoker.server.ollama.model_routes import model_routes
from stoker.server.ollama.names import find_model
from stoker.server.ollama.request import (
    OllamaBody,
    OllamaChatBody,
    OllamaGenerateBody,
    OllamaGenerationBody,
)
from stoker.server.ollama.response import (
    OllamaChatWriter,
    OllamaGenerateWriter,
    OllamaWriter,
)
from stoker.server.output_room import generate_within_context
from stoker.utils.lanes import off_loop_if_large

logger = logging.getLogger(__name__)


def ollama_routes(generator: Generator, pooler: Pooler, host: ModelHost) -> APIRouter:
    router = json_router(error="MESSAGE")
    router.include_router(model_routes(generator, host))

    def model_for(body: OllamaBody, task: RequestTask) -> ModelCard:
        name = body.model
        if not name and task != "generate" and (cards := generator.models()):
            name = default_model(cards, task)
        return find_model(generator, name)

    @router.post("/api/chat")
    async def chat(body: OllamaChatBody) -> Response:
        """Generates the next message of a conversation (Ollama's API)."""
        card = model_for(body, "generate")
        writer = OllamaChatWriter(body.model or card.name)
        return await _generate(generator, host, body, card, writer)

    @router.post("/api/generate")
    async def generate(body: OllamaGenerateBody) -> Response:
        """Answers a prompt, continues a raw one, or fills a gap in code (Ollama's API)."""
        card = model_for(body, "generate")
        writer = OllamaGenerateWriter(body.model or card.name, body.returns_context)
        return await _generate(generator, host, body, card, writer)

    @router.post("/api/embed")
    async def embed(body: OllamaEmbedBody) -> Response:
        """Returns a unit vector for each input (Ollama's API)."""
        return _embed(pooler, host, body, model_for(body, "embed"))

    @router.post("/api/embeddings")
    async def embeddings(body: OllamaEmbeddingsBody) -> Response:
        """Returns the embedding of one prompt (Ollama's older API)."""
        return _embed(pooler, host, body, model_for(body, "embed"))

    return router


async def _generate(
    generator: Generator,
    host: ModelHost,
    body: OllamaGenerationBody,
    card: ModelCard,
    writer: OllamaWriter,
) -> Response:
    keep_alive = body.keep_alive_seconds
    if body.asks_to_think:
        await _check_thinking(host, card)
    if body.is_empty:  # for any kind of model, since `ollama stop` unloads embedders this way too
        await host.load(card.name, keep_alive)
        return json_response(writer.empty_response("unload" if keep_alive == 0 else "load"))
    check_task(card, "generate")
    given = msgspec.structs.replace(await process_body(body.to_request), model=card.name)
    context = body.context if isinstance(body, OllamaGenerateBody) else []

    @asynccontextmanager
    async def start() -> AsyncIterator[Generation]:
        request = given
        must_count = context or (body.truncate and can_be_truncated(given))
        if must_count and not card.is_loaded:  # which settles its context length
            writer.add_load(await host.load(card.name, keep_alive or None))
        if context:
            request = await after_context(generator, request, context)
        if body.truncate:
            request, num_dropped = await truncated(generator, request, generator.model(card.name))
            if num_dropped:
                logger.warning("Left out a chat's %d oldest messages, to make room", num_dropped)
                writer.dropped_messages = num_dropped
        async with generate_within_context(generator, request) as generation:
            writer.add_load(generation.load_seconds)
            yield generation

    return generation_response(start, body.stream, writer, NDJSON)


async def _check_thinking(host: ModelHost, card: ModelCard) -> None:
    """Clients ask again without `think` on these words. Another server's template is not known."""
    description = await host.describe(card.name)
    if description.template and "thinking" not in description.capabilities:
        raise RequestError(f'"{card.name}" does not support thinking', "think")


def _embed(
    pooler: Pooler, host: ModelHost, body: OllamaEmbedBody | OllamaEmbeddingsBody, card: ModelCard
) -> Response:
    arrived_at, name = time.monotonic(), body.model or card.name

    async def run(respond: Respond) -> None:
        if body.is_empty:
            await host.load(card.name, body.keep_alive_seconds)
            await respond(json_response(body.to_response(name, None, 0)))
            return
        request = replace(await process_body(body.to_request), model=card.name)
        pooled = await pool_on_any_worker(pooler, request)
        seconds = time.monotonic() - arrived_at
        headers = {WORKER_HEADER: pooled.worker} if pooled.worker else None
        response = await off_loop_if_large(
            pooled.values.size,
            lambda: json_response(body.to_response(name, pooled, seconds), headers=headers),
        )
        await respond(response)

    return CancellableResponse(run)
