"""Puts one publisher's numbered batches into the index, in order."""

from stoker.protocol.kv_events.events import CacheCleared, CacheId
from stoker.protocol.kv_events.wire import Batch
from stoker.router.placement.kv_index.index import KVIndex

# After a short gap nearly all entries are still true, and forgetting them would also orphan every
# block that continues them. After a long one, the cache has turned over.
_TOLERABLE_GAP = 1000  # batches


class EventFeed:
    def __init__(self, index: KVIndex, cache: CacheId) -> None:
        self.index = index
        self.cache = cache
        self.is_connected = False
        self.is_complete = True  # no batch was missed, so the index knows the whole cache
        self.next_sequence = 0
        self._last_live = -1

    @property
    def is_exact(self) -> bool:
        return self.is_connected and self.is_complete

    def restart(self) -> None:
        self.index.clear(self.cache)
        self.is_complete = True
        self.next_sequence = 0
        self._last_live = -1

    def note_live(self, sequence: int) -> None:
        """Call for each batch that is not replayed. A number that goes back means a restart."""
        if sequence <= self._last_live:
            self.restart()
        self._last_live = sequence

    def add(self, sequence: int, batch: Batch, *, is_replayed: bool = False) -> None:
        """Applies a numbered batch, unless it is a duplicate, as happens after a replay."""
        num_missed = sequence - self.next_sequence
        if num_missed < 0:
            return
        if num_missed:
            self.is_complete = False
            self.index.count_skipped("gap")
            if is_replayed or num_missed > _TOLERABLE_GAP:
                self.index.clear(self.cache)
        self.next_sequence = sequence + 1
        self.apply(batch)

    def apply(self, batch: Batch) -> None:
        """Applies a batch with no check for gaps, for a transport that loses nothing."""
        if batch.num_unreadable:
            self.index.count_skipped("unreadable", batch.num_unreadable)
        if batch.num_elsewhere:
            self.index.count_skipped("shared_storage", batch.num_elsewhere)
        self.is_complete = self.is_complete or CacheCleared() in batch.events
        self.index.apply(self.cache, batch.events)
