"""The requests and responses of /api/embed, and of the older /api/embeddings."""

from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field, SkipValidation

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.pooling import Pooled, Pooler, PoolingRequest
from stoker.server.ollama.request import OllamaBody
from stoker.server.ollama.response import nanoseconds
from stoker.server.pooling.schemas import embedding_inputs, unit_vectors
from stoker.server.validation import Body

_IGNORED = Body.ignored | {"options"}  # they are for loading and sampling


class OllamaEmbedBody(OllamaBody):
    ignored: ClassVar = _IGNORED
    accepted_when_off: ClassVar = {"stream": False, "encoding_format": "float"}
    advice: ClassVar = {"prompt": "use input"}

    input: SkipValidation[str | list[str]] = ""
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0)] = 0

    @property
    def is_empty(self) -> bool:
        return self.input in ("", [])

    def to_request(self) -> PoolingRequest:
        return PoolingRequest(
            inputs=embedding_inputs(self.input, "input"),
            model=self.model,
            dimensions=self.dimensions or None,
            truncate_to=-1 if self.truncate else None,
            auto_truncate=self.truncate,
            keep_alive=self.keep_alive_seconds,
        )

    def to_response(self, model: str, pooled: Pooled | None, seconds: float) -> Json:
        if pooled is None:
            return {"model": model, "embeddings": []}
        return {
            "model": model,
            "embeddings": unit_vectors(pooled.values).tolist(),
            "total_duration": nanoseconds(seconds),
            "load_duration": nanoseconds(pooled.load_seconds),
            "prompt_eval_count": pooled.num_tokens,
        }


class OllamaEmbeddingsBody(OllamaBody):
    ignored: ClassVar = _IGNORED
    accepted_when_off: ClassVar = {"stream": False}
    advice: ClassVar = dict.fromkeys(("input", "truncate", "dimensions"), "use /api/embed")

    prompt: str = ""

    @property
    def is_empty(self) -> bool:
        return not self.prompt

    def to_request(self) -> PoolingRequest:
        return PoolingRequest(
            inputs=[self.prompt],
            model=self.model,
            inputs_name="prompt",
            keep_alive=self.keep_alive_seconds,
        )

    def to_response(self, model: str, pooled: Pooled | None, seconds: float) -> Json:
        return {"embedding": [] if pooled is None else pooled.values[0].tolist()}


async def pool_on_any_worker(pooler: Pooler, request: PoolingRequest) -> Pooled:
    """Some servers behind a router cannot truncate, but can still embed what fits."""
    try:
        return await pooler.pool(request)
    except RequestError as error:
        if error.param not in ("truncate_prompt_tokens", "auto_truncate"):
            raise
    return await pooler.pool(replace(request, truncate_to=None, auto_truncate=True))
