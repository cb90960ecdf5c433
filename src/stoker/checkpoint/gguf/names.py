"""What the names of GGUF files say: which belong to one model, and how each is quantised."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from stoker.protocol.errors import StokerError

DEFAULT_TAG = "Q4_K_M"

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# A vision tower, a draft head, or what macOS leaves on a foreign disk.
_NOT_A_MODEL = re.compile(r".*mmproj.*|mtp-.*|\..*", re.IGNORECASE)
_IMPORTANCE_MATRIX = re.compile(r"(.*[-._])?imatrix(_\w+)?\.gguf", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?F16|FP16|F32|MXFP4\w*)(?![a-z0-9])", re.I)
_FILLERS = {"mmproj", "model", "ggml", "gguf", "i1", "imat", "imatrix"}  # words that name no model
# A half-precision tower is as good as its original, in half the bytes of F32.
_PROJECTOR_TAGS = ("F16", "FP16", "BF16", "F32", "", "Q8_0")


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """All files of the model that `name` is a file of, in order."""
    if (match := _PART.fullmatch(name)) is None or not 0 < int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each language model. One that is there both whole and split is whole."""
    own = {name for name in files if _is_model(PurePosixPath(name).name)}
    split = {name: match[1] + match[4] for name in own if (match := _PART.fullmatch(name))}
    return sorted({part_names(name)[0] for name in own if split.get(name) not in own})


def _is_model(name: str) -> bool:
    """One that was quantised with an importance matrix may say so too, beside its type."""
    is_matrix = _IMPORTANCE_MATRIX.fullmatch(name) and "Q" not in tag_of(name).upper()
    return is_gguf_name(name) and not is_matrix and not _NOT_A_MODEL.fullmatch(name)


def projectors_among(files: Iterable[str]) -> list[str]:
    """The mmproj files, those of the best precision to serve from first."""

    def rank(file: str) -> int:
        tag = tag_of(PurePosixPath(file).name).upper()
        return _PROJECTOR_TAGS.index(tag) if tag in _PROJECTOR_TAGS else len(_PROJECTOR_TAGS)

    return sorted(filter(_is_projector, files), key=rank)


def _is_projector(file: str) -> bool:
    name = PurePosixPath(file).name.lower()
    return is_gguf_name(name) and "mmproj" in name and not name.startswith(".")


def model_key(file: str) -> str:
    """What the names of a model's files share, whatever their types. Empty for mmproj-F16.gguf."""
    name = _PART.sub(r"\1", PurePosixPath(file).name).lower()
    words = re.findall(r"[^\W_]+", _TAG.sub("", name))
    return "".join(word for word in words if word not in _FILLERS)


def is_tag(name: str) -> bool:
    return _TAG.fullmatch(name) is not None


def tagged(models: Iterable[str], tag: str) -> list[str]:
    """`tag` is a quantisation such as Q4_K_M, or a file's name. Its case is ignored."""
    if is_gguf_name(tag):
        first = part_names(tag)[0].lower()
        exact = [name for name in models if name.lower() == first]
        return exact or [name for name in models if name.lower().endswith(f"/{first}")]
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    found = [name for name in models if pattern.search(name)]
    # Q2_K is not UD-Q2_K, where a repository has both.
    return [name for name in found if tag_of(name).lower() == tag.lower()] or found


def choose(models: list[str], tag: str | None, place: str) -> str:
    """The only one of `models`, or the only one with the tag."""
    found = models if tag is None else tagged(models, tag)
    if len(found) == 1:
        return found[0]
    if not models:
        raise StokerError(f"{place} has no GGUF file of a language model")
    listed = found or models
    tags = [tag_of(name) for name in listed]
    choices = tags if all(tags) and len({*map(str.lower, tags)}) == len(tags) else listed
    problem = "several GGUF models" if found else f"no GGUF file for {tag}"
    raise StokerError(
        f"{place} has {problem}; choose as in {place}:{choices[0]} from {', '.join(choices)}"
    )


def tag_of(name: str) -> str:
    matches = list(_TAG.finditer(name))
    return matches[-1][0] if matches else ""
