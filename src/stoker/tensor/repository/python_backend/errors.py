"""Triton's errors, and their statuses on the way to and from the server."""

from stoker.tensor.repository.python_backend.messages import CANCELLED, Failure


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED = range(6)
    ALREADY_EXISTS, CANCELLED = 6, 7

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


_CODES = {
    400: TritonError.INVALID_ARG,
    404: TritonError.NOT_FOUND,
    501: TritonError.UNSUPPORTED,
    503: TritonError.UNAVAILABLE,
}
_STATUSES = {code: status for status, code in _CODES.items()}
_STATUSES |= {TritonError.ALREADY_EXISTS: 400, TritonError.CANCELLED: 400}
_CODES |= {429: TritonError.UNAVAILABLE, CANCELLED: TritonError.CANCELLED}


def failure_of(error: TritonError) -> Failure:
    return Failure(_STATUSES.get(error.code(), 500), error.message())


def error_of(failure: Failure) -> TritonError:
    return TritonError(failure.message, _CODES.get(failure.status, TritonError.INTERNAL))
