"""A model's process. It ends, after `finalize`, when the server closes the socket."""

import ast
import asyncio
import importlib.util
import inspect
import json
import logging
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from stoker.protocol.errors import StokerError, first_line
from stoker.protocol.packets import PIECE_BYTES, PacketReader, encode_packet
from stoker.tensor.repository.python_backend import messages, utils
from stoker.tensor.repository.python_backend.messages import Done, Failure
from stoker.utils.logs import set_up_logging

logger = logging.getLogger("stoker.model")

_UTILS = "triton_python_backend_utils"


class Host:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._writing = threading.Lock()  # a decoupled model may send from any thread
        self._model: Any = None
        self._is_initialized = self._is_decoupled = False
        self._senders: WeakValueDictionary[int, utils.InferenceResponseSender]
        self._senders = WeakValueDictionary()
        self._loop: asyncio.AbstractEventLoop | None = None

    def serve(self) -> None:
        incoming = self._incoming()
        while (message := next(incoming, None)) is not None:
            self._answer(message)
            if self._is_decoupled and isinstance(message, messages.Initialize):
                incoming = _in_background(incoming)  # so that a cancellation reaches a running call
            del message  # and its tensors, before the next arrive
        if self._is_initialized and hasattr(self._model, "finalize"):
            self._model.finalize()

    def _incoming(self) -> Iterator[Any]:
        reader = PacketReader[Any](messages.ToModel)
        with suppress(ConnectionError):
            while chunk := self._connection.recv(PIECE_BYTES):
                yield from filter(self._needs_answer, reader.feed(chunk))

    def _needs_answer(self, message: Any) -> bool:
        if isinstance(message, messages.Cancel):
            if sender := self._senders.get(message.number):
                sender._is_cancelled = True
            return False
        return True

    def _answer(self, message: Any) -> None:
        try:
            match message:
                case messages.Execute():
                    self._write(self._execute(message.items))
                case messages.Import():
                    self._write(Done(config=self._import(Path(message.path), message.config)))
                case messages.Initialize():
                    self._write(self._initialize(message.arguments))
        except StokerError as error:
            self._write(Done(Failure(500, str(error))))
        except Exception as error:
            logger.exception("The model failed")
            self._write(Done(Failure(500, f"{type(error).__name__}: {first_line(error)}")))

    def _write(self, message: object) -> None:
        parts = encode_packet(message)
        with self._writing, suppress(ConnectionError):
            for part in parts:
                self._connection.sendall(part)

    def _import(self, path: Path, config: dict[str, Any]) -> dict[str, Any]:
        if lacking := _unsupported_uses(ast.parse(path.read_bytes(), path.name)):
            raise StokerError(
                f"{path.name} uses {', '.join(sorted(lacking))} from {_UTILS}, which is not "
                "supported; `stoker triton-worker` serves such a model through Triton"
            )
        sys.modules[_UTILS] = utils
        utils._model_dir = str(path.parent)
        sys.path[:0] = [str(path.parent), str(path.parent.parent)]
        spec = importlib.util.spec_from_file_location(path.stem, path)
        if spec is None or spec.loader is None:
            raise StokerError(f"{path.name} is no Python file")
        module = sys.modules.setdefault(path.stem, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        kind = getattr(module, "TritonPythonModel", None)
        if kind is None or not hasattr(kind, "execute"):
            raise StokerError(f"{path.name} needs a class TritonPythonModel with an execute method")
        self._model = kind()
        if hasattr(kind, "auto_complete_config"):
            given = utils.ModelConfig(json.dumps(config))
            config = (self._model.auto_complete_config(given) or given).as_dict()
        return config

    def _initialize(self, arguments: dict[str, str]) -> Done:
        config = json.loads(arguments["model_config"])
        self._is_decoupled = utils.using_decoupled_model_transaction_policy(config)
        if hasattr(self._model, "initialize"):
            self._model.initialize(arguments)
        self._is_initialized = True
        return Done()

    def _execute(self, items: list[messages.Item]) -> Done:
        senders = [utils.InferenceResponseSender(item.number, self._write) for item in items]
        if self._is_decoupled:
            self._senders.update((sender._number, sender) for sender in senders)
        responses = self._model.execute(list(map(utils.InferenceRequest, items, senders)))
        if inspect.iscoroutine(responses):
            running = asyncio.run_coroutine_threadsafe(responses, self._event_loop())
            if self._is_decoupled:  # such calls overlap
                running.add_done_callback(lambda done: _report(done.exception(), senders))
                return Done()
            responses = running.result()
        if responses is None and (self._is_decoupled or all(s._is_closed for s in senders)):
            return Done()
        if self._is_decoupled:
            raise StokerError("the execute method of a decoupled model must return None")
        if not isinstance(responses, list | tuple) or len(responses) != len(items):
            raise StokerError(f"execute must return a list of {len(items)} responses")
        pairs = [pair for pair in zip(senders, responses, strict=True) if not pair[0]._is_closed]
        if not all(isinstance(response, utils.InferenceResponse) for _, response in pairs):
            raise StokerError("execute must return an InferenceResponse for each request")
        return Done(responses=[each._message(sender._number, True) for sender, each in pairs])

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self._loop


def _report(error: BaseException | None, senders: list[utils.InferenceResponseSender]) -> None:
    if error is not None:
        logger.error("The model failed", exc_info=error)
        failure = utils.InferenceResponse(error=f"{type(error).__name__}: {first_line(error)}")
        for sender in senders:
            if not sender._is_closed:
                sender.send(failure, utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _in_background(items: Iterator[Any]) -> Iterator[Any]:
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def pump() -> None:
        for item in items:
            ready.put(item)
        ready.put(None)

    threading.Thread(target=pump, daemon=True).start()
    get: Callable[[], Any] = ready.get
    return iter(get, None)


def _unsupported_uses(tree: ast.AST) -> set[str]:
    """The parts of Triton's module that the source uses and Stoker lacks, found before loading."""
    nodes = list(ast.walk(tree))
    imports = (alias for node in nodes if isinstance(node, ast.Import) for alias in node.names)
    aliases = {alias.asname or alias.name for alias in imports if alias.name == _UTILS}

    def used(node: ast.AST) -> str | None:
        match node:
            case ast.Attribute(value=ast.Name(id=name), attr=attribute) if name in aliases:
                return attribute
        return None

    lacking = {name for name in map(used, nodes) if name and not hasattr(utils, name)}
    if any(isinstance(node, ast.Call) and used(node.func) == "InferenceRequest" for node in nodes):
        lacking.add("InferenceRequest (business logic scripting)")
    return lacking


def main() -> None:
    # A signal to the whole group is for the server, which lets running requests finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        # Else waking it takes the processor from the server, which has the next batch to read.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    set_up_logging()
    connection = socket.socket(fileno=int(sys.argv.pop()))
    connection.set_inheritable(False)
    Host(connection).serve()


if __name__ == "__main__":
    main()
