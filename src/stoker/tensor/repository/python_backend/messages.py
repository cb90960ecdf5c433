"""What the server and a model's process say to each other, as packets."""

from typing import Any

import msgspec

from stoker.protocol.predictor import Parameters, Tensors


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Import(_Message):
    """Answered by Done, with the config as the model completes it."""

    path: str
    config: dict[str, Any]


class Initialize(_Message):
    """Answered by Done."""

    arguments: dict[str, str]


class Item(msgspec.Struct, array_like=True):
    number: int
    inputs: Tensors
    outputs: list[str]
    parameters: Parameters
    id: str


class Execute(_Message):
    """Answered by Done. Responses that are sent through a sender come apart, at any time."""

    items: list[Item]


class Cancel(_Message):
    number: int


class Failure(msgspec.Struct, array_like=True):
    status: int  # HTTP's
    message: str


class Response(_Message):
    number: int
    outputs: Tensors | None
    parameters: Parameters
    failure: Failure | None
    is_final: bool


class Done(_Message):
    failure: Failure | None = None
    responses: list[Response] = []
    config: dict[str, Any] | None = None


ToModel: Any = Import | Initialize | Execute | Cancel
FromModel: Any = Response | Done
