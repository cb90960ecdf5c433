"""Triton's ensembles, which chain other models: each step runs once its inputs exist."""

import asyncio
from typing import Any

from stoker.protocol.errors import ModelNotReadyError, StokerError, error_of_status, http_status
from stoker.protocol.predictor import InferRequest, ModelInfo, Tensors, TensorSpec
from stoker.tensor.call import Call, Runner
from stoker.tensor.kserve.protos import ModelConfig, datatype_of
from stoker.tensor.nesting import caller_within
from stoker.tensor.worker import TensorWorker

CONCURRENT_CALLS = 1024  # many, since its steps do the queueing and the batching


def step_version(step: Any) -> str:
    return str(step.model_version) if step.model_version > 0 else ""


class EnsembleRunner(Runner):
    def __init__(self, config: ModelConfig, infos: list[ModelInfo], worker: TensorWorker) -> None:
        """`infos` describes each step's model."""
        self._worker = worker
        self._steps = _ordered(config, infos)

    async def run(self, calls: list[Call]) -> None:
        (call,) = calls
        values: Tensors = dict(call.inputs)
        producers: dict[str, asyncio.Task[None]] = {}  # by the ensemble's name for a tensor
        tasks = []
        for step in self._steps:
            needed = {producers[name] for name in step.input_map.values() if name in producers}
            tasks.append(asyncio.create_task(self._run_step(step, needed, values, call)))
            producers |= dict.fromkeys(step.output_map.values(), tasks[-1])

        def cancel() -> None:
            for task in tasks:
                task.cancel()

        call.on_abandon = cancel
        try:
            await asyncio.gather(*tasks)
        except asyncio.CancelledError:
            if not call.is_finished:
                raise
        finally:
            cancel()
        call.send(values)
        call.finish()

    async def close(self) -> None:
        """Does nothing: the steps' models are loaded and unloaded by themselves."""

    async def _run_step(
        self, step: Any, needed: set[asyncio.Task[None]], values: Tensors, call: Call
    ) -> None:
        await asyncio.gather(*needed)
        if call.is_finished:
            return
        inputs = {own: values[name] for own, name in step.input_map.items() if name in values}
        outputs = dict.fromkeys(step.output_map, 0)
        request = InferRequest(
            step.model_name,
            step_version(step),
            inputs,
            outputs,
            call.request.parameters,
            call.request.id,
        )
        try:
            response = await self._worker.infer(request, caller_within([call]))
        except StokerError as error:
            status = 503 if isinstance(error, ModelNotReadyError) else http_status(error)
            raise error_of_status(status, f"in the step {step.model_name!r}, {error}") from None
        values |= {step.output_map[own]: tensor for own, tensor in response.outputs.items()}


def _ordered(config: ModelConfig, infos: list[ModelInfo]) -> list[Any]:
    """The steps, each after those that feed it. Checks that their names and datatypes match."""
    types = {entry.name: datatype_of(entry.data_type) for entry in config.input}
    waiting = list(zip(config.ensemble_scheduling.step, infos, strict=True))
    ordered = []
    while waiting:
        ready = (pair for pair in waiting if types.keys() >= set(pair[0].input_map.values()))
        if (pair := next(ready, None)) is None:
            missing = set(waiting[0][0].input_map.values()) - types.keys()
            raise StokerError(f"no input and no earlier step gives the tensor {min(missing)!r}")
        waiting.remove(pair)
        step, info = pair
        _check_step(step, info, config.max_batch_size, types)
        for own, name in step.output_map.items():
            if name in types:
                raise StokerError(f"the tensor {name!r} comes from two places")
            types[name] = _spec(info, info.outputs, own).datatype
        ordered.append(step)
    for entry in config.output:
        if types.get(entry.name) != (wanted := datatype_of(entry.data_type)):
            raise StokerError(f"no step gives the output {entry.name!r} as {wanted}")
    return ordered


def _check_step(step: Any, info: ModelInfo, max_batch_size: int, types: dict[str, str]) -> None:
    if info.is_decoupled:
        raise StokerError(f"the step {info.name!r} is decoupled, which is not supported")
    if 0 < info.max_batch_size < max_batch_size:
        raise StokerError(f"the step {info.name!r} takes batches of only {info.max_batch_size}")
    for own, name in step.input_map.items():
        if (wanted := _spec(info, info.inputs, own).datatype) != types[name]:
            raise StokerError(f"{name!r} is {types[name]}, but {info.name!r} takes it as {wanted}")
    for spec in info.inputs:
        if not spec.is_optional and spec.name not in step.input_map:
            raise StokerError(f"the step {info.name!r} is not given its input {spec.name!r}")


def _spec(info: ModelInfo, specs: tuple[TensorSpec, ...], name: str) -> TensorSpec:
    for spec in specs:
        if spec.name == name:
            return spec
    raise StokerError(f"the step {info.name!r} has no tensor {name!r}")
