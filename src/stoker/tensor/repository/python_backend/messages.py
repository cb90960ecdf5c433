"""What the server and a model's process say to each other, as packets over two sockets.

On the first, the server gives orders, which the process's main thread reads and answers with Done,
so a batch passes through no other thread. The process writes everything there, from any thread.
The second takes what must reach a model while it is busy: cancellations, and answers to its calls.
"""

from typing import Any, Literal

import msgspec
import numpy as np

from stoker.protocol.datatypes import DATATYPES, DTYPES
from stoker.protocol.predictor import Parameters, Tensors

_INLINE_BYTES = 2**12

# Each tensor's name, datatype and shape, and then either its bytes or the array. A packet carries
# an array without a copy, but at a cost that is several times that of copying a small one.
Packed = list[tuple[str, str, tuple[int, ...], bytearray, Any]]

# For how long a model's call may keep its instance from taking a batch: until the call is
# answered, until then or the end of the running batch, or not at all.
Blocking = Literal["call", "batch", "no"]


def pack(tensors: Tensors) -> Any:
    """`Packed`, once it is encoded."""
    return [
        (name, "", (), b"", each)
        if each.nbytes > _INLINE_BYTES or (datatype := DATATYPES[each.dtype]) == "BYTES"
        else (name, datatype, each.shape, each.tobytes(), None)
        for name, each in tensors.items()
    ]


def unpack(packed: Packed) -> Tensors:
    return {
        name: np.ndarray(shape, DTYPES[datatype], data) if datatype else array
        for name, datatype, shape, data, array in packed
    }


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Import(_Message):
    """Answered with the config as the model completes it."""

    path: str
    config: dict[str, Any]


class Initialize(_Message):
    arguments: dict[str, str]


class Item(msgspec.Struct, array_like=True):
    number: int  # they ascend
    inputs: Packed
    outputs: list[str]
    parameters: Parameters
    id: str


class Execute(_Message):
    """Responses that are sent through a sender come apart from the Done, at any time."""

    items: list[Item]


class Cancel(_Message):
    """From the server, it names an item. From the model, it names a call."""

    number: int


class Failure(msgspec.Struct, array_like=True):
    status: int  # HTTP's
    message: str


class Response(_Message):
    """The model's to an item, or the server's to a call. A value is the parameter `value`."""

    number: int
    outputs: Packed | None
    parameters: Parameters
    failure: Failure | None
    is_final: bool


class Done(_Message):
    failure: Failure | None = None
    responses: list[Response] = []
    config: dict[str, Any] | None = None


class Infer(_Message):
    """A call to another model."""

    item: Item  # with the call's number
    model: str
    version: str
    is_decoupled: bool
    # The items of the batch whose `execute` makes it. Empty for a thread or a task of the model's
    # own, which may work for any item or for none.
    parents: list[int]
    blocking: Blocking


class IsReady(_Message):
    number: int
    model: str
    version: str


class AddMetric(_Message):
    """A call, whose number then names the metric."""

    number: int
    name: str
    description: str
    kind: str
    labels: dict[str, str]
    buckets: list[float]


class ReadMetric(_Message):
    number: int
    metric: int


class ChangeMetric(_Message):
    """Not answered."""

    metric: int
    change: Literal["increment", "set", "observe", "remove"]
    value: float = 0


CANCELLED = 499  # as a status

Order: Any = Import | Initialize | Execute
Interrupt: Any = Cancel | Response
FromModel: Any = Response | Done | Cancel | Infer | IsReady | AddMetric | ReadMetric | ChangeMetric
