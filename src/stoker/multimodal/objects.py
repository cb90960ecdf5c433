"""Images that a caller in this process gives as Python objects, in vLLM's forms."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from stoker.multimodal.image import ImageFile
from stoker.protocol.errors import RequestError
from stoker.protocol.image_parts import image_part


def read_multi_modal_data(given: object) -> list[ImageFile]:
    if not isinstance(given, Mapping) or given.keys() - {"image"}:
        raise RequestError("multi_modal_data must be a dict that holds only 'image'", "prompt")
    images = given.get("image", [])
    listed = images if isinstance(images, list | tuple) else [images]
    return [_read(each, f"image {number}") for number, each in enumerate(listed, 1)]


def read_pil_parts(messages: Sequence[Any]) -> list[Any]:
    """A copy, with `image_pil` parts as `image_url` parts. What is malformed is left as it is."""
    numbers = count(1)

    def read(part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") not in ("image_pil", "image_url"):
            return part
        name = f"image {next(numbers)}"
        is_object = part["type"] == "image_pil"
        return image_part(_read(part.get("image_pil"), name)) if is_object else part

    return [
        {**message, "content": list(map(read, message["content"]))}
        if isinstance(message, Mapping) and isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _read(given: object, name: str) -> ImageFile:
    from PIL.Image import Image

    if isinstance(given, Image):
        return ImageFile.from_picture(given, name)
    if isinstance(given, bytes):
        return ImageFile(given, name)
    raise RequestError(f"{name} must be a PIL image or a file's bytes, not {type(given).__name__}")
