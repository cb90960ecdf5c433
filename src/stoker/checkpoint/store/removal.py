"""Removes a model from the Hub's cache, with what Stoker has made from it."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path, PurePosixPath
from typing import Any

from stoker.checkpoint.base import cache_prefix
from stoker.checkpoint.gguf.cache import translations_folder
from stoker.checkpoint.gguf.checkpoint import SOURCE_FILE
from stoker.checkpoint.gguf.finder import cached_files
from stoker.checkpoint.gguf.names import (
    choose,
    is_gguf_name,
    models_among,
    part_names,
    projectors_among,
)
from stoker.checkpoint.hub import cache_root, cached_snapshots, repository_folder
from stoker.checkpoint.loader import ollama_manifest
from stoker.checkpoint.store.download import PARTIAL_SUFFIX, unfinished_files
from stoker.checkpoint.store.hub_cache import parse_name, repositories
from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json

# A snapshot that still has one of these is some model's, even if it is another program's.
_WEIGHTS = (".safetensors", ".gguf", ".bin", ".onnx", ".pt", ".pth", ".h5", ".msgpack", ".ot")


def remove(name: str, cache_dir: str | None = None) -> int:
    """Returns the bytes freed. Also takes a model whose download is unfinished.

    Other quantisations, formats and branches of the repository stay, with all that they use.
    """
    if manifest := ollama_manifest(name):
        raise StokerError(
            f"{manifest.name} is in Ollama's store, which Stoker never changes; "
            f"run `ollama rm {manifest.name}`"
        )
    repository, tag = parse_name(name)
    if repository not in repositories():
        raise StokerError(f"there is no model {name!r:.200} on disk; `stoker list` shows them")
    folder, partials = repository_folder(repository), unfinished_files(repository)
    snapshots = {each: cached_files(each) for each in cached_snapshots(repository, None)}
    names = {_base(file) for files in snapshots.values() for file in files} | {*partials.values()}
    cached = {file for files in snapshots.values() for file in files}
    known = cached | (names - set(map(_base, cached)))
    own = _own_files(known, repository, tag)
    try:
        freed = _remove_derived(repository, snapshots, own, cache_dir)
        doomed = [path for path, file in partials.items() if file in set(map(_base, own))]
        links = [
            snapshot / file for snapshot, files in snapshots.items() for file in own & {*files}
        ]
        emptied = [
            snapshot
            for snapshot, files in snapshots.items()
            if len(doomed) == len(partials) and not _has_weights({*files} - own)
        ]
        links += [snapshot / file for snapshot in emptied for file in snapshots[snapshot]]
        return freed + _delete(folder, {*links, *doomed}, emptied)
    except OSError as error:
        raise StokerError(f"cannot remove {error.filename or name}: {error.strerror}") from None


def _base(file: str) -> str:
    return PurePosixPath(file).name


def _has_weights(files: Iterable[str]) -> bool:
    return any(file.lower().endswith(_WEIGHTS) for file in files)


def _own_files(files: set[str], repository: str, tag: str | None) -> set[str]:
    """The model's weights, with the mmproj files if no other model is left to use them."""
    models = models_among(files)
    others = {
        file for file in files if file.endswith(".safetensors") or file == "openvino_model.bin"
    }
    if tag is None and others:
        return others
    towers = set(projectors_among(files))
    if not models and (tag is None or towers):  # a pull that ended before the model's own file
        if _has_weights(file for file in files if not is_gguf_name(file)) and not towers:
            raise StokerError(
                f"{repository} has no weights that Stoker reads; remove it with `hf cache`"
            )
        return towers
    return {*part_names(choose(models, tag, repository)), *(towers if len(models) == 1 else ())}


def _delete(folder: Path, paths: set[Path], emptied: list[Path]) -> int:
    """`paths` are links to blobs, or files. A blob goes once no snapshot links to it."""
    from huggingface_hub import DeleteCacheStrategy

    def blob_of(path: Path) -> Path:
        return folder / "blobs" / path.readlink().name if path.is_symlink() else path

    others = (path for path in (folder / "snapshots").rglob("*") if path not in paths)
    unused = set(map(blob_of, paths)) - set(map(blob_of, others))
    unused = {path for path in unused if path.exists()}
    is_last = set(emptied) >= set((folder / "snapshots").glob("*")) and all(
        path in unused or not path.name.endswith(PARTIAL_SUFFIX)
        for path in (folder / "blobs").glob("*")
    )
    if is_last:  # with what the library's own interrupted downloads have left
        unused |= {path for path in (folder / "blobs").glob("*") if path.exists()}
    freed = sum(path.stat().st_size for path in unused)
    for path in paths - unused:  # the links first, so that none is ever left without its blob
        path.unlink()
    # Later releases share blobs among repositories, and know when the last user of one has gone.
    has_sharing = "cache_dir" in {field.name for field in fields(DeleteCacheStrategy)}
    options: dict[str, Any] = {"cache_dir": cache_root()} if has_sharing else {}
    nothing = frozenset[Path]()
    DeleteCacheStrategy(freed, frozenset(unused), nothing, nothing, nothing, **options).execute()
    for path in unused:  # the library only logs a failure
        path.unlink(missing_ok=True)
    for ref in (folder / "refs").rglob("*"):
        if ref.is_file() and ref.read_text().strip() in {each.name for each in emptied}:
            ref.unlink()
    for each in [folder] if is_last else emptied:
        if each.is_symlink():
            each.unlink()
        elif each.exists():
            shutil.rmtree(each)
    return freed


def _remove_derived(
    repository: str, snapshots: Iterable[Path], files: set[str], cache_dir: str | None
) -> int:
    """The packed weights, and a GGUF model's translated tokenizer. Both can be made again."""
    freed = 0
    with suppress(StokerError, OSError):
        cache = EngineConfig(model="", cache_dir=cache_dir).cache_folder
        prefixes = tuple(cache_prefix(at.name, Path(file)) for at in snapshots for file in files)
        for path in cache.glob("weights-v*/*.weights"):
            if path.name.startswith(prefixes):
                size = path.stat().st_size
                path.unlink()
                freed += size
        for path in translations_folder(cache_dir).glob(f"*/{SOURCE_FILE}"):
            source = read_json(path)
            if source.get("repository") == repository and source.get("first_file") in files:
                size = sum(each.stat().st_size for each in path.parent.glob("*.json"))
                shutil.rmtree(path.parent)
                freed += size
    return freed
