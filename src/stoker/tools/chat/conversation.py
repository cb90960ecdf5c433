"""The messages so far, and showing each answer as it comes."""

import base64
import re
import sys
import time
from pathlib import Path
from typing import Any

from stoker.multimodal.image import MAX_IMAGE_BYTES, ImageFile
from stoker.protocol.errors import StokerError
from stoker.protocol.image_parts import image_part
from stoker.tools.chat.models import ChatModel, Message, Piece

# A model's output must not drive the terminal, and nor must a server's messages.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MEDIA_TYPES = {b"\x89": "png", b"\xff": "jpeg", b"G": "gif", b"R": "webp"}  # by the first byte


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)


def notify(text: str) -> None:
    """Only answers go to the standard output."""
    print(printable(text), file=sys.stderr, flush=True)


def read_image(path: Path) -> dict[str, Any]:
    """As a part of a message."""
    try:
        if (path := path.expanduser()).exists() and not path.is_file():
            raise StokerError(f"{path} is not a file")
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:
        raise StokerError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise StokerError(f"{path} is larger than the limit of {MAX_IMAGE_BYTES} bytes")
    ImageFile(data, str(path))
    encoded = base64.b64encode(data).decode()
    return image_part(f"data:image/{_MEDIA_TYPES[data[:1]]};base64,{encoded}")


class Conversation:
    def __init__(self, model: ChatModel, system_prompt: str | None, shows_stats: bool) -> None:
        self.model = model
        self.system_prompt = system_prompt
        self.images: list[dict[str, Any]] = []  # for the next message
        self.shows_reasoning = False
        self._shows_stats = shows_stats
        self._turns: list[Message] = []

    def clear(self) -> None:
        self._turns, self.images = [], []

    def say(self, text: str) -> None:
        """Like `ask`, but an error is shown, and the conversation goes on without that message."""
        had_images = bool(self.images)
        try:
            self.ask(text)
        except StokerError as error:
            is_full = getattr(error, "code", None) == "context_length_exceeded" and self._turns
            notify(f"error: {error}{'; /clear starts over' if is_full else ''}")
            if had_images:
                notify("(the message's images are no longer attached)")

    def ask(self, text: str) -> bool:
        """Returns False if Ctrl-C stopped the answer. What there is of it is kept."""
        images, self.images = self.images, []
        content = [*images, {"type": "text", "text": text}] if images else text
        turns: list[Message] = [*self._turns, {"role": "user", "content": content}]
        opening = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        answer, is_whole = _Answer(self.shows_reasoning), True
        try:
            self.model.answer([*opening, *turns], answer.add)
        except KeyboardInterrupt:
            is_whole = False
        except StokerError:
            if answer.has_begun:
                answer.end()
            raise
        answer.end()
        if is_whole or answer.text:
            self._turns = [*turns, {"role": "assistant", "content": answer.text}]
        else:
            self.images = images
            notify("(stopped before any answer, so the message is left out)")
        if answer.finish_reason == "length":
            notify("(the answer stopped at the token limit)")
        if self._shows_stats and answer.has_begun:
            notify(answer.stats())
        return is_whole


class _Answer:
    def __init__(self, shows_reasoning: bool) -> None:
        self.text = ""
        self.finish_reason: str | None = None
        self._shows_reasoning = shows_reasoning
        self._is_reasoning = False
        self._num_tokens: int | None = None
        self._asked_at = time.perf_counter()
        self._began_at: float | None = None

    @property
    def has_begun(self) -> bool:
        return self._began_at is not None

    def add(self, piece: Piece) -> None:
        if self._began_at is None and (piece.text or piece.reasoning):
            self._began_at = time.perf_counter()
        self.text += piece.text
        self.finish_reason = piece.finish_reason or self.finish_reason
        self._num_tokens = piece.num_tokens or self._num_tokens
        if piece.reasoning and self._shows_reasoning:
            if not self._is_reasoning:
                self._is_reasoning = True
                notify("Thinking...")
            print(printable(piece.reasoning), end="", file=sys.stderr, flush=True)
        if piece.text:
            self._end_reasoning()
            print(printable(piece.text), end="", flush=True)

    def end(self) -> None:
        self._end_reasoning()
        print(flush=True)

    def stats(self) -> str:
        now = time.perf_counter()
        began_at = self._began_at or now
        first = f"first token after {began_at - self._asked_at:.2f} s"
        if (count := self._num_tokens or 0) < 2:
            return f"({first})"
        return f"({first}, then {(count - 1) / (now - began_at):.1f} tokens/s; {count} tokens)"

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            notify("\n...done thinking.\n")
