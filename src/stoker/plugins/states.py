"""Recurrent state under a host's prefix cache, which knows only pages of keys and values.

A request can start after cached pages only if the state after exactly those tokens was copied.
These checkpoints are named by their tokens and not by a page, since a host swaps equal pages.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stoker.backends.base import BlockStorage, Chunk
from stoker.models.ops import MAX_NGRAM

_INTERVAL = 256  # tokens; checkpoints are one to two of these apart, as in `stoker serve`


@dataclass
class Progress:
    """How far a request's state has come."""

    digest: "hashlib._Hash | None" = None  # of its salt and tokens so far. None: nothing is kept
    length: int = 0
    latest_ids: Sequence[int] = ()
    resume_points: tuple[int, ...] = ()  # lengths from which other prompts are likely to go on
    checkpointed_at: int = 0


class _Checkpoint(NamedTuple):
    length: int
    state_id: int


class StateCache:
    def __init__(
        self, storage: BlockStorage, page_size: int, num_running: int, num_checkpoints: int
    ) -> None:
        """The host gives each running request one of the first `num_running` state ids."""
        self.num_running, self.num_checkpoints = num_running, num_checkpoints
        self._storage = storage
        self._page_size = page_size
        self._running: dict[int, Progress] = {}
        self._free = list(range(num_running, num_running + num_checkpoints))
        self._checkpoints: OrderedDict[bytes, _Checkpoint] = OrderedDict()  # next to go first

    def find(self, salt: Sequence[str | None], tokens: Sequence[int], num_cached: int) -> Progress:
        """The furthest start within the `num_cached` tokens that the host has pages for.

        `salt` is all else that keeps prefixes apart. The result is good until the next step.
        """
        digest = hashlib.sha256(hashlib.sha256(repr(salt).encode()).digest())
        found, at = Progress(digest.copy()), 0
        for length in sorted({each.length for each in self._checkpoints.values()}):
            if length > num_cached:
                break
            digest.update(_token_bytes(tokens[at:length]))
            at = length
            if digest.digest() in self._checkpoints:
                found = Progress(digest.copy(), length, checkpointed_at=length)
        found.latest_ids = list(tokens[max(found.length - MAX_NGRAM, 0) : found.length])
        # A chat's next turn rewrites the last few tokens of this one's prompt.
        near_end = (len(tokens) - self._page_size // 2) // self._page_size * self._page_size
        found.resume_points = num_cached, near_end
        return found

    def begin(self, state_id: int, start: Progress) -> None:
        """Before the step that `find` was asked for."""
        self._running[state_id] = start
        if start.length and start.digest:
            self._checkpoints.move_to_end(key := start.digest.digest())
            self._storage.copy_state(self._checkpoints[key].state_id, state_id)

    def progress(self, chunk: Chunk) -> Progress:
        progress = self._running.get(chunk.state_id)
        if progress is None or progress.length != chunk.past_len:
            if chunk.past_len:
                raise RuntimeError(f"there is no recurrent state after {chunk.past_len} tokens")
            progress = self._running[chunk.state_id] = Progress()
        return progress

    def cuts(self, chunks: Sequence[Chunk]) -> dict[int, int]:
        """By a chunk's index, the tokens that are to run ahead so that a state can be copied."""
        cuts = {at: count for at, chunk in enumerate(chunks) if (count := self._cut(chunk))}
        if not cuts:
            return cuts
        # vLLM shares pages within the step that computes them, and their reader cannot go first.
        size = self._page_size
        unwritten = {
            page
            for tokens, start, pages, *_ in chunks
            for page in pages[start // size : -(-(start + len(tokens)) // size)]
        }
        return {
            at: count
            for at, count in cuts.items()
            if unwritten.isdisjoint(chunks[at].block_ids[: chunks[at].past_len // size])
        }

    def advance(self, chunk: Chunk) -> None:
        """Past a chunk that has been run."""
        progress = self.progress(chunk)
        progress.length += len(chunk.token_ids)
        progress.latest_ids = [*progress.latest_ids, *chunk.token_ids[-MAX_NGRAM:]][-MAX_NGRAM:]
        if progress.digest is None or not self.num_checkpoints:
            return
        progress.digest.update(_token_bytes(chunk.token_ids))
        is_resume_point = progress.length in progress.resume_points
        is_due = progress.length >= progress.checkpointed_at + _INTERVAL
        if progress.length % self._page_size or not (is_resume_point or is_due):
            return
        progress.checkpointed_at = progress.length
        if is_new := (key := progress.digest.digest()) not in self._checkpoints:
            if not self._free:
                self._free.append(self._checkpoints.popitem(last=False)[1].state_id)
            target = self._free.pop()
            self._storage.copy_state(chunk.state_id, target)
            self._checkpoints[key] = _Checkpoint(progress.length, target)
        if is_new or is_resume_point:
            self._checkpoints.move_to_end(key, last=is_resume_point)

    def _cut(self, chunk: Chunk) -> int:
        progress, start, size = self.progress(chunk), chunk.past_len, self._page_size
        if progress.digest is None or not self.num_checkpoints or len(chunk.token_ids) == 1:
            return 0
        end = start + len(chunk.token_ids)
        points = list(progress.resume_points)
        due = min(end, max(progress.checkpointed_at + 2 * _INTERVAL, start + size)) // size * size
        if due >= progress.checkpointed_at + _INTERVAL:
            points.append(due)
        last = end - max(chunk.num_wanted, 1)  # logits last only until the next pass
        return min((point - start for point in points if start < point <= last), default=0)


def _token_bytes(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, np.int32).tobytes()
