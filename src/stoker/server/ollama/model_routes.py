"""The routes that list, describe and download models, and those that would change the store."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing

from fastapi import APIRouter
from starlette.responses import Response

from stoker.protocol.errors import (
    StokerError,
    UnavailableError,
    UnknownModelError,
    UnsupportedError,
)
from stoker.protocol.generator import Generator
from stoker.protocol.model_host import ModelHost
from stoker.protocol.model_names import DEFAULT_TAG
from stoker.protocol.stored import PullProgress
from stoker.server.errors import describe_for_ollama
from stoker.server.http_responses import (
    NDJSON,
    CancellableResponse,
    EventStream,
    Respond,
    json_line,
    json_response,
)
from stoker.server.json_routes import json_router
from stoker.server.ollama import models
from stoker.server.ollama.models import OllamaPullBody, OllamaShowBody
from stoker.server.ollama.names import find_model
from stoker.version import VERSION

# The release of Ollama whose API this is. Clients turn features off below some version.
API_VERSION = "0.24.0"

_CREATE = "Stoker creates no models; it serves a GGUF file as it is, and those in Ollama's store"
_REFUSED = {
    ("POST", "/api/create"): _CREATE,
    ("POST", "/api/blobs/{digest}"): _CREATE,
    ("HEAD", "/api/blobs/{digest}"): _CREATE,
    ("POST", "/api/copy"): "Stoker copies no models; --served-model-name gives one another name",
    ("POST", "/api/push"): "Stoker uploads no models",
    ("DELETE", "/api/delete"): "a client cannot delete a model; run `stoker rm` on the server",
}


def model_routes(generator: Generator, host: ModelHost) -> APIRouter:
    router = json_router(error="MESSAGE")

    @router.get("/api/version")
    @router.head("/api/version", include_in_schema=False)
    async def version() -> Response:
        """Returns the release of Ollama whose API is served, and Stoker's own as `stoker`."""
        return json_response({"version": API_VERSION, "stoker": VERSION})

    @router.get("/api/tags")
    @router.head("/api/tags", include_in_schema=False)
    async def tags() -> Response:
        """Lists the models that can be served, the newest first (Ollama's API)."""
        stored = sorted(await host.stored(), key=lambda model: -model.modified)
        names = {model.name for model in stored}
        return json_response({"models": [models.tag_entry(model, names) for model in stored]})

    @router.get("/api/ps")
    async def ps() -> Response:
        """Lists the models that are loaded (Ollama's API)."""
        loaded, names = await host.loaded(), {card.name for card in generator.models()}
        return json_response({"models": [models.process_entry(model, names) for model in loaded]})

    @router.post("/api/show")
    async def show(body: OllamaShowBody) -> Response:
        """Describes a model and what it can do, without loading it (Ollama's API)."""
        card = find_model(generator, body.given_name)
        return json_response(models.show_response(await host.describe(card.name), card))

    @router.post("/api/pull")
    async def pull(body: OllamaPullBody) -> Response:
        """Downloads a model from the Hub, if the operator allows it (Ollama's API)."""
        name = body.given_name

        async def run(respond: Respond) -> None:
            async with aclosing(_pull_if_absent(generator, host, name)) as steps:
                first = await anext(steps)  # a refusal can still have a status of its own
                if body.stream:
                    await respond(EventStream(_progress_lines(first, steps), NDJSON))
                    return
                async for _ in steps:
                    pass
                await respond(json_response({"status": "success"}))

        return CancellableResponse(run)

    for (method, path), message in _REFUSED.items():
        router.add_api_route(path, _refusal(message), methods=[method], include_in_schema=False)
    return router


async def _pull_if_absent(
    generator: Generator, host: ModelHost, name: str
) -> AsyncGenerator[PullProgress, None]:
    """Many programs pull their model at every start, which must work where pulls are forbidden."""
    try:
        find_model(generator, name)
    except (UnknownModelError, UnavailableError):
        pass
    else:
        yield PullProgress("the model is here already; no newer one was looked for")
        yield PullProgress("success")
        return
    async with aclosing(host.pull(name.removesuffix(DEFAULT_TAG))) as steps:
        async for step in steps:
            yield step


async def _progress_lines(
    first: PullProgress, rest: AsyncIterator[PullProgress]
) -> AsyncIterator[bytes]:
    yield json_line(models.progress_entry(first))
    try:
        async for step in rest:
            yield json_line(models.progress_entry(step))
    except StokerError as error:
        yield json_line(describe_for_ollama(error)[1])


def _refusal(message: str) -> Callable[[], Awaitable[Response]]:
    async def refuse() -> Response:
        raise UnsupportedError(message)

    return refuse
