"""Spells a prompt's images in its text, and finds them again among its tokens."""

from collections.abc import Sequence

from stoker.multimodal.image import ImageFile
from stoker.multimodal.placement import EncodedPrompt, ImageSupport, count_tokens, place
from stoker.multimodal.processors import ImageLayout, QwenProcessor
from stoker.protocol.errors import AT_LEAST, RequestError
from stoker.text.control_tokens import Escaper
from stoker.text.image_marks import mark, marked_order, replace_marks
from stoker.text.tokenizer import Tokenizer

LaidOut = tuple[ImageFile, ImageLayout]


class ImageSpeller:
    def __init__(self, support: ImageSupport, tokenizer: Tokenizer) -> None:
        self._support = support
        self._processor = processor = support.processor
        self.tokens = {processor.token, processor.placeholder}  # that no typed text may become
        self._token_id = tokenizer.token_id(processor.token)
        self._escape = Escaper(self.tokens)
        # Qwen's templates write these two, where other families leave theirs to the processor.
        is_qwen = isinstance(processor, QwenProcessor)
        self._frame = "<|vision_start|>{}<|vision_end|>" if is_qwen else "{}"

    def lay_out(self, sources: Sequence[object], context: int | None, most: int) -> list[LaidOut]:
        """Refuses images that alone make more than `most` tokens, for a model of that `context`."""
        images, num_tokens = [], 0
        for image in self._support.read(sources):
            images.append((image, layout := self._processor.layout(image.size)))
            if (num_tokens := num_tokens + count_tokens(layout)) > most:
                size = f"{len(sources)} image{'s' * (len(sources) > 1)}"
                raise RequestError(
                    f"this model's maximum context length is {context} tokens, but the prompt has "
                    f"{size}, {AT_LEAST} {num_tokens} tokens",
                    "messages",
                    "context_length_exceeded",
                )
        return images

    def mark_placeholders(self, text: str, num_images: int) -> str:
        """For a plain prompt, in which the caller has written what a template would."""
        placeholder = self._processor.placeholder
        if (found := text.count(placeholder)) != num_images:
            raise RequestError(
                f"the prompt must hold {placeholder} once for each of its {num_images} images, "
                f"not {found} times",
                "prompt",
            )
        first, *rest = text.split(placeholder)
        return first + "".join(mark(at, is_shown=True) + after for at, after in enumerate(rest))

    def spell(self, text: str, images: Sequence[LaidOut]) -> tuple[str, list[LaidOut]]:
        """The text with each mark's tokens, and the images in the order that it has them."""
        order = marked_order(text)
        if sorted(order) != list(range(len(images))):
            faulty = [at + 1 for at in range(len(images)) if order.count(at) != 1] or [len(images)]
            raise RequestError(
                f"the chat template leaves out or repeats image {faulty[0]}", "messages"
            )

        def tokens(index: int, is_shown: bool) -> str:
            spelled = images[index][1].text
            return spelled if is_shown else self._frame.format(spelled)

        return replace_marks(self._escape(text), tokens), [images[at] for at in order]

    def with_placeholders(self, text: str) -> str:
        """The text as a template gives it."""
        own = self._processor.placeholder
        return replace_marks(text, lambda _, is_shown: own if is_shown else self._frame.format(own))

    def find(self, token_ids: list[int], images: Sequence[LaidOut]) -> EncodedPrompt:
        positions = [at for at, token_id in enumerate(token_ids) if token_id == self._token_id]
        return EncodedPrompt(token_ids, list(place(self._support, images, positions)))
