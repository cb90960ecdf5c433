"""Prompts and generation requests. A router sends the same objects on to its workers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from stoker.protocol.errors import RequestError
from stoker.protocol.image_parts import image_parts
from stoker.protocol.sampling_params import SamplingParams
from stoker.protocol.structured_outputs import ToolUse, callable_tools

MAX_SEQUENCES = 1024  # prompts times n, in one request
MAX_SALT_LENGTH = 1024
MAX_INFILL_FILES = 1024
# In tokenizer_config.json: messages that start each conversation, such as a stored system prompt.
PREAMBLE_KEY = "stoker_preamble"
SYSTEM_ROLES = ("system", "developer")
# The sampling settings that only a Modelfile of Ollama's has defaults for.
PRESETS = ("stop", "seed", "presence_penalty", "frequency_penalty", "repeat_last_n")

# Refused here, before any routing: other servers hand these to `apply_chat_template`.
_RESERVED_KWARGS = {
    "messages",
    "tools",
    "documents",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "tokenize",
}


class _Message(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Defaults are not sent, so an older worker refuses a new field only when it is used."""


class TextPrompt(_Message, frozen=True, tag="text"):
    text: str
    add_special_tokens: bool = True
    images: Sequence[Any] = ()  # one for each placeholder in the text, as `image_part` takes them


class TokenPrompt(_Message, frozen=True, tag="tokens"):
    token_ids: Sequence[Any]  # as given; they are checked against the model's vocabulary


class InfillPrompt(_Message, frozen=True, tag="infill"):
    """A gap to fill, for a model that has fill-in-the-middle tokens."""

    text: str  # before the gap
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # other files' names and texts, as context
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        if len(self.files) > MAX_INFILL_FILES:
            raise RequestError(
                f"input_extra has {len(self.files)} entries; the limit is {MAX_INFILL_FILES}",
                "input_extra",
            )

    @property
    def num_characters(self) -> int:
        return len(self.text) + len(self.suffix) + sum(len(a) + len(b) for a, b in self.files)


class ChatPrompt(_Message, frozen=True, tag="chat"):
    """A conversation in OpenAI's message format, with the chat template's options."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = {}
    add_special_tokens: bool = False  # templates write the BOS token themselves

    def __post_init__(self) -> None:
        if reserved := _RESERVED_KWARGS.intersection(self.template_kwargs):
            raise RequestError(
                f"{min(reserved)} cannot be set in chat_template_kwargs", "chat_template_kwargs"
            )


Prompt = TextPrompt | TokenPrompt | InfillPrompt | ChatPrompt


def has_images(prompt: Prompt) -> bool:
    if isinstance(prompt, ChatPrompt):
        return any(image_parts(prompt.messages))
    return isinstance(prompt, TextPrompt) and bool(prompt.images)


def check_keep_alive(seconds: float | None) -> None:
    if seconds is not None and not math.isfinite(seconds):
        raise RequestError("keep_alive must be finite; a negative one sets no limit", "keep_alive")


class Truncation(_Message, frozen=True):
    """`truncate_prompt_tokens`: each prompt is cut to at most `num_tokens`."""

    num_tokens: int  # -1: what the context has beside the output
    side: Literal["left", "right"] = "left"  # which is cut off

    def __post_init__(self) -> None:
        if self.num_tokens < 1 and self.num_tokens != -1:
            raise RequestError(
                f"truncate_prompt_tokens must be -1 or at least 1, not {self.num_tokens}",
                "truncate_prompt_tokens",
            )


class Progress(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """How far a choice has come, so that another worker can resume it if this one fails."""

    token_ids: list[int] = []  # generated
    num_characters: int = 0  # of text delivered, which can lag behind the tokens
    is_finished: bool = False
    is_unparsed: bool = False  # it began on a server that leaves any reasoning in the text
    adapter_digest: str = ""  # of the LoRA adapter that began it, with which alone it may go on


class Encoded(_Message, frozen=True):
    """The prompts' tokens, which spare a worker that has the same tokenizer from making them."""

    fingerprint: str  # of the Renderer that made them
    token_ids: Sequence[Sequence[int]]


