"""Errors whose message is meant for the user, as it stands."""

import os
from collections.abc import Iterable

# Marks the token count in a "prompt too long" message as a lower bound. It is a phrase, and no
# field, because only an error's text passes through a router.
AT_LEAST = "which is at least"
NO_MODEL = "no model yet; `stoker pull` downloads one"


class StokerError(Exception):
    """A failure with a known cause, named in one line."""


class RequestError(StokerError, ValueError):
    """The request is invalid; `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code

    def in_batch(self, index: int, size: int) -> "RequestError":
        """The same error, saying which of several prompts is at fault."""
        return RequestError(f"prompt {index}: {self}", self.param, self.code) if size > 1 else self


class UnknownModelError(RequestError):
    """The request names a model that is not served here."""

    def __init__(self, name: str | None, known: Iterable[str], cause: str | None = None) -> None:
        """`cause` is given for one that is on disk, but incomplete or not supported."""
        fault = f"cannot be served: {cause}" if cause else "does not exist"
        message = f"the model {name!r} {fault}; this server has {', '.join(known) or NO_MODEL}"
        super().__init__(message, "model", "model_not_found")


class ModelNotReadyError(RequestError):
    """The request names a tensor model, or a version, that is absent or not loaded."""


class TooLargeError(RequestError):
    """The request is past a limit of size."""


class ForbiddenError(StokerError):
    """The request needs a feature or a permission that the operator has not turned on."""


class UnsupportedError(StokerError):
    """The request is well formed, but cannot be served in this way."""


class UnavailableError(StokerError):
    """Nothing can be served now: the model is loading, the engine is dead, or no worker is up."""


class LoadError(StokerError):
    """A model could not be loaded on demand. The next request for it tries again."""

    code = "model_load_failed"

    @classmethod
    def of(cls, name: str, cause: str) -> "LoadError":
        return cls(f"the model {name!r} cannot be loaded: {cause.removeprefix(f'{name}: ')}")


class OverloadedError(StokerError):
    """The queue is full. The same request may succeed later, or on another worker."""


# The most specific first. Errors cross between Stoker's processes as their status.
_STATUSES: dict[type[StokerError], int] = {
    ModelNotReadyError: 404,
    UnknownModelError: 404,
    TooLargeError: 413,
    RequestError: 400,
    ForbiddenError: 403,
    OverloadedError: 429,
    UnsupportedError: 501,
    UnavailableError: 503,
}


def http_status(error: BaseException) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_of_status(status: int, message: str) -> StokerError:
    return next((kind for kind, own in _STATUSES.items() if own == status), StokerError)(message)


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def connection_failure(error: BaseException) -> str:
    """As "Connection refused", where aiohttp would only repeat the address, and omit the cause."""
    cause = getattr(error, "os_error", error)
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return first_line(error)


def last_line(error: BaseException) -> str:
    """Like `first_line`, for libraries that give the call stack first and the cause last."""
    lines = str(error).strip().splitlines()
    return lines[-1] if lines else type(error).__name__
