"""Fill-in-the-middle prompts, in the form that a tokenizer's control tokens point to."""

from typing import NamedTuple

from stoker.protocol.errors import RequestError
from stoker.protocol.request import InfillPrompt
from stoker.text.tokenizer import Tokenizer


class _FimTokens(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None  # None: the suffix comes first, and the model carries on the prefix


_FIM_TOKENS = (
    _FimTokens("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    _FimTokens("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _FimTokens("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _FimTokens("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _FimTokens("[PREFIX]", "[SUFFIX]", None),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_NEXT_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# Each means that the gap is filled. A chat model's own end tokens often lack them.
_ENDS = (
    *_REPOSITORY,
    *_NEXT_FILE,
    *("<|fim_pad|>", "<fim_pad>", "<|filename|>", "<filename>", "[MIDDLE]"),
    *("<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "<|EOT|>", "<｜end▁of▁sentence｜>"),
)


class InfillFormat:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        """Raises RequestError for a model that has no fill-in-the-middle tokens."""
        known = tokenizer.control_tokens(lambda _: False).ids
        self._ids = ids = {text: token for text, token in known.items() if token < vocab_size}
        found = [each for each in _FIM_TOKENS if ids.keys() >= {*filter(None, each)}]
        if not found:
            raise RequestError(
                "this model has no fill-in-the-middle tokens, which suffix and /infill need",
                "suffix",
            )
        self._tokenizer = tokenizer
        self._fim = found[0]
        self.end_ids = frozenset(self._known(*filter(None, found[0]), *_ENDS))

    def encode(self, prompt: InfillPrompt) -> list[int]:
        """All text stays text, even where a file holds a control token's text."""
        opening = self._opening() if prompt.add_special_tokens else []
        before = prompt.text
        if prompt.files and (next_file := self._known(*_NEXT_FILE)[:1]):
            if repository := self._known(*_REPOSITORY)[:1]:
                opening += repository + self._continuing("project\n")
            # Editors do not name the file that is being edited.
            for name, text in (*prompt.files, ("current", "")):
                opening += next_file + self._continuing(f"{name}\n{text}")
        else:
            before = "".join(f"--- {name} ---\n{text}\n\n" for name, text in prompt.files) + before

        ids, fim = self._ids, self._fim
        prefix = [ids[fim.prefix], *self._tokenizer.encode_literal(before)]
        suffix = [ids[fim.suffix], *self._continuing(prompt.suffix)]
        if fim.middle is None:
            return [*opening, *suffix, *prefix]
        return [*opening, *prefix, *suffix, ids[fim.middle]]

    def _known(self, *texts: str) -> list[int]:
        return [self._ids[text] for text in texts if text in self._ids]

    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text, which is its BOS token or nothing."""
        framed, bare = (self._tokenizer.encode("a", is_framed) for is_framed in (True, False))
        return framed[: framed.index(bare[0])]

    def _continuing(self, text: str) -> list[int]:
        """Encodes text without the space that SentencePiece puts at the start of one."""
        encode = self._tokenizer.encode_literal
        if self._tokenizer.strips_leading_space:
            guard, guarded = encode("\n"), encode(f"\n{text}")
            if guarded[: len(guard)] == guard:
                return guarded[len(guard) :]
        return encode(text)
