"""From what the user typed to a GGUF model's files."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from stoker.checkpoint.gguf.cache import VERSION
from stoker.checkpoint.gguf.checkpoint import SOURCE_FILE, Source
from stoker.checkpoint.gguf.names import (
    DEFAULT_TAG,
    choose,
    is_gguf_name,
    is_tag,
    models_among,
    part_names,
    tagged,
)
from stoker.checkpoint.hub import NoListingError, cached_snapshots, commit_of_file, list_files
from stoker.checkpoint.ollama.manifests import Manifest
from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json

_MAGICS = (b"GGUF", b"lmgg", b"fmgg", b"tjgg")  # with GGML's, so that those are refused by name


class Found(NamedTuple):
    source: Source
    neighbours: list[str]  # the files among which its mmproj may be, named as `source` names files


def in_file(path: Path) -> Found | None:
    """Any part stands for the whole model. A file that Ollama keeps has no suffix."""
    is_gguf = is_gguf_name(path.name)
    if not is_gguf and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            is_gguf = file.read(4) in _MAGICS
    return _local(Path(part_names(str(path.absolute()))[0])) if is_gguf else None


def in_ollamas_store(manifest: Manifest) -> Found:
    model = manifest.read()
    projector = None if model.projector is None else str(model.projector)
    adapters = tuple(map(str, model.adapters))
    source = Source(str(model.weights), None, None, projector, adapters, model.modelfile)
    return Found(source, [])


def _local(first_file: Path) -> Found:
    folder = first_file.parent
    # Repositories give each type or split model a subfolder, and keep the mmproj above it.
    is_nested = is_tag(folder.name) or len(part_names(first_file.name)) > 1
    files: list[str] = []
    for each in (folder, folder.parent) if is_nested else (folder,):
        with suppress(OSError):
            files += sorted(map(str, each.iterdir()))
    return Found(Source(str(first_file)), files)


def _in_repository(first_file: str, repository: str, commit: str, files: list[str]) -> Found:
    """Its neighbours are in its own folder, and then in each one above."""
    folders = PurePosixPath(first_file).parents
    near = [
        file for each in folders for file in sorted(files) if PurePosixPath(file).parent == each
    ]
    return Found(Source(first_file, repository, commit), near)


def in_folder(folder: Path, name: str, tag: str | None = None) -> Found | None:
    """None if the folder has no GGUF model, and no tag asks for one."""
    if os.path.exists(folder / SOURCE_FILE):  # noqa: PTH110 (Path's method raises if it is locked)
        return Found(_recorded_source(folder / SOURCE_FILE), [])
    models = models_among(_files_in(folder))
    if not models and tag is None:
        return None
    return _local(folder.absolute() / choose(models, tag, name))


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
            return msgspec.convert(record, Source)
    raise StokerError(f"{path} is not of version {VERSION}; give the GGUF file itself")


def on_hub(repository: str, tag: str | None, revision: str | None) -> Found | None:
    """With no tag, None unless the repository is known to hold GGUF models and no safetensors."""
    try:
        commit, files = list_files(repository, revision)
    except StokerError as error:
        return _without_listing(repository, tag, revision, error)
    models = models_among(files)
    if tag is None and (not models or any(name.endswith(".safetensors") for name in files)):
        return None
    return _in_repository(_choose(models, tag, repository), repository, commit, files)


def _choose(models: list[str], tag: str | None, repository: str) -> str:
    return choose(models, tag or (DEFAULT_TAG if len(models) > 1 else None), repository)


def _without_listing(
    repository: str, tag: str | None, revision: str | None, error: StokerError
) -> Found | None:
    """The hub is out of reach, or it is a mirror that has only files."""
    files = {each.name: cached_files(each) for each in cached_snapshots(repository, revision)}
    cached = {commit: whole_models(set(own)) for commit, own in files.items()}
    for commit, models in cached.items():
        if found := tagged(models, tag or DEFAULT_TAG):
            return _in_repository(
                choose(found, None, repository), repository, commit, files[commit]
            )
    for commit, models in cached.items():
        if models and tag is None:  # as for a repository that has only one
            return _in_repository(
                choose(models, None, repository), repository, commit, files[commit]
            )
    if tag is None:
        return None
    if isinstance(error, NoListingError) and is_gguf_name(tag):
        first = part_names(tag)[0]
        return Found(Source(first, repository, commit_of_file(repository, revision, first)), [])
    raise error


def cached_files(snapshot: Path) -> list[str]:
    """A link whose blob has been deleted is no file."""
    paths = snapshot.rglob("*")
    return [path.relative_to(snapshot).as_posix() for path in paths if path.is_file()]


def whole_models(files: set[str]) -> list[str]:
    return [name for name in models_among(files) if files.issuperset(part_names(name))]
