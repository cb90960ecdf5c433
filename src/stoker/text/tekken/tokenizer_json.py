"""The text of a tokenizer.json that gives tekken's ids."""

import logging
from typing import Any

import msgspec

from stoker.text.byte_level import in_letters
from stoker.text.tekken.file import Tekken

logger = logging.getLogger(__name__)

_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT4_PATTERN_START = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_AS_TYPED = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def convert(tekken: Tekken) -> str:
    special, pieces = tekken.special_names, list(map(in_letters, tekken.tokens))
    known = set(pieces)
    # Tekken joins the pair that makes the token of lowest rank, and lists no pairs.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in known and piece[cut:] in known
    ]
    vocab = {piece: token_id for token_id, piece in enumerate([*special, *pieces])}
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    split["pattern"] = {"Regex": tekken.config.pattern}
    document = {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": name, "special": True, **_AS_TYPED}
            for token_id, name in enumerate(special)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL]},
        "post_processor": _after_bos(vocab["<s>"]),
        "decoder": _BYTE_LEVEL,
        # A word that is a token is taken whole, even if no merges lead to it.
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": True},
    }
    return msgspec.json.encode(document).decode()


def _after_bos(bos_id: int) -> dict[str, Any]:
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [bos_id], "tokens": ["<s>"]}},
    }


def with_right_pattern(source: str) -> str:
    """Some of Mistral's tokenizer.json files have tekken's tokens but GPT-4's way to split words.

    Their models were trained on tekken's. Any other file is returned as it is.
    """
    if '"[/INST]"' not in source:
        return source
    try:
        document = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
        added = {each["content"]: each["id"] for each in _decoded(document["added_tokens"])}
        pre_tokenizer = _decoded(document["pre_tokenizer"])
        pattern = pre_tokenizer["pretokenizers"][0]["pattern"]
        is_tekken = (added["[INST]"], added["[/INST]"]) == (3, 4)
        if not is_tekken or not pattern["Regex"].startswith(_GPT4_PATTERN_START):
            return source
    except (msgspec.DecodeError, RecursionError, LookupError, TypeError, AttributeError):
        return source  # it is of another kind, or the library will say what is wrong with it
    logger.info("Splitting words as tekken does, since tokenizer.json has a known wrong pattern")
    pattern["Regex"] = _PATTERN
    return msgspec.json.encode({**document, "pre_tokenizer": pre_tokenizer}).decode()


def _decoded(raw: msgspec.Raw) -> Any:
    return msgspec.json.decode(raw)
