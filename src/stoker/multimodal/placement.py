"""What a model takes of images, and where they lie among a prompt's tokens."""

import math
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

import msgspec

from stoker.multimodal.image import ImageFile
from stoker.multimodal.processors import ImageLayout, ImageProcessor, Size
from stoker.protocol.errors import RequestError
from stoker.protocol.image_parts import is_remote_url

MAX_PROMPT_PIXELS = 2**28  # of all images: over a hundred screenshots of 1920x1080


class ImageSupport(msgspec.Struct, frozen=True):
    processor: ImageProcessor
    max_images: int  # in one prompt

    def read(self, sources: Sequence[object]) -> list[ImageFile]:
        """Checks the limits, and decodes no pixels. A source is a URL or an ImageFile."""
        if len(sources) > self.max_images:
            raise RequestError(
                f"the prompt has {len(sources)} images; the limit is {self.max_images}, "
                "which --limit-mm-per-prompt sets",
                "messages",
            )
        images, num_pixels = [], 0
        for number, source in enumerate(sources, 1):
            images.append(image := _read(source, f"image {number}"))
            if (num_pixels := num_pixels + math.prod(image.size)) > MAX_PROMPT_PIXELS:
                raise RequestError(
                    f"the images together have more than the limit of {MAX_PROMPT_PIXELS} pixels",
                    "messages",
                )
        return images

    def key(self, image: ImageFile) -> bytes:
        """Equal for images of which the model sees the same."""
        # As a router reads it, to which a setting of 1 has become 1.0.
        settings = msgspec.convert(msgspec.to_builtins(self.processor), type(self.processor))
        return sha256(msgspec.json.encode(settings) + image.digest).digest()


class PlacedImage(NamedTuple):
    image: ImageFile
    key: bytes
    positions: list[int]  # of the processor's `token` for this image, ascending
    grids: list[Size]  # as in its ImageLayout


class EncodedPrompt(NamedTuple):
    token_ids: list[int]
    images: Sequence[PlacedImage] = ()  # in the order of their positions

    @property
    def image_keys(self) -> list[tuple[int, bytes]]:
        """As `block_extras` takes them."""
        return [(each.positions[0], each.key) for each in self.images]


def count_tokens(layout: ImageLayout) -> int:
    """Those that stand for the tower's output."""
    return sum(map(math.prod, layout.grids))


def place(
    support: ImageSupport, images: Sequence[tuple[ImageFile, ImageLayout]], positions: list[int]
) -> Iterator[PlacedImage]:
    """Shares out the `positions` of the processor's token among the images, in their order."""
    if len(positions) != sum(count_tokens(layout) for _, layout in images):
        raise RequestError(
            f"the prompt has the token {support.processor.token} outside its images", "messages"
        )
    end = 0
    for image, layout in images:
        start, end = end, end + count_tokens(layout)
        yield PlacedImage(image, support.key(image), positions[start:end], layout.grids)


def _read(source: object, name: str) -> ImageFile:
    if isinstance(source, ImageFile):
        return source
    if not isinstance(source, str):
        raise RequestError(f"the url of {name} must be a string", "messages")
    if is_remote_url(source):
        raise RequestError(
            f"{name} must be sent as data:image/png;base64,...; other URLs are fetched only with "
            "--allowed-media-domains, on the server that the client talks to",
            "messages",
        )
    return ImageFile.from_data_url(source, name)
