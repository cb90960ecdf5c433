"""Errors whose message is meant for the user, as it stands."""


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


class UnavailableError(StokerError):
    """Nothing can be served now: the model is loading, or the engine is dead."""


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def last_line(error: BaseException) -> str:
    """The same, for libraries that give the call stack first and the cause last."""
    lines = str(error).strip().splitlines()
    return lines[-1] if lines else type(error).__name__
