"""The server's side of a model's process, which it starts again if it dies."""

import asyncio
import itertools
import json
import logging
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from stoker.protocol.errors import StokerError, UnavailableError, error_of_status, first_line
from stoker.protocol.packets import PacketReader, encode_packet
from stoker.tensor.call import Call
from stoker.tensor.kserve.protos import ModelConfig, to_json
from stoker.tensor.repository.checks import check_supported, finish_config
from stoker.tensor.repository.python_backend import messages

logger = logging.getLogger(__name__)

_HOST = f"{__package__}.host"
_FINALIZE_SECONDS = 10
_RESTART_PAUSE_SECONDS = 1  # before a process that died idle, or failed to start, is tried again


class _Process(asyncio.Protocol):
    def __init__(self, name: str) -> None:
        self.calls: dict[int, Call] = {}  # by number, until their last response
        self._name = name
        self._reader = PacketReader[Any](messages.FromModel)
        self._reply: asyncio.Future[messages.Done] | None = None
        self._asked: set[int] = set()  # the calls of the batch that is running
        self.ended: asyncio.Task[StokerError]

    async def spawn(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # Not through the event loop, whose fork() would run gRPC's fork handlers. -P keeps the
            # working directory off the model's import path.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", _HOST, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_connection(lambda: self, sock=ours)
        self.ended = asyncio.create_task(self._wait())

    async def ask(self, message: object) -> messages.Done:
        if self.ended.done():
            raise self.ended.result()
        self._reply = asyncio.get_running_loop().create_future()
        self._write(message)
        try:
            done = await self._reply
        finally:
            self._reply = None  # which holds the outputs
        if done.failure is not None:
            raise error_of_status(done.failure.status, done.failure.message)
        return done

    async def execute(self, items: list[messages.Item], calls: list[Call]) -> None:
        self._asked = {item.number for item in items}
        self.calls.update((item.number, call) for item, call in zip(items, calls, strict=True))
        try:
            await self.ask(messages.Execute(items))
        except StokerError:
            for item in items:
                self.calls.pop(item.number, None)
            raise
        finally:
            self._asked = set()

    async def stop(self) -> None:
        if not self._transport.is_closing():
            self._transport.write_eof()
        await asyncio.wait([self.ended], timeout=_FINALIZE_SECONDS)
        self.kill()
        await self.ended

    def kill(self) -> None:
        self._child.kill()

    def cancel(self, number: int) -> None:
        if self.calls.pop(number, None):
            self._write(messages.Cancel(number))

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            is_done = isinstance(message, messages.Done)
            for response in message.responses if is_done else [message]:
                self._deliver(response)
            if is_done and self._reply is not None and not self._reply.done():
                self._reply.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        # Threads of the model's can keep a process alive that no longer answers.
        asyncio.get_running_loop().call_later(1, self.kill)

    def _write(self, message: object) -> None:
        if not self._transport.is_closing():
            for part in encode_packet(message):
                self._transport.write(part)

    def _deliver(self, response: messages.Response) -> None:
        if (call := self.calls.get(response.number)) is None:
            return
        if response.failure is not None:
            call.finish(error_of_status(response.failure.status, response.failure.message))
        elif response.outputs is not None:
            call.send(response.outputs, response.parameters)
        if response.is_final:
            del self.calls[response.number]
            call.finish()
        elif call.is_finished:
            self.cancel(response.number)

    async def _wait(self) -> StokerError:
        exit_: Future[int] = Future()
        exit_.set_running_or_notify_cancel()
        threading.Thread(target=lambda: exit_.set_result(self._child.wait()), daemon=True).start()
        status = await asyncio.wrap_future(exit_)
        await asyncio.sleep(0.01)  # for its last responses
        self._transport.abort()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        error = StokerError(f"the process of the model {self._name!r} ended with {how}")
        for number in self.calls.keys() - self._asked:
            self.calls.pop(number).finish(error)
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(error)
        return error


class PythonRunner:
    def __init__(self, path: Path, folder: Path, config: ModelConfig, instance: int) -> None:
        self._path = path
        self._folder = folder
        self._config = config
        self._instance = instance
        self._numbers = itertools.count()
        self._process: _Process | None = None
        self._starting = asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None

    async def start(self, completes_config: bool = False) -> _Process:
        process = _Process(self._config.name)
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
        self._keeper = self._keeper or asyncio.create_task(self._keep_alive())
        return process

    async def run(self, calls: list[Call]) -> None:
        process = self._process
        if process is None or process.ended.done():
            process = await self._restarted()
        items = []
        for call in calls:
            request, number = call.request, next(self._numbers)
            outputs = list(request.outputs) or [entry.name for entry in self._config.output]
            items.append(
                messages.Item(number, call.inputs, outputs, request.parameters, request.id)
            )
            call.on_abandon = partial(process.cancel, number)
        await process.execute(items, calls)

    async def close(self) -> None:
        if self._keeper is not None:
            self._keeper.cancel()
        if self._process is not None:
            await self._process.stop()

    async def _restarted(self) -> _Process:
        async with self._starting:
            if self._process is not None and not self._process.ended.done():
                return self._process
            try:
                return await self.start()
            except StokerError as error:
                raise UnavailableError(f"the model cannot be started again: {error}") from None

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


async def start_python_model(path: Path, folder: Path, config: ModelConfig) -> list[PythonRunner]:
    """Starts a process for each instance. The first completes `config`, in place."""
    runners = [PythonRunner(path, folder, config, 0)]
    try:
        await runners[0].start(completes_config=True)
        runners += (PythonRunner(path, folder, config, n) for n in range(1, finish_config(config)))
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
