"""What Ollama's converter leaves out of a vocabulary's metadata, or states wrongly."""

import logging
import re

from gguf import TokenType

from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.ollama.models import as_array, is_ollamas
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)

_PADDING = re.compile(r"\[PAD\d+\]")
_SPLITTING_BY_ARCHITECTURE = {
    "gpt-oss": "gpt-4o",
    "mistral3": "tekken",
    "olmo2": "dbrx",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), "qwen2"),
}
# By a token that only one family's vocabulary has.
_SPLITTING_BY_TOKEN = {
    "<|start_header_id|>": "llama-bpe",
    "<|im_sep|>": "dbrx",
    "<|endofprompt|>": "gpt-4o",
    "[TOOL_CALLS]": "tekken",
    "<jupyter_start>": "smollm",
}


def corrected_settings(metadata: Metadata, tokens: list[str], origin: str) -> Metadata:
    """The keys under tokenizer.ggml."""
    settings, architecture = metadata.under("tokenizer.ggml"), metadata.text("general.architecture")
    kind, splitting = settings.text("model"), settings.text("pre", "default")
    if not is_ollamas(metadata):
        # Ollama's library has files of Llama 3 from before llama.cpp recorded this.
        is_llama3 = splitting == "default" and "<|start_header_id|>" in tokens
        return settings.with_values(pre="llama-bpe") if is_llama3 else settings
    if settings.get("token_type") is not None:
        types = settings.array("token_type", int, len(tokens))
        for at in reversed(range(len(tokens))):
            if types[at] != TokenType.USER_DEFINED or not _PADDING.fullmatch(tokens[at]):
                break
            types[at] = TokenType.UNUSED
        settings = settings.with_values(token_type=as_array(types))
    if kind == "bert":
        is_cased = any(
            token.startswith("▁") and token[1:].istitle()
            for token in tokens[:5000]
            if token[1:].isascii()
        )
        return settings.with_values(**{"normalizer.lowercase": not is_cased})
    if kind == "llama" and splitting != "gemma4":
        return (
            settings.with_values(add_space_prefix=False) if architecture == "gemma3" else settings
        )
    if splitting == "gemma4" or "<0x0A>" in tokens:
        if not architecture.startswith("gemma"):
            raise StokerError(
                f"{origin} calls a SentencePiece vocabulary byte-level; create the model again, "
                "from a folder that has its tokenizer.model"
            )
        return settings.with_values(model="gemma4")
    if architecture == "qwen3next":  # it names Qwen3.5's
        splitting = "qwen2"
    elif splitting == "default":
        splitting = _splitting(architecture, set(tokens), origin)
    # It says no wherever tokenizer_config.json is silent, as Llama 3's is.
    adds_bos = settings.get("add_bos_token") or (
        splitting == "llama-bpe" and architecture == "llama"
    )
    return settings.with_values(pre=splitting, add_bos_token=adds_bos)


def _splitting(architecture: str, tokens: set[str], origin: str) -> str:
    """The converter knows only a few patterns, and calls any other the default."""
    known = (name for token, name in _SPLITTING_BY_TOKEN.items() if token in tokens)
    if name := _SPLITTING_BY_ARCHITECTURE.get(architecture) or next(known, None):
        return name
    logger.warning("%s does not say how its tokenizer splits text, so GPT-2's way is used", origin)
    return "gpt-2"
