"""Lets calls from any threads share one engine's steps, with no thread of its own."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from stoker.protocol.errors import StokerError, UnavailableError, first_line

T = TypeVar("T")

CLOSED = "the model has been closed"


class SteppedEngine(Protocol):
    """Its items are a language model's choices, or an embedder's sequences."""

    @property
    def is_busy(self) -> bool: ...

    def add_request(self, items: Collection[Any], /) -> None: ...

    def abort(self, items: Iterable[Any], /) -> object:
        """Passes over those that have finished."""

    def step(self) -> Sequence[tuple[Any, Any]]:
        """Items with what each gained, or with the StokerError that ended it."""

    def reset(self) -> None: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class Call(Generic[T]):
    """The work of one call of a method. Each outcome comes with the number of its prompt."""

    numbers: dict[Any, int]  # by item
    outcomes: deque[tuple[int, T] | StokerError] = field(default_factory=deque)
    wake: Callable[[], None] = lambda: None  # is called, on the stepping thread, after new outcomes

    def take(self) -> tuple[int, T]:
        if isinstance(outcome := self.outcomes.popleft(), StokerError):
            raise outcome
        return outcome


class Stepper:
    """Whichever thread needs an outcome runs the next step, for all calls.

    Nothing is locked between steps, so a stream that is half read holds up no other call.
    """

    def __init__(self, engine: SteppedEngine) -> None:
        self._engine: SteppedEngine | None = engine
        self._turn = threading.Condition()
        self._stepping_thread: int | None = None
        self._is_closing = False
        # Calls to add (True) or abort. It takes no lock, as a finaliser may cancel in mid-step.
        self._changes: deque[tuple[Call[Any], bool]] = deque()
        self._calls: dict[Any, Call[Any]] = {}  # by item

    def submit(self, call: Call[Any]) -> None:
        with self._turn:
            if self._is_closing:
                raise UnavailableError(CLOSED)
            self._changes.append((call, True))

    def cancel(self, call: Call[Any]) -> None:
        """Every submitted call ends with this. What is unfinished is aborted before any step."""
        if not self._is_closing:
            self._changes.append((call, False))

    def step_until(self, is_done: Callable[[], object]) -> None:
        """Also returns once there is no work."""
        while not is_done() and self._take_turn(self._step, is_done):
            pass

    def flush(self) -> None:
        """Lets go of the cancelled calls now, since the next step may be far off."""
        self.step_until(lambda: not self._changes)

    def close(self) -> None:
        """Waits for a step that is running, and then fails the unfinished calls."""
        with self._turn:
            self._is_closing = True
        self._take_turn(self._close, lambda: False)

    def _take_turn(self, action: Callable[[], bool], is_done: Callable[[], object]) -> bool:
        own = threading.get_ident()
        try:
            with self._turn:
                self._turn.wait_for(lambda: self._stepping_thread is None or is_done())
                if is_done():
                    return False
                self._stepping_thread = own
            return action()
        finally:
            with self._turn:
                if self._stepping_thread == own:
                    self._stepping_thread = None
                    self._turn.notify_all()

    def _step(self) -> bool:
        """Returns whether there was work."""
        if (engine := self._engine) is None or self._is_closing:
            return self._close()
        try:
            self._apply_changes(engine)
            if not engine.is_busy:
                return False
            outcomes = engine.step()
            for item, outcome in outcomes:
                call = self._calls[item]
                is_error = isinstance(outcome, StokerError)
                call.outcomes.append(outcome if is_error else (call.numbers[item], outcome))
            for call in {self._calls[item] for item, _ in outcomes}:
                call.wake()
        except BaseException as error:
            # Ctrl-C can land in the middle of a step's bookkeeping, so none of it is trusted.
            self._fail_calls(f"a step of the model was cut short: {first_line(error)}")
            engine.reset()
            raise
        return True

    def _apply_changes(self, engine: SteppedEngine) -> None:
        while self._changes:
            call, is_new = self._changes[0]
            if is_new:
                self._calls |= dict.fromkeys(call.numbers, call)
                engine.add_request(call.numbers)
            else:
                engine.abort([item for item in call.numbers if self._calls.pop(item, None)])
            self._changes.popleft()

    def _close(self) -> bool:
        self._fail_calls(CLOSED)
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()
        return False

    def _fail_calls(self, cause: str) -> None:
        calls, self._calls = set(self._calls.values()), {}
        while self._changes:
            calls.add(self._changes.popleft()[0])
        for call in calls:
            call.outcomes.append(UnavailableError(cause))
            call.wake()
