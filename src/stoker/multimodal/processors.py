"""How each family resizes a picture and spells it in a prompt, as in transformers.

A layout follows from a picture's size alone, so a router makes the same tokens without decoding.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from stoker.protocol.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_IDEFICS_SIDE = 4096
_MAX_QWEN_RATIO = 200


class Size(NamedTuple):
    width: int
    height: int


class ImageLayout(NamedTuple):
    text: str  # replaces the template's placeholder
    grids: list[Size]  # each tile's image tokens, which `text` holds row by row and tile by tile


class _Processor(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A tile is what the vision tower reads at once. Most families make one of a picture."""

    token: str  # stands for one row of the tower's output
    resample: int  # Pillow's number for the filter
    token_side: int  # pixels
    # For red, green and blue: the tower takes each byte times its scale, plus its shift.
    scales: tuple[float, ...] = (1, 1, 1)
    shifts: tuple[float, ...] = (0, 0, 0)

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return self.token

    @property
    def max_tile_tokens(self) -> int:
        raise NotImplementedError

    def grid(self, size: Size) -> Size:
        """The tokens of the one tile. Raises RequestError for a size that the family refuses."""
        raise NotImplementedError

    def layout(self, size: Size) -> ImageLayout:
        grid = self.grid(size)
        return ImageLayout(self._spell(grid), [grid])

    def tiles(self, picture: "Image") -> list["Image"]:
        return [self._resized(picture, self.grid(Size(*picture.size)), self.token_side)]

    def _spell(self, grid: Size) -> str:
        return self.token * math.prod(grid)

    def _resized(self, picture: "Image", size: Size, unit: int = 1) -> "Image":
        return picture.resize((size.width * unit, size.height * unit), self.resample)


class Idefics3Processor(_Processor, frozen=True, kw_only=True):
    """Square tiles of the enlarged picture, and then one of all of it."""

    longest_edge: int
    tile_side: int
    splits: bool

    @property
    def max_tile_tokens(self) -> int:
        return (self.tile_side // self.token_side) ** 2

    def layout(self, size: Size) -> ImageLayout:
        mark, tokens = "<fake_token_around_image>", self.token * self.max_tile_tokens
        columns, rows = self._count_tiles(size)
        num_parts = columns * rows if columns * rows > 1 else 0
        lines = [
            "".join(f"{mark}<row_{row + 1}_col_{at + 1}>{tokens}" for at in range(columns)) + "\n"
            for row in range(rows if num_parts else 0)
        ]
        text = "".join(lines) + "\n" * bool(lines) + f"{mark}<global-img>{tokens}{mark}"
        side = self.tile_side // self.token_side
        return ImageLayout(text, [Size(side, side)] * (num_parts + 1))

    def tiles(self, picture: "Image") -> list["Image"]:
        size, side = Size(*picture.size), self.tile_side
        columns, rows = counts = self._count_tiles(size)
        whole = self._resized(self._resized(picture, self._enlarged(size)), counts, side)
        if columns * rows == 1:
            return [whole]
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        parts = [whole.crop((x, y, x + side, y + side)) for x, y in corners]
        return [*parts, self._resized(whole, Size(side, side))]

    def _enlarged(self, size: Size) -> Size:
        edge = self.longest_edge
        short = _other_side(size, edge)
        size = _oriented(size, edge, max(short + short % 2, 1))
        if edge > _MAX_IDEFICS_SIDE:
            size = _oriented(size, _MAX_IDEFICS_SIDE, max(_other_side(size, _MAX_IDEFICS_SIDE), 1))
        return size

    def _count_tiles(self, size: Size) -> Size:
        if not self.splits:
            return Size(1, 1)
        size, side = self._enlarged(size), self.tile_side
        along = -(-max(size) // side)
        return _oriented(size, along, max(-(-_other_side(size, along * side) // side), 1))


def _other_side(size: Size, longer: int) -> int:
    """In floats, and in this order, since the result is rounded down."""
    ratio = size.width / size.height
    return int(longer / ratio if size.width >= size.height else longer * ratio)


def _oriented(like: Size, longer: int, shorter: int) -> Size:
    return Size(longer, shorter) if like.width >= like.height else Size(shorter, longer)


class _Framed(_Processor, frozen=True, kw_only=True):
    begin: str
    end: str

    def _spell(self, grid: Size) -> str:
        return f"{self.begin}{super()._spell(grid)}{self.end}"


class Gemma3Processor(_Framed, frozen=True, kw_only=True):
    """Any picture is squeezed into one square."""

    side: int  # tokens

    @property
    def placeholder(self) -> str:
        return self.begin

    @property
    def max_tile_tokens(self) -> int:
        return self.side**2

    def grid(self, size: Size) -> Size:
        return Size(self.side, self.side)

    def _spell(self, grid: Size) -> str:
        return f"\n\n{super()._spell(grid)}\n\n"


class Gemma4Processor(_Framed, frozen=True, kw_only=True):
    """As many tokens as the budget allows, in the picture's proportions."""

    max_soft_tokens: int

    @property
    def max_tile_tokens(self) -> int:
        return self.max_soft_tokens

    def grid(self, size: Size) -> Size:
        factor = math.sqrt(self.max_soft_tokens * self.token_side**2 / math.prod(size))
        grid = Size(*(math.floor(factor * side / self.token_side) for side in size))
        if min(grid):
            return grid
        return _oriented(size, min(max(size) // min(size), self.max_soft_tokens), 1)


class PixtralProcessor(_Processor, frozen=True, kw_only=True):
    """The picture at its own size, up to a limit, with a token after each row."""

    longest_edge: int
    row_break: str
    end: str

    @property
    def max_tile_tokens(self) -> int:
        return (-(-self.longest_edge // self.token_side)) ** 2

    def grid(self, size: Size) -> Size:
        ratio = max(max(size) / self.longest_edge, 1)
        return Size(*(max(-(-math.floor(side / ratio) // self.token_side), 1) for side in size))

    def _spell(self, grid: Size) -> str:
        return self.row_break.join([self.token * grid.width] * grid.height) + self.end


class QwenProcessor(_Processor, frozen=True, kw_only=True):
    """The picture at its own size, within limits on its area."""

    min_pixels: int
    max_pixels: int

    @property
    def max_tile_tokens(self) -> int:
        """Rounding a side up can pass either limit by a row and a column."""
        tokens = -(-self.max_pixels // self.token_side**2)
        return tokens + 2 * math.isqrt(tokens * _MAX_QWEN_RATIO) + 2

    def grid(self, size: Size) -> Size:
        if max(size) / min(size) > _MAX_QWEN_RATIO:
            raise RequestError(
                f"an image of {size.width}x{size.height} pixels is too narrow: for this model, "
                f"one side may be at most {_MAX_QWEN_RATIO} times the other",
                "messages",
            )
        unit, area = self.token_side, math.prod(size)
        grid = Size(*(round(side / unit) for side in size))
        if math.prod(grid) * unit**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            return Size(*(max(math.floor(side / shrink / unit), 1) for side in size))
        if math.prod(grid) * unit**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / area)
            return Size(*(math.ceil(side * growth / unit) for side in size))
        return grid


ImageProcessor = (
    Idefics3Processor | Gemma3Processor | Gemma4Processor | PixtralProcessor | QwenProcessor
)
