"""The tokenizer.json that a file's vocabulary stands for."""

import re
from collections import Counter
from collections.abc import Callable

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from stoker.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS, corrected_name
from stoker.checkpoint.gguf.vocabulary import Vocabulary
from stoker.protocol.errors import StokerError, first_line

_SPACE = "▁"  # as SentencePiece writes one
_MAX_PIECE_LENGTH = 512  # SentencePiece's own limit
_GEMMA4_TAG = re.compile(r"<\|.+>|<.+\|>")
_BERT_ROLES = {"bos_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]"}


def tokenizer_json(vocabulary: Vocabulary) -> str:
    origin, kind = vocabulary.origin, vocabulary.settings.text("model")
    if kind not in _BUILDERS:
        raise StokerError(
            f"{origin}: the tokenizer model {kind!r} is not supported, only {', '.join(_BUILDERS)}"
        )
    try:
        tokenizer = _BUILDERS[kind](vocabulary)
        tokenizer.encode("A trial, with ﬁ, é and 字.")
        return str(tokenizer.to_str())
    except (StokerError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises Exception, and its panics are not even that
        raise StokerError(f"{origin} has no valid tokenizer: {first_line(error)}") from None


def _byte_level_bpe(vocabulary: Vocabulary) -> Tokenizer:
    settings = vocabulary.settings
    name = settings.text("pre", "default")
    if name == "gemma4":
        return _gemma4(vocabulary)
    name = corrected_name(name, vocabulary.architecture)
    if name == "default":
        raise StokerError(
            f"{vocabulary.origin} does not say how its tokenizer splits text (tokenizer.ggml.pre); "
            "convert it again with a current llama.cpp"
        )
    if name not in PRE_TOKENIZERS:
        raise StokerError(
            f"{vocabulary.origin}: the pre-tokenizer {name!r} is not supported; "
            f"the supported ones are {', '.join(sorted(PRE_TOKENIZERS))}"
        )
    pre = PRE_TOKENIZERS[name]
    ids = _ids(vocabulary)
    tokenizer = Tokenizer(
        models.BPE(ids, _merges(vocabulary, ids), ignore_merges=pre.ignore_merges)
    )
    if settings.flag("normalizer.nfc", pre.is_nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    _add_tokens(tokenizer, vocabulary)
    _add_frame(tokenizer, vocabulary, adds_bos=pre.adds_bos)
    return tokenizer


def _sentencepiece_bpe(vocabulary: Vocabulary) -> Tokenizer:
    for role, default in ("unk_token", 0), ("bos_token", 1), ("eos_token", 2):
        if vocabulary.roles[role] is None:
            vocabulary.roles[role] = default
    ids = _ids(vocabulary)
    has_prefix = vocabulary.settings.flag("add_space_prefix", True)
    tokenizer = _with_byte_fallback(vocabulary, ids, _merges_by_score(vocabulary), has_prefix)
    # The file does not record that Phi-3's tags swallow the whitespace after them.
    is_phi3, keepers = vocabulary.architecture == "phi3", ("<unk>", "<s>", "<|endoftext|>")
    _add_tokens(tokenizer, vocabulary, rstrip=lambda token: is_phi3 and token not in keepers)
    _add_frame(tokenizer, vocabulary, adds_bos=True)
    return tokenizer


def _gemma4(vocabulary: Vocabulary) -> Tokenizer:
    # The converter makes some special tokens ordinary, for the sake of llama.cpp's parser.
    for at in vocabulary.added_ids():
        if _GEMMA4_TAG.fullmatch(vocabulary.tokens[at]):
            vocabulary.types[at] = TokenType.CONTROL
    ids = _ids(vocabulary)
    tokenizer = _with_byte_fallback(vocabulary, ids, _merges(vocabulary, ids), has_prefix=False)
    _add_tokens(tokenizer, vocabulary)
    _add_frame(tokenizer, vocabulary, adds_bos=True, always_adds_bos=True)  # early files deny it
    return tokenizer


def _with_byte_fallback(
    vocabulary: Vocabulary, ids: dict[str, int], merges: list[tuple[str, str]], has_prefix: bool
) -> Tokenizer:
    unknown = vocabulary.named_tokens().get("unk_token")
    tokenizer = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    if scheme := vocabulary.settings.text("metaspace.prepend_scheme", ""):
        has_prefix = scheme != "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        prefix = [normalizers.Prepend(_SPACE)] * has_prefix
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
    return tokenizer


def _wordpiece(vocabulary: Vocabulary) -> Tokenizer:
    # The converter marks the start of a word, where WordPiece marks each later piece.
    for at, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True)):
        if kind not in (TokenType.CONTROL, TokenType.UNKNOWN):
            vocabulary.tokens[at] = token[1:] if token.startswith(_SPACE) else f"##{token}"
    ids, roles = _ids(vocabulary), vocabulary.roles
    for role, token in _BERT_ROLES.items():
        roles[role] = ids.get(token, roles[role])
    first, separator, unknown = (_required(vocabulary, role) for role in _BERT_ROLES)
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    lowercases = vocabulary.settings.flag("normalizer.lowercase", True)
    strips_accents = vocabulary.settings.flag("normalizer.strip_accents", lowercases)
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowercases, strip_accents=strips_accents
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    _add_tokens(tokenizer, vocabulary)
    tokenizer.post_processor = processors.BertProcessing(
        (separator, ids[separator]), (first, ids[first])
    )
    return tokenizer


