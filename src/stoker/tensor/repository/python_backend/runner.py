"""An instance of a Python model: a process, which is started again if it dies."""

import asyncio
import itertools
import json
import logging
import math
import time
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from stoker.protocol.errors import StokerError, UnavailableError, first_line
from stoker.tensor.call import Call, Runner
from stoker.tensor.kserve.protos import ModelConfig, to_json
from stoker.tensor.repository.checks import check_supported, finish_config
from stoker.tensor.repository.python_backend import messages
from stoker.tensor.repository.python_backend.process import ModelProcess
from stoker.tensor.worker import TensorWorker

logger = logging.getLogger(__name__)

_RESTART_PAUSE_SECONDS = 1  # before a process that died idle, or failed to start, is tried again


class PythonRunner(Runner):
    def __init__(
        self, path: Path, folder: Path, config: ModelConfig, worker: TensorWorker, instance: int
    ) -> None:
        self._path = path
        self._folder = folder
        self._config = config
        self._worker = worker
        self._instance = instance
        self._numbers = itertools.count()
        self._process: ModelProcess | None = None
        self._starting = asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None

    async def start(self, completes_config: bool = False) -> ModelProcess:
        process = ModelProcess(self._config.name, self._worker, self)
        await process.spawn()
        try:
            done = await process.ask(messages.Import(str(self._path), to_json(self._config)))
            if completes_config:
                _adopt(self._config, done.config)
            await process.ask(messages.Initialize(self._arguments()))
        except BaseException:
            process.kill()
            raise
        self._process = process
        self.holds, self.outgoing = process.services.holds, process.services.outgoing
        process.ended.add_done_callback(self._count_restart)
        self._outputs = [entry.name for entry in self._config.output]
        self._states = [state.output_name for state in self._config.sequence_batching.state]
        self._keeper = self._keeper or asyncio.create_task(self._keep_alive())
        return process

    async def run(self, calls: list[Call]) -> None:
        process = self._process
        if process is None or process.ended.done():
            process = await self._restarted()
        items, batch = [], {}
        for call in calls:
            request, number = call.request, next(self._numbers)
            outputs = [*(request.outputs or self._outputs), *self._states]
            inputs = messages.pack(call.inputs)
            items.append(messages.Item(number, inputs, outputs, request.parameters, request.id))
            batch[number] = call
            call.runner, call.on_abandon = self, partial(process.cancel, number)
        self.busy_since = time.monotonic()
        try:
            await process.execute(items, batch)
        finally:
            self.busy_since = math.inf

    async def close(self) -> None:
        if self._keeper is not None:
            self._keeper.cancel()
        if self._process is not None:
            await self._process.stop()

    async def _restarted(self) -> ModelProcess:
        async with self._starting:
            if self._process is not None and not self._process.ended.done():
                return self._process
            try:
                return await self.start()
            except StokerError as error:
                raise UnavailableError(f"the model cannot be started again: {error}") from None

    def _count_restart(self, ended: object) -> None:
        self.num_restarts += 1

    async def _keep_alive(self) -> None:
        while self._process is not None:
            logger.warning("Starting again, since %s", await asyncio.shield(self._process.ended))
            await asyncio.sleep(_RESTART_PAUSE_SECONDS)
            try:
                await self._restarted()
            except StokerError as error:  # the next request tries again
                logger.warning("%s: %s", self._config.name, error)
                self._keeper = None
                return

    def _arguments(self) -> dict[str, str]:
        name = self._config.name
        return {
            "model_config": json.dumps(to_json(self._config)),
            "model_instance_kind": "CPU",
            "model_instance_name": f"{name}_0_{self._instance}",
            "model_instance_device_id": "0",
            "model_repository": str(self._folder.parent),
            "model_version": self._folder.name,
            "model_name": name,
        }


async def start_python_model(
    path: Path, folder: Path, config: ModelConfig, worker: TensorWorker
) -> list[PythonRunner]:
    """Starts a process for each instance. The first completes `config`, in place."""
    new_runner = partial(PythonRunner, path, folder, config, worker)
    runners = [new_runner(0)]
    try:
        await runners[0].start(completes_config=True)
        runners += map(new_runner, range(1, finish_config(config)))
        for runner in runners[1:]:
            await runner.start()
    except BaseException:
        await asyncio.gather(*(runner.close() for runner in runners))
        raise
    return runners


def _adopt(config: ModelConfig, completed: Any) -> None:
    config.Clear()
    try:
        json_format.ParseDict(completed, config)
    except json_format.ParseError as error:
        raise StokerError(f"auto_complete_config made a bad config: {first_line(error)}") from None
    check_supported(config)
    finish_config(config)
