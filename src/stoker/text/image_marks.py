"""While a conversation is escaped and adapted, a mark in its text stands for each image.

So messages can be joined, moved or given another role with no regard to images, and the rendered
text still says which image goes where. A template gets a mark as a part of type `image` in the
roles where it shows those, and as text elsewhere.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence

from stoker.protocol.image_parts import Messages, Part, replace_images, source_of
from stoker.text.messages import Message

# Letters and digits pass through any template. Random, so that no text holds it.
_PREFIX = f"Image{secrets.token_hex(12)}N"
_MARK = re.compile(rf"({_PREFIX}\d{{1,9}}[ST])")


def mark(index: int, is_shown: bool = False) -> str:
    """`is_shown`: it stands where a template wrote its placeholder, and was not passed as text."""
    return f"{_PREFIX}{index}{'S' if is_shown else 'T'}"


def has_marks(text: str) -> bool:
    return _PREFIX in text


def mark_images(messages: Messages) -> tuple[Messages, list[object]]:
    """The messages with marks for images, and each mark's source."""
    sources: list[object] = []

    def marked(part: Part) -> Part:
        sources.append(source_of(part))
        return {"type": "text", "text": mark(len(sources) - 1)}

    return replace_images(messages, marked), sources


def as_image_parts(
    messages: Sequence[Message], roles: Collection[str]
) -> tuple[list[Message], list[int]]:
    """Turns the marks in `roles` into image parts. Also returns their indices, in order."""
    taken: list[int] = []

    def split(part: Part) -> Iterator[Part]:
        if not has_marks(part.get("text", "")):
            yield part
            return
        for at, piece in enumerate(_MARK.split(part["text"])):
            if at % 2:
                taken.append(_index(piece))
                yield {"type": "image"}
            elif piece:
                yield {"type": "text", "text": piece}

    def converted(message: Message) -> Message:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if message["role"] in roles and any(has_marks(part.get("text", "")) for part in parts):
            return message | {"content": [piece for part in parts for piece in split(part)]}
        return message

    return list(map(converted, messages)), taken


def restore_marks(text: str, placeholder: str, indices: Sequence[int]) -> str | None:
    """Puts marks back where the template wrote `placeholder`. None if they do not pair up.

    Some templates put a message's images before its text, but none changes the images' own order.
    """
    first, *rest = text.split(placeholder, len(indices) + 1)
    if len(rest) != len(indices):
        return None
    return first + "".join(mark(at, True) + after for at, after in zip(indices, rest, strict=True))


def marked_order(text: str) -> list[int]:
    """The images' indices, as they come in the text."""
    return [_index(found) for found in _MARK.findall(text)]


def replace_marks(text: str, spell: Callable[[int, bool], str]) -> str:
    """`spell` is given an image's index, and its mark's `is_shown`."""
    return _MARK.sub(lambda found: spell(_index(found[0]), found[0].endswith("S")), text)


def _index(found: str) -> int:
    return int(found[len(_PREFIX) : -1])
