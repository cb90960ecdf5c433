"""Errors whose message is meant for the user, as it stands."""

from collections.abc import Iterable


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

    def __init__(self, name: str | None, known: Iterable[str]) -> None:
        message = f"the model {name!r} does not exist; this server has {', '.join(known)}"
        super().__init__(message, "model", "model_not_found")


class UnavailableError(StokerError):
    """Nothing can be served now: the model is loading, the engine is dead, or no worker is up."""


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def last_line(error: BaseException) -> str:
    """The same, for libraries that give the call stack first and the cause last."""
    lines = str(error).strip().splitlines()
    return lines[-1] if lines else type(error).__name__
