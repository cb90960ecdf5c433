"""What a tekken.json holds."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec

from stoker.protocol.errors import StokerError
from stoker.utils.files import read_text

TEKKEN_FILE = "tekken.json"

# Files up to v7 may leave their special tokens unlisted.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    # The bound is far above any published file's 1,000: each gets a name, listed or not.
    default_num_special_tokens: Annotated[int, msgspec.Meta(ge=3, le=2**14)]
    version: Annotated[str, msgspec.Meta(pattern=r"^v[0-9]{1,4}\Z")]


class _SpecialToken(msgspec.Struct):
    rank: int
    token_str: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class _Token(msgspec.Struct, gc=False):
    rank: int
    # Finding a token's merges takes time in the square of its length.
    token_bytes: Annotated[bytes, msgspec.Meta(min_length=1, max_length=1024)]


class EffortSetting(msgspec.Struct):
    values: list[_Effort]
    default: _Effort | None = None


class _Settings(msgspec.Struct):
    reasoning_effort: EffortSetting | None = None


class TekkenHeader(msgspec.Struct, kw_only=True):
    """All but the vocabulary."""

    config: _Config
    special_tokens: list[_SpecialToken] | None = None
    model_settings_builder: _Settings | None = None
    # A model that takes images has one of these two, by its version.
    image: dict[str, object] | None = None
    multimodal: dict[str, object] | None = None

    @property
    def version(self) -> int:
        return int(self.config.version[1:])

    @property
    def special_names(self) -> list[str]:
        """By id. They come before all other tokens."""
        listed = [each.token_str for each in self.special_tokens or ()] or _EARLY_SPECIAL_TOKENS
        unlisted = range(len(listed), self.config.default_num_special_tokens)
        return [*listed, *(f"<SPECIAL_{token_id}>" for token_id in unlisted)]

    def __post_init__(self) -> None:
        if not self.special_tokens and self.version > 7:
            raise ValueError(f"a file of {self.config.version} must list its special_tokens")
        if any(each.rank != at for at, each in enumerate(self.special_tokens or ())):
            raise ValueError("special_tokens are not in the order of their ranks")
        names = self.special_names
        if not len(names) == len(set(names)) == self.config.default_num_special_tokens:
            raise ValueError("special_tokens repeat, or are more than default_num_special_tokens")
        if not {"<s>", "</s>"} <= set(names):
            raise ValueError("special_tokens lack <s> or </s>")


class Tekken(TekkenHeader):
    vocab: list[_Token]

    @property
    def tokens(self) -> list[bytes]:
        """By rank. A file lists more than its model uses."""
        return [each.token_bytes for each in self.vocab[: self._num_used]]

    @property
    def _num_used(self) -> int:
        return self.config.default_vocab_size - self.config.default_num_special_tokens

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 256 <= self._num_used <= len(self.vocab):
            raise ValueError(f"default_vocab_size does not fit its {len(self.vocab)} tokens")
        if any(each.rank != at for at, each in enumerate(self.vocab)):
            raise ValueError("vocab is not in the order of its ranks")
        if (tokens := self.tokens)[:256] != [bytes([byte]) for byte in range(256)]:
            raise ValueError("vocab does not begin with the 256 bytes")
        if len(set(tokens)) < len(tokens):
            raise ValueError("vocab has a token twice")


_Part = TypeVar("_Part", bound=TekkenHeader)


def read_tekken(path: Path, part: type[_Part]) -> _Part:
    try:
        return msgspec.json.decode(read_text(path), type=part)
    except (msgspec.DecodeError, RecursionError) as error:
        raise StokerError(f"{path} is not a valid tekken tokenizer: {error}") from None
