"""How a router talks to a Stoker worker, over the worker's HTTP port.

Streams are made of frames: a length in four big-endian bytes, then that much msgpack.
"""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from dataclasses import fields
from typing import Any, Protocol, TypeVar

import msgspec

from stoker.protocol.errors import RequestError
from stoker.protocol.generator import Generator, ModelCard
from stoker.protocol.kv_transfer import TransferStatus
from stoker.protocol.model_host import ModelHost
from stoker.protocol.outputs import Delta
from stoker.protocol.predictor import InferRequest, InferResponse
from stoker.protocol.request import GenerationRequest
from stoker.protocol.sampling_params import SamplingParams, changed_settings
from stoker.protocol.stored import PullProgress

T = TypeVar("T")

LIVE_PATH = "/v2/health/live"  # tells a worker that is draining from one that is stuck
STATUS_PATH = "/stoker/v1/status"
TOKENIZER_PATH = "/stoker/v1/tokenizer"  # this and the next take ?model=NAME
# Batches of kv_events/wire.py. An empty frame ends the snapshot; later ones are keep-alives.
EVENTS_PATH = "/stoker/v1/kv_events"
GENERATE_PATH = "/stoker/v1/generate"  # a frame for each Output
# ModelHost's methods, as JSON. DESCRIBE_PATH takes ?model=NAME, and the last two a ModelQuery.
STORED_PATH = "/stoker/v1/stored"
LOADED_PATH = "/stoker/v1/loaded"
DESCRIBE_PATH = "/stoker/v1/describe"
LOAD_PATH = "/stoker/v1/load"
PULL_PATH = "/stoker/v1/pull"  # a frame for each PullOutput
TENSOR_MODELS_PATH = "/stoker/v1/tensor_models"
STATISTICS_PATH = "/stoker/v1/tensor_statistics"
INFER_PATH = "/stoker/v1/infer"  # takes a TensorQuery and gives TensorOutputs, all as packets
JOIN_PATH = "/admin/workers"  # on the router

# A router adds tokens, progress or a model's name to what it relays. So a worker multiplies its
# limits on a body by this factor, for a router's requests to GENERATE_PATH or with this header.
RELAYED_FACTOR = 2
RELAYED_HEADER = "x-stoker-relayed"
LOAD_SECONDS_HEADER = "x-stoker-load-seconds"  # on the answer to a request that waited for a load

_LENGTH_BYTES = 4
_PARAMS = {field.name for field in fields(SamplingParams)}


class OnDemandStatus(msgspec.Struct, frozen=True):
    """Apart from the loaded models, since a router of release 0.1 fetches each one's tokenizer."""

    unloaded: list[ModelCard] = []  # those that a request would load
    awaited: list[str] = []  # those that are loading, or in line for it
    num_free_slots: int = 0  # of --max-loaded-models
    allows_pull: bool = False


class WorkerStatus(msgspec.Struct, frozen=True):
    models: list[ModelCard]  # the first is the name that its cache goes by
    num_sequences: int = 0  # running or waiting
    block_size: int | None = None
    cache_tokens: int | None = None
    # EVENTS_PATH has tokens, as in release 0.1. That release's routers can use no other feed.
    has_events: bool = False
    hash_scheme: str = ""  # of the hashes that EVENTS_PATH has instead; empty if it is off
    tokenizer: str = ""  # a fingerprint of TOKENIZER_PATH's answer
    version: str = ""
    instance: str = ""  # new at each start
    tensor_models: str = ""  # a digest of TENSOR_MODELS_PATH's answer, if it has that route
    others: list["WorkerStatus"] = []  # its language models after the first
    pooling: list[ModelCard] = []  # its embedders and rerankers
    # Apart from `pooling`, since a router of release 0.1 cannot read a card with a newer task.
    classifiers: list[ModelCard] = []
    # Only for the status page, not for routing. None if the worker does not report them.
    num_waiting: int | None = None
    cache_usage: float | None = None  # the share of blocks that running sequences hold
    load_id: str = ""  # new each time that this language model is loaded
    on_demand: OnDemandStatus | None = None  # None: its models do not come and go
    transfer: TransferStatus | None = None  # None: this language model's KV blocks do not move

    @property
    def language_models(self) -> list["WorkerStatus"]:
        return [self, *self.others] if self.models else []

    @property
    def cards(self) -> list[ModelCard]:
        language = [card for each in self.language_models for card in each.models]
        return [*language, *self.pooling, *self.classifiers, *self.unloaded]

    @property
    def unloaded(self) -> list[ModelCard]:
        return self.on_demand.unloaded if self.on_demand else []


class Output(msgspec.Struct, omit_defaults=True):
    delta: Delta | None = None
    error: str | None = None
    may_retry: bool = False  # the worker is at fault, rather than the request


class ModelQuery(msgspec.Struct, omit_defaults=True):
    model: str
    keep_alive: float | None = None


class PullOutput(msgspec.Struct, omit_defaults=True):
    progress: PullProgress | None = None
    status: int = 200
    error: str = ""


class TensorQuery(msgspec.Struct):
    request: InferRequest
    is_stream: bool


class TensorOutput(msgspec.Struct, omit_defaults=True):
    """One packet of INFER_PATH's answer. The last packet has no response."""

    response: InferResponse | None = None
    status: int = 200
    error: str = ""


class RoutableModel(Protocol):
    def kv_events(self) -> AsyncGenerator[bytes, None]:
        """The payloads of EVENTS_PATH. Raises at once if the model has no such feed."""

    def kv_event_sources(self) -> dict[str, Any]:
        """The model's ZMQ publisher, as vLLM describes its own."""


class RoutableWorker(Generator, ModelHost, Protocol):
    """What the routes that a router calls need of a worker."""

    async def status(self) -> WorkerStatus: ...

    async def export_tokenizer(self, name: str | None) -> bytes:
        """Loads no weights."""

    def language_model(self, name: str | None) -> RoutableModel:
        """Raises UnavailableError for one that is not loaded."""


def encode_request(request: GenerationRequest) -> bytes:
    """As JSON, without the sampling settings that are at their defaults."""
    body = msgspec.to_builtins(request)
    body["params"] = changed_settings(request.params)
    return msgspec.json.encode(body)


def decode_body(body: object, kind: type[T]) -> T:
    """A parsed JSON body from a router or another worker."""
    try:
        return msgspec.convert(body, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise RequestError(f"the request is not valid: {error}") from None


def decode_request(body: Any) -> GenerationRequest:
    request = decode_body(body, GenerationRequest)
    if unknown := body["params"].keys() - _PARAMS:
        raise RequestError(f"the parameter {min(unknown)} is not supported", min(unknown))
    return request


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(_LENGTH_BYTES) + payload


async def read_frames(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yields each frame's payload. A last frame that is cut off is dropped."""
    pending = bytearray()
    async for chunk in chunks:
        pending += chunk
        while len(pending) >= _LENGTH_BYTES:
            end = _LENGTH_BYTES + int.from_bytes(pending[:_LENGTH_BYTES])
            if len(pending) < end:
                break
            yield bytes(pending[_LENGTH_BYTES:end])
            del pending[:end]
