"""Triton's requests and responses: those that a model is given, and those that it makes."""

import asyncio
import json
import operator
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from stoker.protocol.predictor import Parameters
from stoker.tensor.repository.python_backend import link, messages
from stoker.tensor.repository.python_backend.errors import (
    TritonError,
    TritonModelException,
    error_of,
    failure_of,
)
from stoker.tensor.repository.python_backend.messages import Item, Response, pack, unpack
from stoker.tensor.repository.python_backend.tensor import Tensor, arrays_of, as_text

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2

# Triton keeps these for itself, and shows them through methods of their own.
_RESERVED = ("sequence_id", "sequence_start", "sequence_end", "priority", "timeout")


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._tensors = list(output_tensors or ())
        is_plain = error is not None and not isinstance(error, TritonError)
        self._error: Any = TritonError(str(error)) if is_plain else error
        self._parameters = _checked(parameters) if parameters else {}

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> Any:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def _message(self, number: int, is_final: bool) -> Response:
        if self._error is not None:
            return Response(number, None, {}, failure_of(self._error), is_final)
        return Response(number, pack(arrays_of(self._tensors)), self._parameters, None, is_final)


class InferenceResponseSender:
    def __init__(self, number: int) -> None:
        self._number = number
        self._is_closed = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self._is_closed:
            raise TritonModelException("the response sender has been closed")
        is_final = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if response is not None:
            link.server.write(response._message(self._number, is_final))
        elif is_final:
            link.server.write(Response(self._number, None, {}, None, True))
        else:
            raise TritonModelException("send needs a response, or the final flag")
        self._is_closed = is_final

    def is_cancelled(self) -> bool:
        return self._number in link.server.cancelled


class ResponseIterator:
    """A decoupled call's responses. The last is empty if the callee sent its final flag alone."""

    def __init__(self, answers: link.Answers) -> None:
        self._answers = answers
        self._is_over = False

    def __iter__(self) -> "ResponseIterator":
        return self

    def __next__(self) -> InferenceResponse:
        if self._is_over:
            raise StopIteration
        answer, outputs = self._answers.take()
        self._is_over = answer.is_final
        tensors = [Tensor(*pair) for pair in outputs.items()]
        error = error_of(answer.failure) if answer.failure else None
        return InferenceResponse(tensors, error, answer.parameters)

    def cancel(self) -> None:
        link.server.write(messages.Cancel(self._answers.number))


class InferenceTrace:
    def get_context(self) -> None:
        """There is no tracing."""


class InferenceRequest:
    _sender: InferenceResponseSender | None = None  # only on one that the model is given
    _model = _version = ""

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] | None = None,
        requested_output_names: Collection[str] | None = None,
        model_name: str | bytes | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: object = None,
        trace: object = None,
        parameters: Parameters | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("InferenceRequest needs model_name, inputs and requested_output_names")
        if not all(isinstance(each, Tensor) for each in inputs):
            raise TypeError("the inputs of an InferenceRequest must be Tensor objects")
        if isinstance(requested_output_names, str):
            raise TypeError("requested_output_names must be a list of names")
        self._model, self._id = as_text(model_name), as_text(request_id)
        self._version = str(model_version) if operator.index(model_version) >= 0 else ""
        self._arrays = arrays_of(inputs)
        self._outputs = list(map(as_text, requested_output_names))
        self._parameters = _checked(parameters or {})
        if correlation_id:
            is_text = isinstance(correlation_id, str)
            self._parameters["sequence_id"] = (as_text if is_text else int)(correlation_id)
        if timeout:
            self._parameters["timeout"] = operator.index(timeout)
        self.set_flags(flags)

    @classmethod
    def _given(cls, item: Item) -> "InferenceRequest":
        self = object.__new__(cls)
        self._id, self._parameters, self._outputs = item.id, item.parameters, item.outputs
        self._arrays = unpack(item.inputs)
        self._sender = InferenceResponseSender(item.number)
        return self

    def inputs(self) -> list[Tensor]:
        return [Tensor(name, array) for name, array in self._arrays.items()]

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> Any:
        return self._parameters.get("sequence_id", 0)

    def flags(self) -> int:
        start, end = (bool(self._parameters.get(f"sequence_{key}")) for key in ("start", "end"))
        return start | end << 1

    def set_flags(self, flags: int) -> None:
        for bit, name in enumerate(("sequence_start", "sequence_end")):
            if flags >> bit & 1:
                self._parameters[name] = True
            else:
                self._parameters.pop(name, None)

    def timeout(self) -> Any:
        return self._parameters.get("timeout", 0)

    def parameters(self) -> str:
        own = {name: each for name, each in self._parameters.items() if name not in _RESERVED}
        return json.dumps(own, separators=(",", ":"))

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            raise TritonModelException("only a request that the model is given has a sender")
        return self._sender

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        responses = ResponseIterator(self._send(decoupled, link.executing_items()))
        return responses if decoupled else next(responses)

    def async_exec(self, decoupled: bool = False) -> "asyncio.Task[Any]":
        """As in Triton, the call begins whether or not it is awaited."""
        loop = asyncio.get_running_loop()
        return loop.create_task(self._exec_async(decoupled, link.executing_items()))

    async def _exec_async(
        self, decoupled: bool, parents: list[int]
    ) -> InferenceResponse | ResponseIterator:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the model has closed a loop of its own
                loop.call_soon_threadsafe(arrived.set)

        batch = link.current_batch.get()
        async with batch.slots_on(loop) if batch else nullcontext():
            responses = ResponseIterator(self._send(decoupled, parents, wake))
            try:
                await arrived.wait()
            except asyncio.CancelledError:
                responses.cancel()
                raise
        return responses if decoupled else next(responses)

    def _send(
        self, decoupled: bool, parents: list[int], on_first: Callable[[], None] | None = None
    ) -> link.Answers:
        """Without `on_first`, the thread is going to wait for the answers."""
        is_on_loop = threading.current_thread().name == link.LOOP_THREAD
        blocking: messages.Blocking = "no"
        if is_on_loop and on_first is None:
            blocking = "call"
        elif parents and not (is_on_loop and link.server.is_decoupled):
            blocking = "batch"

        def message(number: int) -> messages.Infer:
            item = Item(number, pack(self._arrays), self._outputs, self._parameters, self._id)
            return messages.Infer(
                item, self._model, self._version, bool(decoupled), parents, blocking
            )

        return link.server.call(message, on_first)


def _checked(parameters: Parameters) -> Parameters:
    if not isinstance(parameters, dict) or not all(
        isinstance(name, str) and isinstance(value, bool | int | float | str)
        for name, value in parameters.items()
    ):
        raise TritonModelException("parameters must map names to numbers, strings or booleans")
    return {str(name): _plain(value) for name, value in parameters.items()}


def _plain(value: Any) -> Any:
    """NumPy's own floats and strings are instances of Python's, but cannot be encoded."""
    return value.item() if isinstance(value, np.generic) else value
