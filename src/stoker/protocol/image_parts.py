"""Finds the images in a conversation. Every API's are turned into OpenAI's `image_url` parts.

The messages are not validated yet, so whatever is malformed is passed over, for others to refuse.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stoker.protocol.errors import RequestError

Messages = Sequence[Mapping[str, Any]]
Part = dict[str, Any]


def image_part(source: object) -> Part:
    """`source` is a URL. In one process, it may also be an ImageFile."""
    return {"type": "image_url", "image_url": {"url": source}}


def is_remote_url(source: object) -> bool:
    return isinstance(source, str) and source[:5].lower() != "data:"


def image_parts(messages: Messages) -> Iterator[Part]:
    return (part for message in messages for part in _parts(message) if _is_image(part))


def source_of(part: Part) -> Any:
    given = part.get("image_url")
    if not (source := given.get("url") if isinstance(given, Mapping) else given):
        raise RequestError(
            "an image_url part must have a url; an image cannot be named by a uuid alone",
            "messages",
        )
    return source


def replace_images(messages: Messages, replacement: Callable[[Part], Part]) -> Messages:
    """A copy, with each image's part replaced, in order. Other messages are shared."""
    return [
        {**message, "content": [replacement(p) if _is_image(p) else p for p in parts]}
        if any(map(_is_image, parts := _parts(message)))
        else message
        for message in messages
    ]


def _parts(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else []


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"
