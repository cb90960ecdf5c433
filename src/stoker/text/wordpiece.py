"""Makes a tokenizer of a vocab.txt, which is all that many checkpoints of BERT's family have."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json, read_text

VOCAB_FILE, ADDED_TOKENS_FILE = "vocab.txt", "added_tokens.json"

_BERT_TOKENS = {
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "pad_token": "[PAD]",
    "mask_token": "[MASK]",
}
_MPNET_TOKENS = _BERT_TOKENS | {
    "cls_token": "<s>",
    "sep_token": "</s>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}
# Other classes, such as BertJapaneseTokenizer, keep a vocab.txt too, but split words otherwise.
_DEFAULT_TOKENS = {"bert": _BERT_TOKENS, "distilbert": _BERT_TOKENS, "mpnet": _MPNET_TOKENS}


def convert_vocab(path: Path, config: dict[str, Any], named: dict[str, str]) -> str:
    """The text of a tokenizer.json. `config` is tokenizer_config.json, with its `named` tokens."""
    kind = _kind(path.parent, config)
    named = _DEFAULT_TOKENS[kind] | named
    lines = read_text(path).removesuffix("\n").split("\n")
    vocab = {token: token_id for token_id, token in enumerate(lines)}
    for name in ("unk_token", "cls_token", "sep_token"):
        if named[name] not in vocab:
            raise StokerError(f"{path} lacks the {name} {named[name]}")
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token=named["unk_token"]))
    try:
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
    except TypeError:
        raise StokerError(
            "tokenizer_config.json: do_lower_case, strip_accents and tokenize_chinese_chars must "
            "be true or false"
        ) from None
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    sep, cls = ((named[name], vocab[named[name]]) for name in ("sep_token", "cls_token"))
    tokenizer.post_processor = (
        processors.RobertaProcessing(sep, cls, trim_offsets=False, add_prefix_space=False)
        if kind == "mpnet"
        else processors.BertProcessing(sep, cls)
    )
    special = [*named.values(), *_special_tokens(path.parent, config)]
    tokenizer.add_special_tokens([token for token in special if token in vocab])
    if not config.get("added_tokens_decoder"):  # which says the same, and more
        _add_tokens(tokenizer, path.with_name(ADDED_TOKENS_FILE), set(special))
    return str(tokenizer.to_str())


def _kind(folder: Path, config: dict[str, Any]) -> str:
    model = read_json(folder / "config.json", optional=True)
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type")
    kind = str(name or "bert").removesuffix("Fast").removesuffix("Tokenizer").lower()
    if kind not in _DEFAULT_TOKENS:
        raise StokerError(
            f"{folder} has no tokenizer.json, and its {VOCAB_FILE} is for {name}, which is not "
            "BERT's WordPiece"
        )
    return kind


def _special_tokens(folder: Path, config: dict[str, Any]) -> list[str]:
    """Those with no role. Markers such as [unused1] are in the vocabulary, but must stay whole."""
    files = config, read_json(folder / "special_tokens_map.json", optional=True)
    keys = "additional_special_tokens", "extra_special_tokens", "added_tokens_decoder"
    groups = [file.get(key) for file in files for key in keys]
    groups = [list(each.values()) if isinstance(each, dict) else each for each in groups]
    entries = (entry for each in groups if isinstance(each, list) for entry in each)
    tokens = (each.get("content") if isinstance(each, dict) else each for each in entries)
    return [each for each in tokens if isinstance(each, str)]


def _add_tokens(tokenizer: Tokenizer, path: Path, special: set[str]) -> None:
    added = read_json(path, optional=True)
    if any(type(token_id) is not int for token_id in added.values()):
        raise StokerError(f"{path} must give each token its id")
    for token in sorted(added, key=added.__getitem__):
        (tokenizer.add_special_tokens if token in special else tokenizer.add_tokens)([token])
        if tokenizer.token_to_id(token) != added[token]:
            raise StokerError(f"{path}: the id of {token!r} does not follow on from {VOCAB_FILE}")
