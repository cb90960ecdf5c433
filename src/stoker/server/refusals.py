"""Logs why requests are refused, at a bounded rate and in none of the client's words.

An error's message may quote the request, and so may a path or the name of a field. So the cause is
given as the error's type and the place that raised it, and only words that Stoker knows are kept.
"""

import logging
import re
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException

logger = logging.getLogger(__name__)

WINDOW_SECONDS = 60
MAX_LINES = 100  # in a window
MAX_LINES_OF_A_KIND = 5  # so that a flood of one kind hides no other

_MAX_SEGMENTS = 6
_PACKAGE = Path(__file__).parents[1]
_KSERVE_WORDS = "v2 models versions infer ready live config stats repository index load unload"


@dataclass
class Cause:
    status: int | None = None
    kind: str | None = None
    field: str | None = None
    origin: str | None = None  # the file and the function that raised it


# Of the HTTP request that is being served. Tasks and threads inherit it, so it is changed in place.
cause_of_request: ContextVar[Cause | None] = ContextVar("cause_of_request", default=None)


def cause_of(error: Exception, status: int, param: str | None) -> Cause:
    kind = None if type(error) is HTTPException else type(error).__name__
    origin = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (file := frame.f_code.co_filename).startswith(f"{_PACKAGE}/"):
            origin = f"{file.removeprefix(f'{_PACKAGE}/')}:{frame.f_code.co_name}"
    return Cause(status, kind, param, origin)


def note_refusal(error: Exception, status: int, param: str | None) -> None:
    """For the line that is logged when the HTTP request ends."""
    if (noted := cause_of_request.get()) is not None:
        vars(noted).update(vars(cause_of(error, status, param)))


def route_words(routes: Iterable[Any]) -> Set[str]:
    """The segments of the paths of FastAPI's routes, and of KServe's."""
    words = set(_KSERVE_WORDS.split())
    for route in routes:
        if inner := getattr(route, "original_router", None):  # newer FastAPI does not flatten
            words |= route_words(inner.routes)
        else:
            words.update(route.path.split("/"))
    return words


def masked_route(method: str, path: str, words: Set[str]) -> str:
    """Such as `GET /v1/responses/*`. The HTTP parser takes only the methods that it knows."""
    segments = path.split("/", _MAX_SEGMENTS)
    return f"{method} {'/'.join(each if each in words else '*' for each in segments)}"


class _Budget:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # a process may run several servers
        self._ends_at = 0.0
        self._lines: Counter[object] = Counter()
        self._num_left_out = 0

    def spend(self, kind: object) -> int | None:
        """None if the line is over the budget, else how many were since the last that was not."""
        with self._lock:
            if (now := time.monotonic()) >= self._ends_at:
                self._ends_at, self._lines = now + WINDOW_SECONDS, Counter()
            if self._lines[kind] >= MAX_LINES_OF_A_KIND or self._lines.total() >= MAX_LINES:
                self._num_left_out += 1
                return None
            self._lines[kind] += 1
            num_left_out, self._num_left_out = self._num_left_out, 0
            return num_left_out


_budget = _Budget()


def log_refusal(route: str, status: int, cause: Cause) -> None:
    """`route` must not be the client's text."""
    kind = cause.kind or HTTPStatus(status).phrase
    if (num_left_out := _budget.spend((route, status, kind, cause.origin))) is None:
        return
    field = cause.field and _known_field(cause.field)
    text = f"Refused {route} with {status}: {kind}"
    text += f", field {field}" if field else ""
    text += f", from {cause.origin}" if cause.origin else ""
    text += f" ({num_left_out} earlier refusals were not logged)" if num_left_out else ""
    fields = {"route": route, "status": status, "error": kind, "field": field}
    fields |= {"raised_in": cause.origin, "not_logged": num_left_out}
    logger.info("%s", text, extra={"fields": fields})


def _known_field(param: str) -> str:
    """Only the outermost name, since those within may be a schema's or a tool's."""
    name = re.split(r"[.\[]", param, maxsplit=1)[0]
    return name if name in _field_names(BaseModel) else "*"


def _field_names(model: type[BaseModel]) -> Iterator[str]:
    """Those of Stoker's bodies, with the features that they know Stoker to lack."""
    for each in model.__subclasses__():
        if each.__module__.startswith("stoker."):
            yield from each.model_fields
            for table in ("aliases", "accepted_when_off", "advice"):
                yield from getattr(each, table, ())
            yield from _field_names(each)
