"""One memory budget for all request bodies that are arriving, or waiting to be parsed."""

import asyncio
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.protocol.errors import OverloadedError
from stoker.protocol.worker_protocol import INFER_PATH

BUDGET_BYTES = 128 * 2**20
FREE_BYTES = 2**16  # of each body, which a connection's own buffer would hold anyway
TENSOR_DISCOUNT = 8  # tensors are used as they come, where JSON grows when it is parsed
SCOPE_KEY = "stoker.upload"

_MIN_AGE_SECONDS = 2  # younger uploads count as equally old


class Upload:
    """A request's `receive`, which raises OverloadedError once the budget has dropped the body."""

    def __init__(self, budget: "UploadBudget", receive: Receive, declared: int, path: str) -> None:
        self._budget = budget
        self._receive = receive
        self._declared = declared
        self._is_tensor = path == INFER_PATH or (path.startswith("/v2/") and path[-6:] == "/infer")
        self._began_at = time.monotonic()
        self._num_bytes = 0
        self._wait: asyncio.Timeout | None = None
        self._is_dropped = self.is_whole = False
        self.parsing = budget.parsing

    @property
    def cost(self) -> int:
        """Bytes charged: the declared size, so that a body that cannot fit is dropped early."""
        if self._num_bytes <= FREE_BYTES:
            return 0
        size = max(self._declared, self._num_bytes) - FREE_BYTES
        return size // (TENSOR_DISCOUNT if self._is_tensor else 1)

    def burden(self, now: float) -> tuple[float, float]:
        """The order of dropping: size times age, then the newest, so a burst's first can finish."""
        return self.cost * max(now - self._began_at, _MIN_AGE_SECONDS), self._began_at

    async def __call__(self) -> Message:
        if self.is_whole:
            return await self._receive()
        self._check()
        try:
            async with asyncio.timeout(None) as self._wait:
                message = await self._receive()
        except TimeoutError:
            raise _no_room() from None
        finally:
            self._wait = None
        self.hold(len(message.get("body", b"")))
        self.is_whole = not message.get("more_body")
        if self.is_whole and self._is_tensor:  # from here on, the model's queue bounds them
            self.release()
        return message

    def hold(self, num_bytes: int) -> None:
        """Charges for `num_bytes` more of the body."""
        self._check()
        if not self.is_whole:
            self._num_bytes += num_bytes
            self._budget.charge(self)
            self._check()

    def release(self) -> None:
        self._budget.release(self)

    def drop(self) -> None:
        self._is_dropped = True
        if self._wait is not None:
            self._wait.reschedule(0)

    def _check(self) -> None:
        if self._is_dropped:
            raise _no_room()


class UploadBudget:
    """Middleware. Over the limit, it drops the unfinished upload with the greatest burden."""

    def __init__(self, app: ASGIApp, limit: int = BUDGET_BYTES) -> None:
        self._app = app
        self._limit = limit
        self._costs: dict[Upload, int] = {}
        self.num_held = 0  # bytes
        # Held while a large body is parsed. The rest wait as bytes, which are smaller, and counted.
        self.parsing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        declared = int(headers.get(b"content-length", 0))
        may_grow = b"transfer-encoding" in headers or b"content-encoding" in headers
        if declared <= FREE_BYTES and not may_grow:
            return await self._app(scope, receive, send)
        upload = scope[SCOPE_KEY] = Upload(self, receive, declared, scope["path"])
        try:
            return await self._app(scope, upload, send)
        finally:
            self.release(upload)

    def charge(self, upload: Upload) -> None:
        """Updates the upload's cost, and drops unfinished uploads, even this one, until all fit."""
        self.release(upload)
        if upload.cost:
            self._costs[upload] = upload.cost
            self.num_held += upload.cost
        while self.num_held > self._limit:
            now = time.monotonic()
            unfinished = (each for each in self._costs if not each.is_whole)
            heaviest = max(unfinished, key=lambda each: each.burden(now))
            self.release(heaviest)
            heaviest.drop()

    def release(self, upload: Upload) -> None:
        self.num_held -= self._costs.pop(upload, 0)


def _no_room() -> OverloadedError:
    return OverloadedError("too many large request bodies are on their way in")
