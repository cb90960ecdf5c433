"""Text that stands in for images whose tokens a router cannot work out.

Those of another server's model are not known, nor those of a URL that only the worker fetches. The
tokens are right up to the first image, and from there on equal only for equal images.
"""

from hashlib import sha256

import msgspec

from stoker.multimodal.placement import ImageSupport
from stoker.protocol.image_parts import Part, image_parts, is_remote_url, replace_images, source_of
from stoker.protocol.request import ChatPrompt, Prompt, has_images
from stoker.text.renderer import Renderer

_REPEATS = 8  # of a digest, so that an image weighs some hundreds of tokens, as most do


def takes_images(renderer: Renderer | None) -> bool:
    return renderer is not None and isinstance(renderer.images, ImageSupport)


def needs_estimate(renderer: Renderer | None, prompt: Prompt) -> bool:
    if not (isinstance(prompt, ChatPrompt) and has_images(prompt)):
        return False
    sources = map(source_of, image_parts(prompt.messages))
    return not takes_images(renderer) or any(map(is_remote_url, sources))


def with_stand_ins(prompt: Prompt, text: str | None = None) -> Prompt:
    """Without `text`, each image has its own."""

    def stand_in(part: Part) -> Part:
        if text is not None:
            return {"type": "text", "text": text}
        digest = sha256(str(source_of(part)).encode(errors="replace")).hexdigest()
        return {"type": "text", "text": digest * _REPEATS}

    if not isinstance(prompt, ChatPrompt):
        return prompt
    return msgspec.structs.replace(prompt, messages=replace_images(prompt.messages, stand_in))
