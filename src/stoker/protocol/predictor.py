"""The interface between the KServe frontends and whatever runs tensor models."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

import msgspec

MAX_TENSOR_BYTES = 512 * 2**20  # in a request, after decompression

Parameters = dict[str, bool | int | float | str]
Tensors = dict[str, Any]  # NumPy arrays by name, of the types in protocol/datatypes.py
Statistics = dict[str, Any]  # one version's, in the shape of Triton's JSON


class TensorSpec(msgspec.Struct, frozen=True):
    name: str
    datatype: str
    shape: tuple[int, ...]  # as clients see it, with the batch axis; -1 is any size
    is_optional: bool = False


class ModelInfo(msgspec.Struct, frozen=True):
    """One version of a model that is ready."""

    name: str
    version: str
    platform: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    max_batch_size: int
    is_decoupled: bool  # it gives any number of responses to a request
    config: bytes  # a serialised ModelConfig of Triton's


class ModelState(msgspec.Struct, frozen=True):
    name: str
    version: str = ""
    info: ModelInfo | None = None  # None unless it is ready
    reason: str = ""  # why it is not ready


class InferRequest(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    model: str
    version: str  # empty: the highest
    inputs: Tensors
    outputs: dict[str, int] = {}  # by name, the top classes wanted or 0; empty: all outputs
    parameters: Parameters = {}
    id: str = ""


class InferResponse(msgspec.Struct, omit_defaults=True):
    version: str
    outputs: Tensors
    parameters: Parameters = {}
    is_final: bool = False  # the model has said with it that no more will follow


class Predictor(Protocol):
    """A model that is absent or not ready raises ModelNotReadyError."""

    def check_health(self) -> None:
        """Raises UnavailableError while nothing can be served."""

    def states(self) -> list[ModelState]: ...

    def info(self, name: str, version: str) -> ModelInfo: ...

    async def statistics(self, name: str, version: str) -> list[Statistics]:
        """An empty name or version means all."""

    async def infer(self, request: InferRequest) -> InferResponse:
        """Raises UnsupportedError for a decoupled model."""

    def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        """For any model, decoupled or not. Closing the generator cancels the request."""


class ModelControl(Protocol):
    async def load(self, name: str) -> None:
        """Reloads a model that is already loaded."""

    async def unload(self, name: str) -> None: ...
