"""Runs the vision tower within the steps' budgets, one image at a time, and caches its outputs."""

import logging
from collections import OrderedDict
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from stoker.backends.towers import LoadedTower
from stoker.checkpoint.weights import Role
from stoker.engine.images import Tile, TileKey
from stoker.engine.sequence import Sequence
from stoker.models.ops import Model
from stoker.multimodal.image import ImageFile
from stoker.protocol.arrays import Bytes, Floats
from stoker.protocol.errors import StokerError, first_line

logger = logging.getLogger(__name__)

CACHE_BYTES = 256 * 2**20
_ENDS_SHARE = 4  # the tiles' last rows have a cache of their own, so many times smaller
_EXPERT_SHARE = 1 / 8  # about so much of all experts' weights meets a token


@dataclass
class _Job:
    sequence: Sequence
    pixels: Future[list[Bytes]]
    slices: Iterator[float]  # each gives its cost


class _RowCache(OrderedDict[TileKey, Floats]):
    """The least recently used go first. What is larger than all of it is not kept."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self._max_bytes = self._free_bytes = max_bytes

    def keep(self, key: TileKey, rows: Floats) -> None:
        if key not in self and rows.nbytes <= self._max_bytes:
            self[key] = rows
            self._free_bytes -= rows.nbytes
            while self._free_bytes < 0:
                self._free_bytes += self.popitem(last=False)[1].nbytes


class ImageEncoder:
    """Work is counted in the decoder's tokens: as many as take the same multiply-adds.

    A sequence holds the outputs that it is about to read in its `tile_outputs`, where the cache
    cannot evict them. A cached prefix mostly ends in an image's last block, and then needs only
    that block's rows, so those are kept for longer.
    """

    def __init__(self, tower: LoadedTower, model: Model, cache_bytes: int, block_size: int) -> None:
        self._tower = tower
        matrices = (each for each in model.weights if each.role is not Role.EMBEDDING)
        self._token_cost = sum(m.size * (_EXPERT_SHARE if m.is_expert else 1) for m in matrices)
        self._wholes, self._ends = _RowCache(cache_bytes), _RowCache(cache_bytes // _ENDS_SHARE)
        self._block_size = block_size
        self._decoding = ThreadPoolExecutor(1, "stoker-images")
        self._job: _Job | None = None
        self._budget = 0.0
        self.num_encoded = 0  # tiles

    def cost(self, sequence: Sequence, start: int) -> float:
        """Of its tiles from that position on, but for those that are cached."""
        tower, tiles = self._tower.model, sequence.images.tiles(start) if sequence.images else []
        counts = (len(tile.positions) for tile in tiles if self._find(tile, start) is None)
        return sum(sum(tower.cost(count * tower.merge**2)) for count in counts) / self._token_cost

    def ready_until(self, sequence: Sequence, end: int) -> int:
        """How far it can be computed, up to `end`. If that is not far enough, it may `grant`."""
        assert sequence.images is not None
        start = sequence.num_computed
        for tile in sequence.images.tiles(start, end):
            if not self._hold(sequence, tile):
                return max(tile.start, start)
        return end

    def grant(self, sequence: Sequence, num_tokens: int) -> bool:
        """For a sequence that waits: to its image, or to the one that has to be finished first.

        Returns whether this step will use them.
        """
        self._job = job = self._job or self._begin(sequence)
        if is_used := job.pixels.done():
            self._budget += num_tokens
        return is_used

    @property
    def has_budget(self) -> bool:
        return self._job is not None and self._budget > 0

    def work(self) -> tuple[Sequence, StokerError] | None:
        """Spends what was granted. Returns a sequence whose image could not be encoded."""
        job, budget, self._budget = self._job, self._budget * self._token_cost, 0
        if job is None or not budget:
            return None
        try:
            while budget > 0:
                budget -= next(job.slices)
        except StopIteration:
            self._job = None
        except StokerError as error:
            self._job = None
            return job.sequence, error
        except (MemoryError, RuntimeError) as error:  # PyTorch's and OpenVINO's lack of memory
            self._job = None
            logger.warning("The vision tower failed on an image: %s", first_line(error))
            return job.sequence, StokerError("the vision tower failed; try a smaller image")
        return None

    def forget_computed(self, sequence: Sequence) -> None:
        """Lets go of the outputs that it has read to their end."""
        assert sequence.images is not None
        held, ahead = sequence.tile_outputs, sequence.images.tiles(sequence.num_computed)
        sequence.tile_outputs = {tile.key: held[tile.key] for tile in ahead if tile.key in held}

    def release(self, sequence: Sequence) -> None:
        sequence.tile_outputs = {}
        if self._job and self._job.sequence is sequence:
            self._job.pixels.cancel()
            self._job, self._budget = None, 0

    def close(self) -> None:
        self._decoding.shutdown(cancel_futures=True)

    def _hold(self, sequence: Sequence, tile: Tile) -> bool:
        if (rows := self._find(tile, sequence.num_computed)) is not None:
            sequence.tile_outputs.setdefault(tile.key, rows)
        return tile.key in sequence.tile_outputs

    def _find(self, tile: Tile, start: int) -> Floats | None:
        """Its last rows, from that position on at least."""
        num_needed = len(tile.positions) - tile.positions.searchsorted(start)
        found = None
        for cache in self._ends, self._wholes:
            if (rows := cache.get(tile.key)) is not None and len(rows) >= num_needed:
                cache.move_to_end(tile.key)
                found = rows
        return found

    def _begin(self, sequence: Sequence) -> _Job:
        assert sequence.images is not None
        tiles = sequence.images.tiles(sequence.num_computed)
        image = next(tile.image for tile in tiles if not self._hold(sequence, tile))
        pixels = self._decoding.submit(self._cut, image)
        own = [tile for tile in tiles if tile.image is image]
        return _Job(sequence, pixels, self._encode(sequence, own, pixels))

    def _cut(self, image: ImageFile) -> list[Bytes]:
        return list(map(np.asarray, self._tower.model.processor.tiles(image.decode())))

    def _encode(
        self, sequence: Sequence, tiles: list[Tile], pixels: Future[list[Bytes]]
    ) -> Generator[float, None, None]:
        for tile in tiles:
            if not self._hold(sequence, tile):
                rows = yield from self._tower.encode(pixels.result()[tile.key.number])
                sequence.tile_outputs[tile.key] = rows = rows.copy()
                self._wholes.keep(tile.key, rows)
                if tile is tiles[-1]:
                    self._ends.keep(tile.key, rows[-self._block_size :].copy())
                self.num_encoded += 1
