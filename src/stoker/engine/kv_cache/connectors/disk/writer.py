"""Changes the disk cache's files in order, on a thread of its own, so that no step waits for it."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from stoker.engine.kv_cache.changes import BlockContent
from stoker.engine.kv_cache.connectors.disk.entries import EntryFolder
from stoker.protocol.arrays import Bytes

logger = logging.getLogger(__name__)

_MAX_BACKLOG_BYTES = 2**28
_PAUSE_SECONDS = 10  # after a write fails


class Writer:
    """What is queued is finished before the interpreter exits."""

    def __init__(self, folder: EntryFolder) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "stoker-disk")
        # Each has one writer, so neither needs a lock.
        self._bytes_queued = self._bytes_done = 0
        self._paused_until = 0.0
        self._is_failing = False
        self.unwritten: dict[str, Bytes] = {}  # by name
        self.failed: deque[str] = deque()

    @property
    def has_room(self) -> bool:
        backlog = self._bytes_queued - self._bytes_done
        return backlog < _MAX_BACKLOG_BYTES and time.monotonic() >= self._paused_until

    def write(self, name: str, content: BlockContent, data: Bytes) -> None:
        self.unwritten[name] = data
        self._bytes_queued += len(data)
        self._thread.submit(self._write, name, content, data)

    def try_later(self, action: Callable[[str], None], name: str) -> None:
        def run() -> None:
            with suppress(OSError):
                action(name)

        self._thread.submit(run)

    def flush(self) -> None:
        self._thread.submit(lambda: None).result()

    def close(self) -> None:
        self._thread.shutdown()

    def resume(self) -> None:
        """Ends the pause after a failed write. Call `flush` first."""
        self._paused_until = 0.0
        self.failed.clear()

    def _write(self, name: str, content: BlockContent, data: Bytes) -> None:
        try:
            self._folder.write(content, data)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                logger.warning("Cannot save KV blocks in %s: %s", self._folder.path, error.strerror)
            self._is_failing = True
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            self.failed.append(name)
        finally:
            self.unwritten.pop(name, None)
            self._bytes_done += len(data)
