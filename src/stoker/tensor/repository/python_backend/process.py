"""The server's end of a model's process."""

import asyncio
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from typing import Any

from stoker.protocol.errors import StokerError, error_of_status
from stoker.protocol.packets import PacketReader, encode_packet
from stoker.tensor.call import Call, Runner
from stoker.tensor.repository.python_backend import messages
from stoker.tensor.repository.python_backend.link import FINALIZE_SECONDS
from stoker.tensor.repository.python_backend.services import Services
from stoker.tensor.worker import TensorWorker

_HOST = f"{__package__}.host"


class _Interrupts(asyncio.Protocol):
    def __init__(self) -> None:
        self.has_room = asyncio.Event()
        self.has_room.set()

    def pause_writing(self) -> None:
        self.has_room.clear()

    def resume_writing(self) -> None:
        self.has_room.set()


class ModelProcess(asyncio.Protocol):
    def __init__(self, name: str, worker: TensorWorker, instance: Runner) -> None:
        self._flow = _Interrupts()
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._reader = PacketReader[Any](messages.FromModel)
        self._reply: asyncio.Future[messages.Done] | None = None
        self._calls: dict[int, Call] = {}  # by number, until their last response
        self._batch: dict[int, Call] = {}  # the one that is running
        self.services = Services(
            worker, instance, self._calls, self._interrupt, self._flow.has_room
        )
        self.ended: asyncio.Task[StokerError]

    async def spawn(self) -> None:
        (orders, first), (interrupts, second) = socket.socketpair(), socket.socketpair()
        with first, second:
            theirs = first.fileno(), second.fileno()
            # Not through the event loop, whose fork() would run grpcio's fork handlers. -P keeps
            # the working directory off the model's import path.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", _HOST, *map(str, theirs)],
                stdin=subprocess.DEVNULL,
                pass_fds=theirs,
            )
        self._orders, _ = await self._loop.create_connection(lambda: self, sock=orders)
        self._interrupts, _ = await self._loop.create_connection(
            lambda: self._flow, sock=interrupts
        )
        self.ended = asyncio.create_task(self._wait())

    async def ask(self, order: object) -> messages.Done:
        if self.ended.done():
            raise self.ended.result()
        self._reply = self._loop.create_future()
        _write(self._orders, order)
        try:
            done = await self._reply
        finally:
            self._reply = None  # which holds the outputs
        if done.failure is not None:
            raise error_of_status(done.failure.status, done.failure.message)
        return done

    async def execute(self, items: list[messages.Item], batch: dict[int, Call]) -> None:
        self._batch = batch
        self._calls.update(batch)
        for number, call in batch.items():
            if call.is_finished:  # its caller left after the batch was formed
                self.cancel(number)
        try:
            await self.ask(messages.Execute(items))
        except StokerError:
            for number in batch:
                self._calls.pop(number, None)
                self.services.forget(number)
            raise
        finally:
            self._batch = {}

    async def stop(self) -> None:
        if not self._orders.is_closing():
            self._orders.write_eof()
        await asyncio.wait([self.ended], timeout=FINALIZE_SECONDS)
        self.kill()
        await self.ended

    def kill(self) -> None:
        self._child.kill()

    def cancel(self, number: int) -> None:
        if self._calls.pop(number, None):
            self._interrupt(messages.Cancel(number))
            self.services.abandon(number)

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            if isinstance(message, messages.Done):
                for response in message.responses:
                    self._deliver(response)
                self._batch = {}  # at once, since a thread's call may follow in this read
                if self.services.holds:
                    self.services.end_batch()
                if self._reply is not None and not self._reply.done():
                    self._reply.set_result(message)
            elif isinstance(message, messages.Response):
                self._deliver(message)
            elif isinstance(message, messages.Infer):
                self.services.begin_call(message, self._batch)
            else:
                self.services.handle(message)

    def connection_lost(self, exc: Exception | None) -> None:
        # Threads of the model's can keep a process alive that no longer answers.
        self._loop.call_later(1, self.kill)

    def _interrupt(self, message: object) -> None:
        _write(self._interrupts, message)

    def _deliver(self, response: messages.Response) -> None:
        if (call := self._calls.get(response.number)) is None:
            if response.is_final:
                self.services.forget(response.number)
            return
        if response.failure is not None:
            call.finish(error_of_status(response.failure.status, response.failure.message))
        elif response.outputs is not None:
            call.send(messages.unpack(response.outputs), response.parameters, response.is_final)
        if response.is_final:
            del self._calls[response.number]
            call.finish()
            self.services.cancel_unwanted()
        elif call.is_finished:
            self.cancel(response.number)

    async def _wait(self) -> StokerError:
        exit_: Future[int] = Future()
        exit_.set_running_or_notify_cancel()
        threading.Thread(target=lambda: exit_.set_result(self._child.wait()), daemon=True).start()
        status = await asyncio.wrap_future(exit_)
        await asyncio.sleep(0.01)  # for its last responses
        self._orders.abort()
        self._interrupts.abort()
        self.services.close()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        error = StokerError(f"the process of the model {self._name!r} ended with {how}")
        for number in self._calls.keys() - self._batch.keys():
            self._calls.pop(number).finish(error)
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(error)
        return error


def _write(transport: asyncio.Transport, message: object) -> None:
    if not transport.is_closing():
        for part in encode_packet(message):
            transport.write(part)
