"""A prompt's images, as the engine sees them: tiles, each with the positions of its tokens."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stoker.backends.base import Chunk
from stoker.models.decoder import Decoder
from stoker.models.image_inputs import IS_TEXT
from stoker.multimodal.image import ImageFile
from stoker.multimodal.placement import PlacedImage
from stoker.protocol.arrays import Floats, Ints


class TileKey(NamedTuple):
    cache_salt: str | None
    image: bytes
    number: int


@dataclass(frozen=True, eq=False)
class Tile:
    key: TileKey
    image: ImageFile
    positions: Ints  # ascending; other tokens may lie between
    num_columns: int

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def end(self) -> int:
        return int(self.positions[-1]) + 1


class PromptImages:
    def __init__(
        self, images: Collection[PlacedImage], model: Decoder, cache_salt: str | None
    ) -> None:
        assert model.images is not None
        self._inputs = model.images
        self.keys = [(each.positions[0], each.key) for each in images]
        self.are_whole = model.looks_ahead  # no chunk may end inside a tile
        self._tiles: list[Tile] = []
        for each in images:
            ends = np.cumsum([math.prod(grid) for grid in each.grids])
            runs = np.split(np.array(each.positions, np.int32), ends[:-1])
            self._tiles += (
                Tile(TileKey(cache_salt, each.key, number), each.image, positions, grid.width)
                for number, (grid, positions) in enumerate(zip(each.grids, runs, strict=True))
            )
        self._starts = [tile.start for tile in self._tiles]
        self._ends = [tile.end for tile in self._tiles]
        self._axis_positions = self._place() if self._inputs.has_axes else None

    def tiles(self, start: int, end: int | None = None) -> list[Tile]:
        """Those that reach into a range of positions."""
        stop = None if end is None else bisect_left(self._starts, end)
        return self._tiles[bisect_right(self._ends, start) : stop]

    def fill(self, chunk: Chunk, outputs: Mapping[TileKey, Floats]) -> Chunk:
        """`outputs` has the tower's rows for each tile that it reaches: the last, or all."""
        start, count = chunk.past_len, len(chunk.token_ids)
        if (known := self._axis_positions) is not None:
            wanted = np.arange(start, start + count, dtype=np.int32)
            last = np.minimum(wanted, len(known) - 1)
            chunk = chunk._replace(axis_positions=known[last] + (wanted - last)[:, None])
        if not (tiles := self.tiles(start, start + count)):
            return chunk
        parts = self._inputs.parts
        rows = np.zeros((count, self._inputs.width * len(parts)), np.float32)
        is_text, lookaheads = np.ones((count, 1), np.float32), np.zeros(count, np.int32)
        for tile in tiles:
            own = slice(*tile.positions.searchsorted([start, start + count]))
            at = tile.positions[own] - start
            known_rows = outputs[tile.key]
            first = own.start - len(tile.positions) + len(known_rows)
            rows[at], is_text[at] = known_rows[first : first + len(at)], 0
            lookaheads[at] = tile.end - 1 - tile.positions[own]
        inputs = dict(zip((p.name for p in parts), np.split(rows, len(parts), 1), strict=True))
        return chunk._replace(
            token_ids=np.where(
                is_text[:, 0], chunk.token_ids, self._inputs.stand_in_token
            ).tolist(),
            inputs=inputs | {IS_TEXT.name: is_text},
            lookaheads=lookaheads if self.are_whole else None,
        )

    def _place(self) -> Ints:
        """Time, row and column, up to the token after the last tile.

        A tile's tokens share a time, and the text after it goes on from its longer side.
        """
        runs, position, done = [], 0, 0
        for tile in self._tiles:
            runs.append(np.arange(position, position + tile.start - done).repeat(3).reshape(-1, 3))
            position += tile.start - done
            rows, columns = np.divmod(np.arange(len(tile.positions)), tile.num_columns)
            runs.append(position + np.stack([0 * rows, rows, columns], 1))
            position, done = int(runs[-1].max()) + 1, tile.end
        return np.concatenate([*runs, [[position] * 3]], dtype=np.int32)
