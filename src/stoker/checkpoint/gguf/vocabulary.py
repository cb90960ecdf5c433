"""A file's tokens, with their types and their roles."""

from gguf import TokenType

from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.ollama.tokens import corrected_settings
from stoker.protocol.errors import StokerError

# By transformers' name for each role. The format has the misspelling.
_ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
    "sep_token": "seperator_token_id",
    "cls_token": "cls_token_id",
    "mask_token": "mask_token_id",
}
# The converter keeps only one of a checkpoint's stop tokens, so the others are known by their text.
_STOP_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<|observation|>", "<end_of_utterance>"),
}
# Some tools export these as ordinary tokens, which would then be split, and end no answer.
_TURN_MARKS = _STOP_TOKENS | {"<|im_start|>", "<start_of_turn>", "<|turn>"}
_ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)


class Vocabulary:
    def __init__(self, metadata: Metadata, origin: str) -> None:
        settings = metadata.under("tokenizer.ggml")
        self.origin = origin
        self.architecture = metadata.text("general.architecture")
        if settings.get("tokens") is None:
            raise StokerError(f"{origin} has no tokenizer")
        tokens: list[str] = settings.array("tokens", str)
        self.settings = settings = corrected_settings(metadata, tokens, origin)
        self.num_stored = len(tokens)
        self.types: list[int] = [TokenType.NORMAL] * len(tokens)
        if settings.get("token_type") is not None:
            self.types = settings.array("token_type", int, len(tokens))
        for at in (at for at, token in enumerate(tokens) if token in _TURN_MARKS):
            if self.types[at] == TokenType.NORMAL:
                self.types[at] = TokenType.CONTROL
        self.roles = {role: self.token_id(key) for role, key in _ROLE_KEYS.items()}
        # The converter pads the list to the embedding's size. Such rows are no tokens.
        while tokens and self.types[-1] == TokenType.UNUSED:
            del tokens[-1], self.types[-1]
        self.tokens = [token or f"[EMPTY_{at}]" for at, token in enumerate(tokens)]
        if not tokens:
            raise StokerError(f"{origin} has an empty vocabulary")

    def token_id(self, key: str) -> int | None:
        """None too for an id such as -1, which some files have for a token that they lack."""
        value = self.settings.get(key)
        return value if type(value) is int and 0 <= value < self.num_stored else None

    def named_tokens(self) -> dict[str, str]:
        known = ((role, at) for role, at in self.roles.items() if at is not None)
        return {role: self.tokens[at] for role, at in known if at < len(self.tokens)}

    def make_special(self, token: str) -> int | None:
        """Gives its id, or None if there is no such token."""
        if token not in self.tokens:
            return None
        self.types[at := self.tokens.index(token)] = TokenType.CONTROL
        return at

    def append(self, token: str) -> int:
        """Adds a special token that the file lacks, and gives its id."""
        self.tokens.append(token)
        self.types.append(TokenType.CONTROL)
        return len(self.tokens) - 1

    def added_ids(self) -> list[int]:
        """Of the tokens that are found in a text before it is split."""
        return [at for at, kind in enumerate(self.types) if kind in _ADDED_TYPES]

    def scores(self) -> list[float]:
        scores: list[float] = self.settings.array("scores", float, self.num_stored)
        if not all(abs(score) < float("inf") for score in scores):
            raise StokerError(f"{self.origin}: the tokens' scores must be finite")
        return scores[: len(self.tokens)] + [0.0] * (len(self.tokens) - len(scores))

    def stop_ids(self) -> list[int]:
        added = {self.tokens[at]: at for at in self.added_ids()}
        known = set(_STOP_TOKENS)
        if "<|return|>" in added:  # in gpt-oss's format, <|end|> only ends one part of an answer
            known.remove("<|end|>")
        if "<|observation|>" in added:  # GLM ends its turn by starting the next
            known.add("<|user|>")
        stated = (self.token_id(f"{role}_token_id") for role in ("eos", "eot", "eom"))
        has_list = self.settings.get("eos_token_ids") is not None  # as Ollama's files have
        listed = self.settings.array("eos_token_ids", int) if has_list else []
        listed = [at for at in listed if 0 <= at < self.num_stored]
        found = (added[token] for token in sorted(known) if token in added)
        return list(dict.fromkeys(at for at in (*stated, *listed, *found) if at is not None))