def _unigram(vocabulary: Vocabulary) -> Tokenizer:
    settings = vocabulary.settings
    pieces = list(zip(_ids(vocabulary), vocabulary.scores(), strict=True))
    unknown = vocabulary.tokens.index(_required(vocabulary, "unk_token"))
    tokenizer = Tokenizer(models.Unigram(pieces, unknown, byte_fallback=False))
    if settings.get("precompiled_charsmap") is not None:
        table = bytes(byte % 256 for byte in settings.array("precompiled_charsmap", int))
        # The library reserves memory by this field before it reads on.
        if int.from_bytes(table[:4], "little") > len(table) - 4:
            raise StokerError(f"{vocabulary.origin}: precompiled_charsmap is cut off")
        tokenizer.normalizer = normalizers.Precompiled(table)
    scheme = "always" if settings.flag("add_space_prefix", True) else "never"
    words = [pre_tokenizers.WhitespaceSplit()] * settings.flag("remove_extra_whitespaces")
    marks = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*words, marks])
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    _add_tokens(tokenizer, vocabulary)
    _add_frame(tokenizer, vocabulary, adds_bos=True, adds_eos=True)
    return tokenizer


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    ids = {token: at for at, token in enumerate(vocabulary.tokens)}
    if len(ids) < len(vocabulary.tokens):
        ((token, _),) = Counter(vocabulary.tokens).most_common(1)
        raise StokerError(f"{vocabulary.origin} has the token {token[:80]!r} twice")
    return ids


def _merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in vocabulary.settings.array("merges", str):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise StokerError(f"{vocabulary.origin}: the merge {merge[:80]!r} is not of its tokens")
        merges.append((left, right))
    return merges


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the best score."""
    scored = zip(vocabulary.tokens, vocabulary.scores(), vocabulary.types, strict=True)
    scores = {
        token: score
        for token, score, kind in scored
        if kind == TokenType.NORMAL and len(token) <= _MAX_PIECE_LENGTH
    }
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _add_tokens(
    tokenizer: Tokenizer, vocabulary: Vocabulary, rstrip: Callable[[str], bool] = lambda _: False
) -> None:
    typed = ((vocabulary.tokens[at], vocabulary.types[at]) for at in vocabulary.added_ids())
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=rstrip(token),
            )
            for token, kind in typed
        ]
    )


def _add_frame(
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    adds_bos: bool,
    adds_eos: bool = False,
    always_adds_bos: bool = False,
) -> None:
    """The special tokens around a text.

    `adds_bos` and `adds_eos` apply where the file does not say.
    """
    defaults = {"bos": adds_bos, "eos": adds_eos}
    tokens = {
        role: _required(vocabulary, f"{role}_token")
        for role, default in defaults.items()
        if vocabulary.settings.flag(f"add_{role}_token", default)
        or (role == "bos" and always_adds_bos)
    }
    if not tokens:
        return
    start, end = (["bos"] * ("bos" in tokens), ["eos"] * ("eos" in tokens))
    between = end * 2 if vocabulary.architecture == "bert" else end + start  # as RoBERTa has it
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end],
        pair=[*start, "$A", *between, "$B", *end],
        special_tokens=[
            {"id": role, "ids": [tokenizer.token_to_id(token)], "tokens": [token]}
            for role, token in tokens.items()
        ],
    )


def _required(vocabulary: Vocabulary, role: str) -> str:
    if (token := vocabulary.named_tokens().get(role)) is None:
        raise StokerError(f"{vocabulary.origin} has no {role}, which its tokenizer needs")
    return token


_BUILDERS = {
    "gpt2": _byte_level_bpe,
    "llama": _sentencepiece_bpe,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}