class GenerationRequest(_Message, frozen=True):
    """`params.n` choices for each prompt. Choice `j` of prompt `i` has index `i * n + j`."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    model: str | None = None  # None: the default model
    cache_salt: str | None = None
    echo: bool = False  # start each choice's text with its prompt's
    stream: bool = True  # else no delta is passed on before the last, so a retry can start over
    needs_token_ids: bool = False  # else deltas may lack them, as some servers' do
    tool_use: ToolUse | None = None  # None: a chat's tools are only shown to the model
    encoded: Encoded | None = None
    progress: Mapping[int, Progress] = {}  # by index, for the choices that are to be continued
    truncation: Truncation | None = None
    priority: int = 0  # lower is sooner
    keep_alive: float | None = None  # seconds, as ModelHost takes them
    # In place of the model's PRESETS, with None for off. In `params`, off looks like unset.
    presets: Mapping[str, int | None] = {}

    def __post_init__(self) -> None:
        check_keep_alive(self.keep_alive)
        if unknown := self.presets.keys() - PRESETS:
            raise RequestError(f"there is no preset {min(unknown)!r:.80}", "presets")
        if not 0 < self.num_choices <= MAX_SEQUENCES:
            raise RequestError(
                f"the request asks for {self.num_choices} choices; the limit is {MAX_SEQUENCES}",
                "prompt",
            )
        if self.cache_salt is not None and not 0 < len(self.cache_salt) <= MAX_SALT_LENGTH:
            raise RequestError(
                f"cache_salt must have 1 to {MAX_SALT_LENGTH} characters", "cache_salt"
            )
        if type(self.priority) is not int or not -(2**31) <= self.priority < 2**31:
            raise RequestError("priority must be an integer of at most 32 bits", "priority")
        if self.tool_use is not None:
            if self.params.bad_words:  # beside the calls' grammar, they could leave no token
                raise RequestError("bad_words cannot be kept out of tool calls", "bad_words")
            for prompt in self.prompts:
                callable_tools(getattr(prompt, "tools", None) or (), self.tool_use)
        if self.is_infill and (self.echo or self.truncation):
            name = "echo" if self.echo else "truncate_prompt_tokens"
            raise RequestError(f"{name} cannot be combined with a suffix", name)
        if self.encoded is not None and len(self.encoded.token_ids) != len(self.prompts):
            raise RequestError("encoded must have one entry for each prompt", "encoded")
        if not all(0 <= index < self.num_choices for index in self.progress):
            raise RequestError("progress names a choice that the request lacks", "progress")

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def is_infill(self) -> bool:
        return isinstance(self.prompts[0], InfillPrompt)

    @property
    def has_images(self) -> bool:
        return any(map(has_images, self.prompts))

    def prompt_limit(self, max_model_len: int | None) -> int | None:
        """The length that prompts are cut to. None if they are not cut, or no room is known."""
        if self.truncation is None:
            return None
        if self.truncation.num_tokens > 0:
            return self.truncation.num_tokens
        output = self.params.max_tokens
        room = (max_model_len or 0) - (max(self.params.min_tokens, 1) if output is None else output)
        return room if room > 0 else None

    def truncate(self, token_ids: list[int], max_model_len: int | None) -> list[int]:
        """What is kept of one prompt. Cutting it again changes nothing."""
        if self.truncation is None or (limit := self.prompt_limit(max_model_len)) is None:
            return token_ids
        if len(token_ids) > limit and self.has_images:
            raise RequestError(
                f"a prompt with images cannot be truncated, and this one has {len(token_ids)} "
                f"tokens where {limit} are allowed",
                "truncate_prompt_tokens",
                "context_length_exceeded",
            )
        return token_ids[-limit:] if self.truncation.side == "left" else token_ids[:limit]
