"""How byte-level BPE splits text before it merges. A file has only a name for it."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignore_merges: bool = False  # a piece that is a token is taken whole
    # These two apply where the file does not say.
    adds_bos: bool = False
    is_nfc: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _like_gpt4(number: str, letters: str = r"\p{L}") -> tuple[str]:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (f"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}|{symbols}|{_SPACES}",)


def _like_gpt4o(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_CODER = (
    *(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+"),
    *("[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT),
)
_BY_NAMES = {
    "gpt-2 phi-2 olmo mpt roberta-bpe granite-docling trillion mellum": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2 midm-2.0": PreTokenizer(
        _like_gpt4(_DIGITS), True, True
    ),
    "smaug-bpe glm4 glm5": PreTokenizer(_like_gpt4(_DIGITS), ignore_merges=True),
    "dbrx chatglm-bpe": PreTokenizer(_like_gpt4(_DIGITS)),
    "qwen2 deepseek-r1-qwen megrez f2llmv2": PreTokenizer(_like_gpt4(_DIGIT), is_nfc=True),
    "qwen35": PreTokenizer(_like_gpt4(_DIGIT, r"\p{L}\p{M}"), is_nfc=True),
    "tekken pixtral": PreTokenizer(_like_gpt4o(_DIGIT), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4": PreTokenizer(_like_gpt4o(_DIGITS, f"{_CONTRACTION}?")),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}


def corrected_name(name: str, architecture: str) -> str:
    """The converter finds the name by tokenising a sample, which misleads it for some families."""
    if name == "refact" and architecture.startswith("granite"):
        return "gpt-2"  # Granite 3 does not split off digits, which the sample does not show
    # transformers 5 gives DBRX's vocabulary GPT-2's rules, whatever tokenizer.json says. Only
    # Granite Docling, which is a Llama, was trained with those; not Granite 4, OLMo or Phi-4.
    return "dbrx" if name == "granite-docling" and architecture != "llama" else name
