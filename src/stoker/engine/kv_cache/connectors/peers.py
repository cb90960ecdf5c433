"""The connector to other workers' caches: the blocks that they offer for current requests."""

from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Protocol

from stoker.engine.kv_cache.changes import BlockContent, BlockKey
from stoker.protocol.arrays import Bytes
from stoker.protocol.kv_events.events import CacheGroup

_SPEED_HALF_LIFE_SECONDS = 60
_MIN_TIMED_TOKENS = 128  # fewer mostly measure the round trip


class PullSpeed:
    """How fast a worker's recent pulls were. Times are in seconds."""

    def __init__(self) -> None:
        self._num_tokens = self._seconds = self._timed_at = 0.0

    def record(self, num_tokens: int, seconds: float, now: float) -> None:
        kept = 0.5 ** ((now - self._timed_at) / _SPEED_HALF_LIFE_SECONDS)
        self._num_tokens = self._num_tokens * kept + num_tokens
        self._seconds = self._seconds * kept + seconds
        self._timed_at = now

    def seconds_per_token(self, now: float) -> float | None:
        """None if there were too few."""
        self.record(0, 0, now)
        return self._seconds / self._num_tokens if self._num_tokens >= _MIN_TIMED_TOKENS else None


class Pull(Protocol):
    """Fetches blocks from one peer. The model thread calls it, so it must not wait."""

    @property
    def has_failed(self) -> bool:
        """It is set before any fetch gives None, and stays set."""

    def fetch(self, key: BlockKey) -> Future[Bytes | None]: ...


class PeerConnector:
    """A `KVSource`. One thread makes offers, while the model thread reads them."""

    def __init__(self) -> None:
        self._pulls: dict[BlockKey, tuple[Pull, ...]] = {}  # replaced, never changed in place

    @contextmanager
    def offering(self, pull: Pull, keys: Collection[BlockKey]) -> Iterator[None]:
        """`keys` must be distinct. Of several offers of a block, the earliest is used."""
        for key in keys:
            self._pulls[key] = (*self._pulls.get(key, ()), pull)
        try:
            yield
        finally:
            for key in keys:
                if others := tuple(each for each in self._pulls[key] if each is not pull):
                    self._pulls[key] = others
                else:
                    del self._pulls[key]

    def has(self, group: CacheGroup, block_hash: bytes) -> bool:
        return self._pull_of((group, block_hash)) is not None

    def load(self, content: BlockContent) -> Future[Bytes | None]:
        if pull := self._pull_of(content.key):
            return pull.fetch(content.key)
        miss: Future[Bytes | None] = Future()
        miss.set_result(None)
        return miss

    def _pull_of(self, key: BlockKey) -> Pull | None:
        return next((pull for pull in self._pulls.get(key, ()) if not pull.has_failed), None)
