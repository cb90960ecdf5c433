"""The log's format, for the processes that Stoker owns."""

import json
import logging
import os
import re
import threading
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]

REQUEST_ID_HEADER = "x-request-id"
# Empty outside a request. Its value is always safe in a header and in a log line.
request_id: ContextVar[str] = ContextVar("request_id", default="")

logger = logging.getLogger(__name__)

_SANE_ID = re.compile(r"[A-Za-z0-9_.:/+=@-]{1,128}")
# The loggers that report unexpected exceptions from code that handles requests.
_REQUEST_LOGGERS = ("uvicorn", "stoker.server", "stoker.tensor.kserve")


def adopt_request_id(given: str) -> str:
    """Sets `request_id` to the client's if that is sane, else to a new one, and returns it."""
    request_id.set(own := given if given and _SANE_ID.fullmatch(given) else os.urandom(16).hex())
    return own


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        tag = f"[{own}] " if (own := request_id.get()) else ""
        return f"{time} {record.levelname} {tag}{record.message}"


class _JsonFormatter(logging.Formatter):
    """One line of ASCII for each record, with whatever it was given as `extra={"fields": ...}`."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if own := request_id.get():
            entry["request_id"] = own
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        elif record.exc_text:
            entry["exception"] = record.exc_text
        return json.dumps(entry, default=str)


def _withhold_messages(record: logging.LogRecord) -> bool:
    """Logs only an exception's frames: its message may quote a prompt, as a KeyError's does."""
    if record.name.startswith(_REQUEST_LOGGERS) and record.exc_info and record.exc_info[1]:
        record.exc_text = "\n".join(_tracebacks(record.exc_info[1], set()))
        record.exc_info = None
    return True


def _tracebacks(error: BaseException | None, seen: set[int]) -> Iterator[str]:
    """The tracebacks of an exception's causes and then its own, in the order that Python uses."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    context = None if error.__suppress_context__ else error.__context__
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for earlier in (error.__cause__ or context, *members):
        yield from _tracebacks(earlier, seen)
    frames = "".join(traceback.format_tb(error.__traceback__))
    yield f"Traceback (most recent call last):\n{frames}{type(error).__name__} (message withheld)"


_handler = logging.StreamHandler()
_handler.addFilter(_withhold_messages)


def set_up_logging(log_format: LogFormat = "text", level: LogLevel = "info") -> None:
    """May be called again. Libraries stay at warnings or above: their debug lines hold secrets."""
    _handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[_handler])
    logging.getLogger("stoker").setLevel(level.upper())
    logging.getLogger().setLevel(logging.ERROR if level == "error" else logging.WARNING)
    if log_format == "json":  # else these would reach stderr as plain text
        logging.captureWarnings(True)
        threading.excepthook = _log_thread_failure


def logs_json() -> bool:
    return isinstance(_handler.formatter, _JsonFormatter)


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        logger.error("A thread failed", exc_info=failure.exc_value)
