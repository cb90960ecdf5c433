"""From what the user typed to a GGUF model's files."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.checkpoint.gguf.cache import VERSION
from stoker.checkpoint.gguf.checkpoint import SOURCE_FILE, Source
from stoker.checkpoint.gguf.names import (
    DEFAULT_TAG,
    choose,
    is_gguf_name,
    models_among,
    part_names,
    tagged,
)
from stoker.checkpoint.hub import NoListingError, cached_snapshots, commit_of_file, list_files
from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json

_MAGICS = (b"GGUF", b"lmgg", b"fmgg", b"tjgg")  # with GGML's, so that those are refused by name


def in_file(path: Path) -> Source | None:
    """Any part stands for the whole model. A file that Ollama keeps has no suffix."""
    is_gguf = is_gguf_name(path.name)
    if not is_gguf and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            is_gguf = file.read(4) in _MAGICS
    return Source(part_names(str(path.absolute()))[0]) if is_gguf else None


def in_folder(folder: Path, name: str, tag: str | None = None) -> Source | None:
    """None if the folder has no GGUF model, and no tag asks for one."""
    if os.path.exists(folder / SOURCE_FILE):  # noqa: PTH110 (Path's method raises if it is locked)
        return _recorded_source(folder / SOURCE_FILE)
    models = models_among(_files_in(folder))
    if not models and tag is None:
        return None
    return Source(str(folder.absolute() / choose(models, tag, name)))


def _files_in(folder: Path) -> list[str]:
    """Repositories keep a split model's parts in a subfolder."""
    with suppress(OSError):
        paths = (*folder.glob("*"), *folder.glob("[!.]*/*"))
        return [path.relative_to(folder).as_posix() for path in paths]
    return []


def _recorded_source(path: Path) -> Source:
    record = read_json(path)
    if record.get("version") == VERSION:
        with suppress(msgspec.ValidationError):
            return msgspec.convert([record.get(key) for key in Source._fields], Source)
    raise StokerError(f"{path} is not of version {VERSION}; give the GGUF file itself")


def on_hub(repository: str, tag: str | None, revision: str | None) -> Source | None:
    """With no tag, None unless the repository is known to hold GGUF models and no safetensors."""
    try:
        commit, files = list_files(repository, revision)
    except StokerError as error:
        return _without_listing(repository, tag, revision, error)
    models = models_among(files)
    if tag is None and (not models or any(name.endswith(".safetensors") for name in files)):
        return None
    return Source(_choose(models, tag, repository), repository, commit)


def _choose(models: list[str], tag: str | None, repository: str) -> str:
    return choose(models, tag or (DEFAULT_TAG if len(models) > 1 else None), repository)


def _without_listing(
    repository: str, tag: str | None, revision: str | None, error: StokerError
) -> Source | None:
    """The hub is out of reach, or it is a mirror that has only files."""
    cached = {each.name: _whole_models(each) for each in cached_snapshots(repository, revision)}
    for commit, models in cached.items():
        if found := tagged(models, tag or DEFAULT_TAG):
            return Source(choose(found, None, repository), repository, commit)
    for commit, models in cached.items():
        if models and tag is None:  # as for a repository that has only one
            return Source(choose(models, None, repository), repository, commit)
    if tag is None:
        return None
    if isinstance(error, NoListingError) and is_gguf_name(tag):
        first = part_names(tag)[0]
        return Source(first, repository, commit_of_file(repository, revision, first))
    raise error


def _whole_models(snapshot: Path) -> list[str]:
    files = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")}
    return [name for name in models_among(files) if files.issuperset(part_names(name))]
