"""Runs a user's function, async function or generator as a model."""

import asyncio
import inspect
import logging
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from typing import Any

import numpy as np

from stoker.protocol.datatypes import DATATYPES, DTYPES, Tensor, as_tensor, check_range
from stoker.protocol.errors import StokerError, UnavailableError, first_line
from stoker.protocol.predictor import ModelInfo, Tensors, TensorSpec
from stoker.tensor.call import Call, Runner, send_outputs, stack_inputs
from stoker.tensor.signature import fits

logger = logging.getLogger(__name__)

Function = Callable[..., Any]

_END = object()


def is_async(function: Function) -> bool:
    return _is(function, inspect.iscoroutinefunction) or _is(function, inspect.isasyncgenfunction)


def is_generator(function: Function) -> bool:
    return _is(function, inspect.isgeneratorfunction) or _is(function, inspect.isasyncgenfunction)


def _is(function: Function, test: Callable[[Any], bool]) -> bool:
    return any(map(test, (function, inspect.unwrap(function), type(function).__call__)))


class FunctionRunner(Runner):
    """Async code runs on the server's event loop, and other code on `num_threads` threads."""

    def __init__(
        self, function: Function, info: ModelInfo, num_threads: int, takes_parameters: bool
    ) -> None:
        self._function = function
        self._info = info
        self._takes_parameters = takes_parameters
        self._is_async = is_async(function)
        self._threads = ThreadPoolExecutor(num_threads, f"stoker-{info.name}")

    async def run(self, calls: list[Call]) -> None:
        if self._info.is_decoupled:
            (call,) = calls
            async with aclosing(self._results(call)) as results:
                async for outputs in results:
                    call.send(outputs)
                    await call.wait_until_read()
                    if call.is_finished:
                        break
            call.finish()
            return
        if self._is_async:
            with self._model_errors():
                result = await self._call(calls)
            outputs = self._outputs(result)
        else:
            outputs = await self._on_thread(lambda: self._outputs(self._call(calls)))
        send_outputs(calls, outputs, self._info.max_batch_size > 0)

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _call(self, calls: list[Call]) -> Any:
        arguments = stack_inputs(calls)
        if self._takes_parameters:
            arguments["parameters"] = dict(calls[0].request.parameters)
        return self._function(**arguments)

    async def _results(self, call: Call) -> AsyncGenerator[Tensors, None]:
        """A generator's outputs, copied, since it may go on to change what it has yielded."""
        if self._is_async:
            with self._model_errors():
                async with aclosing(self._call([call])) as results:
                    async for result in results:
                        yield _copied(self._outputs(result))
            return
        generator = await self._on_thread(lambda: self._call([call]))
        try:
            while (result := await self._on_thread(lambda: next(generator, _END))) is not _END:
                yield _copied(self._outputs(result))
        finally:
            with suppress(RuntimeError):
                self._threads.submit(generator.close)

    async def _on_thread(self, work: Callable[[], Any]) -> Any:
        def guarded() -> Any:
            with self._model_errors():
                return work()

        try:
            running = asyncio.get_running_loop().run_in_executor(self._threads, guarded)
        except RuntimeError:  # Python stops its thread pools before it runs atexit's functions
            raise UnavailableError("the server is shutting down") from None
        return await running

    @contextmanager
    def _model_errors(self) -> Iterator[None]:
        try:
            yield
        except StokerError:
            raise
        except (Exception, SystemExit) as error:
            logger.exception("The model %r failed", self._info.name)
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise StokerError(f"the model {self._info.name!r} failed: {cause}") from None

    def _outputs(self, result: Any) -> Tensors:
        specs = {spec.name: spec for spec in self._info.outputs}
        if not isinstance(result, Mapping):
            values = [result] if len(specs) == 1 else result
            if not isinstance(values, tuple | list) or len(values) != len(specs):
                raise StokerError(f"the model must return {', '.join(specs)}, as a dict or a tuple")
            result = dict(zip(specs, values, strict=True))
        if result.keys() - specs.keys() or (
            len(result) < len(specs) and not self._info.is_decoupled
        ):
            raise StokerError(f"the model returned {list(result)}, not {list(specs)}")
        return {name: _conformed(value, specs[name]) for name, value in result.items()}


def _conformed(value: object, spec: TensorSpec) -> Tensor:
    dtype = DTYPES[spec.datatype]
    try:
        tensor = as_tensor(value)
        if tensor.dtype != dtype:
            is_integer = tensor.dtype.kind in "biu" and dtype.kind in "iu"
            is_real = not tensor.dtype.hasobject and spec.datatype[:2] in ("FP", "BF")
            if tensor.size and not (is_integer or is_real):
                raise TypeError(f"it is {DATATYPES[tensor.dtype]}")
            if is_integer and tensor.size:
                check_range(spec.name, int(tensor.min()), int(tensor.max()), dtype)
            tensor = tensor.astype(dtype)
    except (TypeError, ValueError) as error:
        raise StokerError(
            f"the model's output {spec.name!r} is no {spec.datatype}: {error}"
        ) from None
    if not fits(tensor.shape, spec.shape):
        raise StokerError(
            f"the model gave {spec.name!r} the shape {list(tensor.shape)}, not {list(spec.shape)}"
        )
    return tensor


def _copied(tensors: Tensors) -> Tensors:
    return {name: np.array(tensor) for name, tensor in tensors.items()}
