"""A bound on the router's own work, which holds even for workers that queue without end."""

from stoker.protocol.errors import OverloadedError

DEFAULT_MAX_REQUESTS = 4096


class RequestLimit:
    """A request is inside a `with` block from its arrival to its answer's end."""

    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._num_requests = 0

    def __enter__(self) -> None:
        if self._num_requests >= self._max_requests:
            raise OverloadedError(
                f"the router has its limit of {self._max_requests} such requests in flight"
            )
        self._num_requests += 1

    def __exit__(self, *_: object) -> None:
        self._num_requests -= 1
