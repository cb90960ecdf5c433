"""Running a vision tower on a back end, a slice at a time, so that steps can go on in between."""

from collections.abc import Generator
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np

from stoker.backends.base import Chunk, StepBatch
from stoker.checkpoint.base import Checkpoint
from stoker.models.loader import open_tensors
from stoker.models.vision.tower import PATCHES, Tower
from stoker.protocol.arrays import Bytes, Floats

# Yields the multiply-adds of each slice once it is done, and returns a row for each image token.
TileRun = Generator[float, None, Floats]


class TowerRunner(Protocol):
    def run(self, batch: StepBatch) -> TileRun:
        """The batch is one tile. Beginning another run spoils any that is unfinished."""


@runtime_checkable
class TowerBackend(Protocol):
    """A back end that has the ops of vision towers, and heeds a step's fields for images."""

    def load_tower(self, tower: Tower) -> TowerRunner: ...


class LoadedTower:
    def __init__(self, tower: Tower, checkpoint: Checkpoint, backend: TowerBackend) -> None:
        self.model = tower
        try:
            self._tables = list(map(open_tensors(tower, checkpoint).read, tower.tables))
            self._runner = backend.load_tower(tower)
        finally:
            checkpoint.release_tensors()

    def encode(self, pixels: Bytes) -> TileRun:
        """`pixels` is a tile, `[height, width, 3]`."""
        return self._runner.run(tile_batch(self.model, self._tables, pixels))


def tile_batch(tower: Tower, tables: list[Floats], pixels: Bytes) -> StepBatch:
    size, merge, processor = tower.patch_size, tower.merge, tower.processor
    rows, columns = (side // processor.token_side for side in pixels.shape[:2])
    count = rows * columns * merge**2
    pixels = pixels[: rows * merge * size, : columns * merge * size]  # as a convolution would
    split = pixels.reshape(rows, merge, size, columns, merge, size, -1)
    patches = split.transpose(0, 3, 1, 4, 2, 5, 6).reshape(count, -1).astype(np.float32)
    patches *= np.tile(np.array(processor.scales, np.float32), size * size)
    patches += np.tile(np.array(processor.shifts, np.float32), size * size)
    grid = np.indices((rows * merge, columns * merge), np.int32)
    places = grid.reshape(2, rows, merge, columns, merge).transpose(1, 3, 2, 4, 0).reshape(-1, 2)
    inputs = {PATCHES: patches, **tower.look_up(tables, places)}
    batch = StepBatch.from_chunks(
        [Chunk([0] * count, 0, [0], 0, inputs=inputs, axis_positions=places)]
    )
    return replace(batch, wanted_rows=np.arange(0, count, merge**2, dtype=np.int32))
