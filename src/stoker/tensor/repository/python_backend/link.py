"""A model process's end of its sockets. Any of its threads may write, and make calls."""

import asyncio
import itertools
import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Coroutine, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

from stoker.protocol.packets import PIECE_BYTES, PacketReader, encode_packet
from stoker.protocol.predictor import MAX_TENSOR_BYTES, Tensors
from stoker.tensor.call import MAX_UNREAD, size_of, too_many_unread
from stoker.tensor.repository.python_backend import messages
from stoker.tensor.repository.python_backend.messages import Failure, Item, Response

LOOP_THREAD = "stoker-execute"  # the name of the one that runs an async `execute`
FINALIZE_SECONDS = 10  # for a process to end, once the server has closed its sockets

_CALLS_AT_ONCE = 64  # of one batch's `async_exec`; more wait here, and not in a bounded queue
_GONE = Failure(503, "the server has gone")


class Batch:
    def __init__(self, items: list[Item]) -> None:
        self.numbers = [item.number for item in items]
        self._task: asyncio.Task[Any] | None = None
        self._slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def run(self, execution: Coroutine[Any, Any, Any]) -> Any:
        self._task = asyncio.current_task()
        try:
            return await execution
        finally:
            self._task = None  # which holds the responses, and this in its context

    def is_executing(self) -> bool:
        """Whether this code is the batch's `execute`, and no thread or task that it has started."""
        thread = threading.current_thread()
        if thread.name == LOOP_THREAD:
            return self._task is not None and asyncio.current_task() is self._task
        return thread is threading.main_thread()

    def slots_on(self, loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
        return self._slots.setdefault(loop, asyncio.Semaphore(_CALLS_AT_ONCE))


# Tasks inherit it, and keep it while they work for later batches.
current_batch: ContextVar[Batch | None] = ContextVar("current_batch", default=None)


def executing_items() -> list[int]:
    """Those of the batch whose `execute` runs this code."""
    batch = current_batch.get()
    return batch.numbers if batch and batch.is_executing() else []


class Answers:
    """The server's responses to one call. They are dropped once nothing refers to this."""

    def __init__(self, number: int, on_first: Callable[[], None] | None) -> None:
        self.number = number
        self.on_first = on_first  # runs on the reading thread
        self._unread = queue.SimpleQueue[tuple[Response, Tensors, int]]()
        self._bytes_put = self._bytes_taken = 0  # apart, since two threads count them

    @property
    def is_full(self) -> bool:
        unread_bytes = self._bytes_put - self._bytes_taken
        return self._unread.qsize() >= MAX_UNREAD or unread_bytes > MAX_TENSOR_BYTES

    def put(self, response: Response) -> None:
        outputs = messages.unpack(response.outputs or [])
        size = 0 if response.is_final else size_of(outputs)
        self._bytes_put += size
        self._unread.put((response, outputs, size))

    def take(self) -> tuple[Response, Tensors]:
        """Waits for the next response, and returns it with its outputs."""
        response, outputs, size = self._unread.get()
        self._bytes_taken += size
        return response, outputs


class Link:
    def __init__(self, orders: socket.socket, interrupts: socket.socket) -> None:
        self.is_decoupled = False
        self.cancelled: set[int] = set()  # items
        self.postponed: deque[object] = deque()  # for destructors, which may run within `write`
        self._orders = orders
        self._writing = threading.Lock()
        self._numbers = itertools.count()
        self._calls: WeakValueDictionary[int, Answers] = WeakValueDictionary()
        self._awaited: set[Answers] = set()  # which alone may keep their waiting tasks alive
        self._calling = threading.Lock()
        self._is_closed = False
        threading.Thread(target=self._read_interrupts, args=[interrupts], daemon=True).start()

    def orders(self) -> Iterator[Any]:
        return _messages(self._orders, messages.Order)

    def write(self, message: object) -> None:
        parts = encode_packet(message)
        with self._writing:
            try:
                while self.postponed:
                    self._orders.sendall(b"".join(encode_packet(self.postponed.popleft())))
                for part in parts:
                    self._orders.sendall(part)
            except ConnectionError:
                pass

    def call(
        self, message: Callable[[int], object], on_first: Callable[[], None] | None = None
    ) -> Answers:
        """Sends the message, which is made from the call's number."""
        with self._calling:
            answers = Answers(next(self._numbers), on_first)
            self._calls[answers.number] = answers
            self._awaited.add(answers)
            if self._is_closed:
                self._deliver(answers, Response(answers.number, None, {}, _GONE, True))
        self.write(message(answers.number))
        return answers

    def forget_cancelled(self, before: int, still_open: Container[int]) -> None:
        """A cancellation may arrive before its item does, or after the item's last response."""
        self.cancelled -= {n for n in list(self.cancelled) if n < before and n not in still_open}

    def _read_interrupts(self, connection: socket.socket) -> None:
        for message in _messages(connection, messages.Interrupt):
            if isinstance(message, messages.Cancel):
                self.cancelled.add(message.number)
            else:
                self._receive(message)
            del message  # and its tensors
        with self._calling:
            self._is_closed = True
            for answers in list(self._calls.values()):
                self._deliver(answers, Response(answers.number, None, {}, _GONE, True))
        # The server was killed, and neither a long batch nor a thread may keep this process.
        time.sleep(FINALIZE_SECONDS)
        os._exit(1)

    def _receive(self, response: Response) -> None:
        """Ends a call that is too far behind. To pause it could deadlock the callee's instance."""
        if (answers := self._calls.get(number := response.number)) is None:
            return
        if not response.is_final and answers.is_full:
            with self._calling:
                del self._calls[number]
            self.write(messages.Cancel(number))
            response = Response(number, None, {}, Failure(500, too_many_unread("caller")), True)
        self._deliver(answers, response)

    def _deliver(self, answers: Answers, response: Response) -> None:
        answers.put(response)
        on_first, answers.on_first = answers.on_first, None
        if on_first is not None:
            on_first()
        self._awaited.discard(answers)


def _messages(connection: socket.socket, kind: Any) -> Iterator[Any]:
    reader, buffer = PacketReader[Any](kind), memoryview(bytearray(PIECE_BYTES))
    with suppress(ConnectionError):
        while size := connection.recv_into(buffer):
            yield from reader.feed(buffer[:size])


server: Link  # set by the host
