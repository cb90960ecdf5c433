"""The one thread that steps all of a process's models, so that no step holds up the event loop."""

import atexit
import queue
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Protocol

_JOIN_SECONDS = 2


class SteppedModel(Protocol):
    """The side of a model that the model thread calls."""

    @property
    def is_busy(self) -> bool: ...

    def step(self) -> None: ...

    def crash(self, error: BaseException) -> None:
        """One of its steps or commands has raised, and it will be called no more."""


class FairShare:
    """Of the models with work, the one that has run for the least time steps next, on all cores.

    Steps differ a lot in length, so taking them in rotation would not be fair. Being idle earns a
    model no credit, and pays off no debt.
    """

    def __init__(self) -> None:
        self._used: dict[SteppedModel, float] = {}  # seconds, for those with work
        self._leads: dict[SteppedModel, float] = {}  # ahead of the others, when each fell idle

    def choose(self, busy: Collection[SteppedModel]) -> SteppedModel | None:
        used = self._used
        for model in [each for each in used if each not in busy]:
            own = used.pop(model)
            self._leads[model] = max(own - min(used.values(), default=own), 0)
        for model in [each for each in busy if each not in used]:
            lead = self._leads.pop(model, 0)
            used[model] = min(used.values()) + lead if used else 0
        return min(used, key=used.__getitem__, default=None)

    def charge(self, model: SteppedModel, seconds: float) -> None:
        self._used[model] += seconds

    def forget(self, model: SteppedModel) -> None:
        self._used.pop(model, None)
        self._leads.pop(model, None)


class ModelThread:
    """Any thread may call it. Commands run in order, between steps."""

    def __init__(self) -> None:
        self.awaited_step: int | None = None  # the number of the next to end; None while idle
        self._models: list[SteppedModel] = []  # the thread's own, as is the next
        self._share = FairShare()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="stoker-models", daemon=True)
        self._thread.start()

    def add(self, model: SteppedModel) -> None:
        self._commands.put(partial(self._models.append, model))

    def remove(self, model: SteppedModel) -> Future[None]:
        """Done once its earlier commands have run, and it will be called no more."""
        removed: Future[None] = Future()

        def remove() -> None:
            if model in self._models:
                self._models.remove(model)
            self._share.forget(model)
            if removed.set_running_or_notify_cancel():
                removed.set_result(None)

        self._commands.put(remove)
        return removed

    def call(self, model: SteppedModel, command: Callable[[], None]) -> None:
        """The command is dropped if that model has crashed."""
        self._commands.put(partial(self._run_for, model, command))

    def close(self) -> None:
        """A step cannot be interrupted, so the thread may outlast this call."""
        self._commands.put(None)
        self._thread.join(_JOIN_SECONDS)
        if self._thread.is_alive():  # Python must not be taken down around a step that still runs
            atexit.register(self._thread.join)

    def _run(self) -> None:
        share, num_steps = self._share, 0
        while True:
            if self._commands.empty():
                model = share.choose([each for each in self._models if each.is_busy])
                self.awaited_step = None if model is None else num_steps
                if model is not None:
                    began_at = time.perf_counter()
                    self._run_for(model, model.step)
                    share.charge(model, time.perf_counter() - began_at)
                    self.awaited_step = num_steps = num_steps + 1
                    continue
            model = command = None  # while it waits, it must keep no unloaded model in memory
            if (command := self._commands.get()) is None:
                return
            command()

    def _run_for(self, model: SteppedModel, action: Callable[[], None]) -> None:
        try:
            if model in self._models:
                action()
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._models.remove(model)
            model.crash(error)
