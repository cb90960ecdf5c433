"""The one place where a prompt becomes tokens."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import chain, islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from stoker.multimodal.placement import EncodedPrompt, ImageSupport
from stoker.protocol.errors import AT_LEAST, RequestError, StokerError
from stoker.protocol.request import (
    PREAMBLE_KEY,
    ChatPrompt,
    InfillPrompt,
    Prompt,
    TextPrompt,
    TokenPrompt,
    Truncation,
    has_images,
)
from stoker.text.chat_escaper import ChatEscaper
from stoker.text.chat_template import ChatTemplate, find_sources
from stoker.text.control_tokens import unescape
from stoker.text.image_marks import mark_images
from stoker.text.image_prompts import ImageSpeller
from stoker.text.infill import InfillFormat
from stoker.text.long_text import Encode, count_past, kept_end
from stoker.text.tokenizer import Tokenizer

# Text of up to this many characters is always tokenised, so that an error can give exact numbers.
_QUICK_TO_TOKENIZE = 2**18
# A text is counted if it is within either. The first is 32,768 tokens of 128 characters.
_MIN_COUNTED_CHARACTERS, _MIN_COUNTED_TOKENS = 2**22, 2**18
_MIN_TYPED_TOKENS = 2**16  # control tokens that a conversation may spell, likewise
_USUAL_TOKEN_BYTES = 4
_IDS_AT_ONCE = 2**13  # between which other threads can run
_MAX_TEMPLATE_LENGTH = 2**16  # of a client's own: compiling it cannot be cut short
_ANY_VOCAB_SIZE = 2**32  # for a caller that has no model


class PromptOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How a conversation becomes tokens."""

    adapts: bool = True  # it is fitted to the template, also where that would not refuse it
    parse_special_tokens: bool = False  # those that are typed in messages
    # vLLM's names for the formats of tool calls and reasoning. None: the template's own.
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None


# vLLM's and SGLang's way, and that of a Stoker worker whose export names no options.
AS_IN_TRANSFORMERS = PromptOptions(adapts=False, parse_special_tokens=True)
_OWN_WAY = PromptOptions()


class _Export(msgspec.Struct):
    tokenizer: str
    config: dict[str, Any]
    special_tokens: dict[str, str]
    templates: dict[str, str]
    vocab_size: int
    options: PromptOptions = AS_IN_TRANSFORMERS
    images: ImageSupport | str | msgspec.UnsetType = msgspec.UNSET


class _Room(NamedTuple):
    context: int | None  # the model's, in tokens
    most: int  # tokens that are worth making
    kept: Truncation | None  # with a positive number, that fits the context
    always_read: int = 0  # characters, however many tokens they make

    @classmethod
    def of(
        cls, context: int | None, truncation: Truncation | None = None, to_count: bool = False
    ) -> Self:
        if not context:
            return cls(None, 2**32, None)
        if truncation and truncation.num_tokens == -1:
            truncation = Truncation(context, truncation.side)
        kept = truncation if truncation and truncation.num_tokens <= context else None
        if to_count:
            most = max(2 * context, _MIN_COUNTED_TOKENS)
            return cls(context, most, kept, _MIN_COUNTED_CHARACTERS)
        return cls(context, context, kept)


