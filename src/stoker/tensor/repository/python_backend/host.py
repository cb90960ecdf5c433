"""A model's process. It ends, after `finalize`, when the server closes the socket."""

import ast
import asyncio
import inspect
import json
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from stoker.protocol.errors import StokerError, first_line
from stoker.tensor.repository.python_backend import link, messages, utils
from stoker.tensor.repository.python_backend.inference import (
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceRequest,
    InferenceResponse,
    InferenceResponseSender,
)
from stoker.tensor.repository.python_backend.messages import Done, Failure
from stoker.utils.logs import set_up_logging

logger = logging.getLogger("stoker.model")

_UTILS = "triton_python_backend_utils"


class Host:
    def __init__(self, server: link.Link) -> None:
        self._server = server
        self._write = server.write
        self._model: Any = None
        self._is_initialized = False
        self._senders: WeakValueDictionary[int, InferenceResponseSender] = WeakValueDictionary()
        self._loop: asyncio.AbstractEventLoop | None = None

    def serve(self) -> None:
        for message in self._server.orders():
            self._answer(message)
            del message  # and its tensors, before the next arrive
        if self._is_initialized and hasattr(self._model, "finalize"):
            self._model.finalize()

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

    def _import(self, path: Path, config: dict[str, Any]) -> dict[str, Any]:
        if lacking := _unsupported_uses(ast.parse(path.read_bytes(), path.name)):
            raise StokerError(
                f"{path.name} uses {', '.join(sorted(lacking))} from {_UTILS}, which is not "
                "supported; `stoker triton-worker` serves such a model through Triton"
            )
        sys.modules[_UTILS] = utils
        utils._model_dir = str(path.parent)
        sys.path[:0] = [str(path.parent), str(path.parent.parent)]
        kind = getattr(_import_in_package(path), "TritonPythonModel", None)
        if kind is None or not hasattr(kind, "execute"):
            raise StokerError(f"{path.name} needs a class TritonPythonModel with an execute method")
        self._model = kind()
        if hasattr(kind, "auto_complete_config"):
            given = utils.ModelConfig(json.dumps(config))
            config = (self._model.auto_complete_config(given) or given).as_dict()
        return config

    def _initialize(self, arguments: dict[str, str]) -> Done:
        config = json.loads(arguments["model_config"])
        self._server.is_decoupled = utils.using_decoupled_model_transaction_policy(config)
        if hasattr(self._model, "initialize"):
            self._model.initialize(arguments)
        self._is_initialized = True
        return Done()

    def _execute(self, items: list[messages.Item]) -> Done:
        is_decoupled = self._server.is_decoupled
        if self._server.cancelled:
            self._server.forget_cancelled(items[0].number, self._senders)
        requests = list(map(InferenceRequest._given, items))
        senders = list(map(InferenceRequest.get_response_sender, requests))
        if is_decoupled:
            self._senders.update((sender._number, sender) for sender in senders)
        link.current_batch.set(batch := link.Batch(items))
        responses = self._model.execute(requests)
        if inspect.iscoroutine(responses):
            running = asyncio.run_coroutine_threadsafe(batch.run(responses), self._event_loop())
            if is_decoupled:  # such calls overlap
                running.add_done_callback(lambda done: _report(done.exception(), senders))
                return Done()
            responses = running.result()
        if responses is None and (is_decoupled or all(each._is_closed for each in senders)):
            return Done()
        if is_decoupled:
            raise StokerError("the execute method of a decoupled model must return None")
        if not isinstance(responses, list | tuple) or len(responses) != len(items):
            raise StokerError(f"execute must return a list of {len(items)} responses")
        answers = []
        for sender, response in zip(senders, responses, strict=True):
            if not sender._is_closed:
                if not isinstance(response, InferenceResponse):
                    raise StokerError("execute must return an InferenceResponse for each request")
                answers.append(response._message(sender._number, True))
        return Done(None, answers)

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(
                target=self._loop.run_forever, name=link.LOOP_THREAD, daemon=True
            ).start()
        return self._loop


def _report(error: BaseException | None, senders: list[InferenceResponseSender]) -> None:
    if error is not None:
        logger.error("The model failed", exc_info=error)
        failure = InferenceResponse(error=f"{type(error).__name__}: {first_line(error)}")
        for sender in senders:
            if not sender._is_closed:
                sender.send(failure, TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _import_in_package(path: Path) -> ModuleType:
    """As in Triton, the version's folder is a package, so that `from . import helper` works."""
    package, initializer = path.parent.name.replace(".", "_"), path.with_name("__init__.py")
    if initializer.exists():
        _run_module(package, initializer)
    else:
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(path.parent)]
    name = f"{package}.{path.stem.replace('.', '_')}"
    return sys.modules.get(name) or _run_module(name, path, alias=path.stem)


def _run_module(name: str, path: Path, alias: str | None = None) -> ModuleType:
    spec = spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise StokerError(f"{path.name} is no Python file")
    module = sys.modules[name] = module_from_spec(spec)
    sys.modules.setdefault(alias or name, module)  # pickles and neighbours may name it so
    spec.loader.exec_module(module)
    return module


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

    return {name for name in map(used, nodes) if name and not hasattr(utils, name)}


def main() -> None:
    # A signal to the whole group is for the server, which lets running requests finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        # Else waking it takes the processor from the server, which has the next batch to read.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    set_up_logging()
    interrupts, orders = (socket.socket(fileno=int(sys.argv.pop())) for _ in range(2))
    for connection in (orders, interrupts):
        connection.set_inheritable(False)
    link.server = link.Link(orders, interrupts)
    Host(link.server).serve()


if __name__ == "__main__":
    main()
