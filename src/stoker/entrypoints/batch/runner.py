"""Sends rows through the server's own routes, with no socket, and writes their replies."""

import asyncio
import logging
import sys
import time
from typing import NamedTuple

import msgspec
from starlette.types import ASGIApp, Message
from tqdm import tqdm

from stoker.entrypoints.batch.index import BatchIndex
from stoker.entrypoints.batch.output import OutputFile, output_line
from stoker.entrypoints.batch.rows import Row, to_json
from stoker.protocol.errors import StokerError, http_status
from stoker.server.errors import describe_error
from stoker.utils.logs import logs_json

logger = logging.getLogger(__name__)
# Under this name an exception is logged without its message, which may quote a prompt.
_request_logger = logging.getLogger("stoker.server.batch")

_MAX_INFLIGHT_BYTES = 2**27  # of input, which takes several times that once it is parsed
_MAX_LOGGED_FAILURES = 10
_LOG_SECONDS = 10


class Reply(NamedTuple):
    status: int
    body: bytes


class _Finished(NamedTuple):
    line: int
    size: int
    row: Row
    reply: Reply


class BatchRunner:
    def __init__(
        self, app: ASGIApp, index: BatchIndex, output: OutputFile, model_digest: str
    ) -> None:
        self._app = app
        self._index = index
        self._output = output
        self._model_digest = model_digest
        self.num_failed = 0
        self._logged_at = time.monotonic()

    async def run(self, max_inflight: int) -> None:
        """Answers every row that has no answer. Cancelling it loses only those in flight."""
        ended: asyncio.Queue[asyncio.Task[_Finished]] = asyncio.Queue()
        inflight: set[asyncio.Task[_Finished]] = set()
        num_bytes = 0

        async def write_one() -> int:
            inflight.remove(task := await ended.get())
            self._write(finished := task.result())
            self._show(bar)
            return finished.size

        with tqdm(
            desc="Running batch",
            total=self._index.num_rows,
            initial=self._index.num_answered,
            unit="row",
            smoothing=0,
            disable=logs_json() or not sys.stderr.isatty(),
        ) as bar:
            try:
                for entry in self._index.unanswered():
                    while len(inflight) >= max_inflight or num_bytes > _MAX_INFLIGHT_BYTES:
                        num_bytes -= await write_one()
                    answer = self._answer(entry.line, entry.size, self._index.row(entry))
                    inflight.add(task := asyncio.create_task(answer))
                    task.add_done_callback(ended.put_nowait)
                    num_bytes += entry.size
                while inflight:
                    await write_one()
            finally:
                for task in inflight:
                    task.cancel()
                await asyncio.gather(*inflight, return_exceptions=True)

    async def _answer(self, line: int, size: int, row: Row) -> _Finished:
        if row.problem is None:
            return _Finished(line, size, row, await _post(self._app, row.url, to_json(row.body)))
        _, body = describe_error(row.problem)
        body["error"]["message"] = f"line {line}: {row.problem}"
        return _Finished(line, size, row, Reply(http_status(row.problem), to_json(body)))

    def _write(self, finished: _Finished) -> None:
        line, _, row, reply = finished
        if reply.status == 503:  # the model is at fault, and every later row would fail too
            cause = msgspec.json.decode(reply.body)["error"]["message"]
            raise StokerError(f"{cause}. Finished rows are kept, and the same command goes on")
        self._output.append(line, output_line(self._model_digest, row, *reply))
        if reply.status != 200:
            self.num_failed += 1
            if self.num_failed <= _MAX_LOGGED_FAILURES:
                with tqdm.external_write_mode(sys.stderr):
                    logger.warning("Line %d failed: %s", line, row.problem or _summary(reply))

    def _show(self, bar: tqdm) -> None:
        if self.num_failed:
            bar.set_postfix_str(f"{self.num_failed} failed", refresh=False)
        bar.update()
        if bar.disable and time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at, index = time.monotonic(), self._index
            counts = index.num_answered, index.num_rows, self.num_failed
            logger.info("%d of %d rows are done, of which %d failed", *counts)


def _summary(reply: Reply) -> str:
    """Without the message, which may quote the request."""
    code = msgspec.json.decode(reply.body)["error"]["code"]
    if code == "model_not_found":
        return "it names another model; --served-model-name gives this one that name"
    return f"status {reply.status}{f' ({code})' if code else ''}; its output row has the cause"


async def _post(app: ASGIApp, path: str, body: bytes) -> Reply:
    unread = [{"type": "http.request", "body": body}]
    status, chunks = 500, []

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()  # it never disconnects

    async def send(message: Message) -> None:
        nonlocal status
        status = message.get("status", status)
        chunks.append(message.get("body", b""))

    scope = {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "path": path,
        "query_string": b"",
        "headers": [(b"content-length", b"%d" % len(body))],
    }
    try:
        await app(scope, receive, send)
    except Exception as error:
        _request_logger.exception("A row failed")
        status, described = describe_error(error)
        return Reply(status, to_json(described))
    return Reply(status, b"".join(chunks))