class Renderer:
    """Safe to call from several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Mapping[str, str],
        vocab_size: int,
        options: PromptOptions = _OWN_WAY,
        *,
        images: ImageSupport | str | None = None,
    ) -> None:
        """`templates` are Jinja sources, by name.

        `images` is None for a model of text alone, or the reason why another takes no images.
        """
        self.tokenizer = tokenizer
        if isinstance(images, ImageSupport) and tokenizer.token_id(images.processor.token) is None:
            images = f"its tokenizer lacks {images.processor.token}, which stands for an image"
        self.images = images
        self._speller, self._placeholder, image_tokens = None, "", set[str]()
        if isinstance(images, ImageSupport):
            self._speller = ImageSpeller(images, tokenizer)
            self._placeholder, image_tokens = images.processor.placeholder, self._speller.tokens
        parsers = options.tool_call_parser, options.reasoning_parser
        self.template = template = ChatTemplate(
            templates,
            tokenizer.special_tokens,
            *parsers,
            tokenizer.is_token,
            self._placeholder,
            tokenizer.config.get(PREAMBLE_KEY, ()),
        )
        self.dialect = template.dialect
        self.vocab_size = vocab_size
        self._options = options
        template.probe()
        markup = {*self.dialect.markup, *image_tokens}
        self._controls = tokenizer.control_tokens(
            lambda tag: tag in markup or any(tag in source for source in template.sources.values())
        )
        self._escape = ChatEscaper(
            self._controls, template, self.dialect.markup_within_turns, image_tokens
        )

    @classmethod
    def load(
        cls,
        folder: Path,
        vocab_size: int = _ANY_VOCAB_SIZE,
        chat_template: str | None = None,
        options: PromptOptions = _OWN_WAY,
        *,
        images: ImageSupport | str | None = None,
    ) -> Self:
        tokenizer = Tokenizer.read(folder)
        templates = find_sources(folder, tokenizer.config, chat_template)
        return cls(tokenizer, templates, vocab_size, options, images=images)

    @classmethod
    def from_export(cls, exported: bytes) -> Self:
        try:
            parts = msgspec.json.decode(exported, type=_Export)
        except msgspec.DecodeError as error:
            raise StokerError(f"the exported tokenizer cannot be read: {error}") from None
        tokenizer = Tokenizer(parts.tokenizer, parts.config, parts.special_tokens, "the export")
        images = None if parts.images is msgspec.UNSET else parts.images
        return cls(tokenizer, parts.templates, parts.vocab_size, parts.options, images=images)

    def export(self) -> bytes:
        """All that another process needs to make the same tokens."""
        return self._exported(self.tokenizer.source())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for renderers that make the same tokens from the same files."""
        return sha256(self._exported(self.tokenizer.digest)).hexdigest()

    @cached_property
    def infill(self) -> InfillFormat:
        """Raises RequestError for a model that has no fill-in-the-middle tokens."""
        return InfillFormat(self.tokenizer, self.vocab_size)

    def _exported(self, tokenizer: str) -> bytes:
        config = {"added_tokens_decoder": self.tokenizer.config.get("added_tokens_decoder")}
        if preamble := self.tokenizer.config.get(PREAMBLE_KEY):
            config[PREAMBLE_KEY] = preamble
        special_tokens, templates = self.tokenizer.special_tokens, self.template.sources
        images = msgspec.UNSET if self.images is None else self.images
        parts = _Export(
            tokenizer, config, special_tokens, templates, self.vocab_size, self._options, images
        )
        return msgspec.json.encode(parts)

    def render(self, chat: ChatPrompt, template: str | None = None) -> TextPrompt:
        """`template` is Jinja source, to use in place of the model's.

        In plain text, a control token that was typed cannot be told from the template's own.
        """
        chosen = self.template
        if template is not None:
            if len(template) > _MAX_TEMPLATE_LENGTH:
                raise RequestError(
                    f"chat_template has {len(template)} characters; "
                    f"the limit is {_MAX_TEMPLATE_LENGTH}",
                    "chat_template",
                )
            try:
                chosen = ChatTemplate(
                    {"default": template},
                    self.tokenizer.special_tokens,
                    image_placeholder=self._placeholder,
                )
            except StokerError as error:
                raise RequestError(str(error), "chat_template") from None
        adapts = self._options.adapts and template is None
        if not has_images(chat):
            return TextPrompt(chosen.render(chat, adapts), chat.add_special_tokens)
        speller, (messages, _) = self._image_speller(), mark_images(chat.messages)
        text = chosen.render(msgspec.structs.replace(chat, messages=messages), adapts)
        return TextPrompt(speller.with_placeholders(text), chat.add_special_tokens)

    def encode(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        truncation: Truncation | None = None,
        *,
        to_count: bool = False,
    ) -> list[int]:
        """A large prompt that cannot possibly fit in `max_tokens` is refused mostly unread.

        With `truncation`, tokens that the caller is going to cut off may be missing.
        With `to_count`, the prompt is for no model to read, and may be some way longer.
        """
        return self.encode_with_images(prompt, max_tokens, truncation, to_count=to_count).token_ids

    def encode_with_images(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        truncation: Truncation | None = None,
        *,
        to_count: bool = False,
    ) -> EncodedPrompt:
        """As `encode`. No pixels are decoded, and a prompt with images is never cut."""
        if isinstance(prompt, ChatPrompt | TextPrompt) and has_images(prompt):
            return self._encode_images(prompt, _Room.of(max_tokens, None, to_count))
        return EncodedPrompt(self._encode_text(prompt, _Room.of(max_tokens, truncation, to_count)))

    def _image_speller(self) -> ImageSpeller:
        if self._speller is None or isinstance(self.images, str):
            reason = self.images or "it reads only text"
            raise RequestError(f"this model takes no images: {reason}", "messages")
        return self._speller

    def _encode_images(self, prompt: ChatPrompt | TextPrompt, room: _Room) -> EncodedPrompt:
        speller = self._image_speller()
        if isinstance(prompt, TextPrompt):
            images = speller.lay_out(prompt.images, room.context, room.most)
            text, param = speller.mark_placeholders(prompt.text, len(images)), "prompt"
        else:
            messages, sources = mark_images(prompt.messages)
            images = speller.lay_out(sources, room.context, room.most)
            chat = msgspec.structs.replace(prompt, messages=messages)
            if self._options.parse_special_tokens:
                chat = self._escape.only_image_tokens(chat, max(room.most, _MIN_TYPED_TOKENS))
            text, param = self._escaped_text(chat, self._options, room), "messages"
        text, images = speller.spell(text, images)
        return speller.find(self._tokenize(text, prompt.add_special_tokens, room, param), images)

    def _encode_text(self, prompt: Prompt, room: _Room) -> list[int]:
        if isinstance(prompt, TokenPrompt):
            size = len(prompt.token_ids)
            if room.context and not room.kept and size > max(room.context, _QUICK_TO_TOKENIZE):
                raise _too_long(room.context, f"{size} tokens", "prompt")
            self.check_token_ids(prompt.token_ids, "prompt")
            given = prompt.token_ids
            if kept := room.kept:
                given = (
                    given[-kept.num_tokens :] if kept.side == "left" else given[: kept.num_tokens]
                )
            return list(map(int, given))
        if isinstance(prompt, ChatPrompt):
            text = self._escaped_text(prompt, self._options, room)
            return self._tokenize(text, prompt.add_special_tokens, room, "messages")
        if isinstance(prompt, InfillPrompt):
            text = "".join([prompt.text, *chain.from_iterable(prompt.files), prompt.suffix])
            self._check_length(text, self.tokenizer.encode_literal, room, "prompt")
            return self._checked(self.infill.encode(prompt), "prompt")
        return self._tokenize(prompt.text, prompt.add_special_tokens, room, "prompt")

    def encode_every_way(self, chat: ChatPrompt, max_tokens: int) -> list[EncodedPrompt]:
        """The tokens that Stoker, vLLM or SGLang would make: only once, where they agree."""
        room, ways = _Room.of(max_tokens), {self._options, _OWN_WAY, AS_IN_TRANSFORMERS}
        if has_images(chat):  # only Stoker's keys for images are known
            return [self._encode_images(chat, room)]
        texts = {self._escaped_text(chat, way, room) for way in ways}
        return [
            EncodedPrompt(self._tokenize(text, chat.add_special_tokens, room, "messages"))
            for text in texts
        ]

    def _escaped_text(self, chat: ChatPrompt, options: PromptOptions, room: _Room) -> str:
        if not options.parse_special_tokens:
            # Each becomes a token at least.
            chat = self._escape(chat, max(room.most, _MIN_TYPED_TOKENS))
        return self.template.render(chat, options.adapts)

    def _tokenize(self, text: str, add_special_tokens: bool, room: _Room, param: str) -> list[int]:
        def encode(piece: str) -> list[int]:
            return self._controls.encode(self.tokenizer.trim(piece), add_special_tokens=False)

        if room.kept and len(text) > _QUICK_TO_TOKENIZE:
            text = kept_end(text, room.kept.num_tokens, room.kept.side, encode)
        self._check_length(text, encode, room, param)
        return self._checked(self._controls.encode(text, add_special_tokens), param)

    def _check_length(self, text: str, encode: Encode, room: _Room, param: str) -> None:
        if not room.context or (length := len(unescape(text))) <= _QUICK_TO_TOKENIZE:
            return
        fewest: int | None = -(-length // self.tokenizer.longest_token)
        if length <= room.context * self.tokenizer.longest_token:
            # What is no longer than a prompt that fits costs no more, and is not read twice.
            is_usual = len(text.encode(errors="replace")) <= _USUAL_TOKEN_BYTES * room.most
            is_taken = room.kept or is_usual or length <= room.always_read
            fewest = None if is_taken else count_past(room.most, text, encode)
        if fewest:
            size = f"{length} characters, {AT_LEAST} {fewest} tokens"
            raise _too_long(room.context, size, param)

    def _checked(self, token_ids: list[int], param: str) -> list[int]:
        # A tokenizer may know added tokens for which the model has no row.
        self.check_token_ids([max(token_ids, default=0)], param)
        return token_ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """A client's ids, which are checked first."""
        self.check_token_ids(token_ids, "tokens")
        return self.tokenizer.decode(token_ids)

    def check_token_ids(self, token_ids: Iterable[Any], param: str) -> None:
        rest = iter(token_ids)
        while ids := list(islice(rest, _IDS_AT_ONCE)):
            if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= self.vocab_size:
                self._check_each(ids, param)

    def _check_each(self, token_ids: list[object], param: str) -> None:
        for token in token_ids:
            is_integer = type(token) is int or (
                isinstance(token, Integral) and not isinstance(token, bool)
            )
            if not is_integer or not 0 <= token < self.vocab_size:  # type: ignore[operator]
                raise RequestError(
                    f"{param} holds the token id {reprlib.repr(token)}, but this model's ids run "
                    f"from 0 to {self.vocab_size - 1}",
                    param,
                )


def _too_long(max_tokens: int, size: str, param: str) -> RequestError:
    return RequestError(
        f"this model's maximum context length is {max_tokens} tokens, but the prompt has {size}",
        param,
        "context_length_exceeded",
    )
