"""From a hub name or a path to a checkpoint. A new format is recognised here."""

import os
from pathlib import Path

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import ADAPTER_CONFIG_FILE
from stoker.checkpoint.gguf import finder
from stoker.checkpoint.gguf.finder import Found
from stoker.checkpoint.gguf.names import is_gguf_name, models_among, tagged
from stoker.checkpoint.gguf.pairing import Mmproj, open_paired
from stoker.checkpoint.hub import cached_snapshots, download_small_files
from stoker.checkpoint.ollama.manifests import Manifest, find_manifest, ollama_hint
from stoker.checkpoint.openvino import GRAPH_FILE, OpenVINOCheckpoint
from stoker.checkpoint.safetensors import INDEX_FILE, SINGLE_FILE, SafetensorsCheckpoint
from stoker.protocol.errors import StokerError

# Any of these says that a folder is not to be searched for GGUF files.
_OWN_FILES = (SINGLE_FILE, INDEX_FILE, GRAPH_FILE, ADAPTER_CONFIG_FILE)


def locate(
    model: str, revision: str | None = None, cache_dir: str | None = None, *, mmproj: Mmproj = None
) -> Checkpoint:
    """Downloads all but the weights. A folder or a hub name may end in a GGUF tag, as :Q8_0.

    A name is a path if there is one, then a model in Ollama's store, and last one on the hub.

    `mmproj` is a GGUF model's vision tower: a path, or a file's name beside the model. With None,
    one that fits is looked for there. With False, the model is opened without one.
    """
    found = _find(model, revision)
    if isinstance(found, Found):
        return open_paired(model, found, mmproj, revision, cache_dir)
    if isinstance(mmproj, str):
        raise StokerError(f"an mmproj file goes with a GGUF model, and {model} is not one")
    return found


def locate_on_hub(repository: str, tag: str | None) -> Checkpoint:
    """As `locate`, but no folder or other store is taken for the name."""
    name = repository if tag is None else f"{repository}:{tag}"
    found = _find_on_hub(name, repository, tag, None)
    return open_paired(name, found, None, None, None) if isinstance(found, Found) else found


def locate_tokenizer(model: str) -> Path:
    """Its folder. One that has a tokenizer.json is taken as it is, whatever weights it holds."""
    if _exists(Path(model, "tokenizer.json")):
        return _expanded(model)
    return locate(model, mmproj=False).tokenizer_folder


def _find(model: str, revision: str | None) -> Checkpoint | Found:
    place, tag = model, None
    if ":" in model and "://" not in model and not _exists(model):
        place, _, tag = model.rpartition(":")
    if _exists(place):
        if revision is not None:
            kind = "folder" if _expanded(place).is_dir() else "file"
            raise StokerError(f"a revision applies to hub models, but {place} is a {kind}")
        return _find_local(model, place, tag)
    if revision is None and (manifest := ollama_manifest(model)):
        return finder.in_ollamas_store(manifest)
    if is_gguf_name(place):
        raise StokerError(f"there is no file {place}; one on the hub is ORG/REPO:FILE.gguf")
    if place.lower().startswith(("hf.co/", "huggingface.co/")):  # as Ollama names the hub's models
        place, tag = place.partition("/")[2], None if tag == "latest" else tag
        return _find_on_hub(place if tag is None else f"{place}:{tag}", place, tag, revision)
    if place.startswith((".", "/", "~")) or place.count("/") > 1:
        raise StokerError(f"there is no folder {place}")
    try:
        return _find_on_hub(model, place, tag, revision)
    except StokerError as error:
        if "/" in place:
            raise
        raise StokerError(f"{error}{ollama_hint(model)}") from None


def ollama_manifest(name: str) -> Manifest | None:
    """A name that is also that of a repository in the hub's cache is the hub's, but for :latest."""
    if (manifest := find_manifest(name)) is None:
        return None
    repository, _, tag = name.partition(":")
    is_hubs = repository.count("/") == 1 and tag.lower() != "latest"
    if is_hubs and (snapshots := cached_snapshots(repository, None)):
        files = [file for each in snapshots for file in finder.cached_files(each)]
        if not tag or tagged(models_among(files), tag):
            return None
    return manifest


def _expanded(path: str) -> Path:
    # os.path, because Path's methods raise on an unknown user or a name that is too long.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _exists(path: str | Path) -> bool:
    return os.path.exists(_expanded(str(path)))  # noqa: PTH110


def _has_own_files(folder: Path) -> bool:
    return any(_exists(folder / name) for name in _OWN_FILES)


def _find_local(model: str, place: str, tag: str | None) -> Checkpoint | Found:
    path = _expanded(place)
    if not path.is_dir():
        if tag is not None:
            raise StokerError(f"{place} is a file, so it takes no tag such as :{tag}")
        if found := finder.in_file(path):
            return found
        raise StokerError(f"{model} is a file; give the folder that holds config.json")
    if (tag or not _has_own_files(path)) and (found := finder.in_folder(path, place, tag or None)):
        return found
    return open_folder(model, path)


def _find_on_hub(
    model: str, repository: str, tag: str | None, revision: str | None
) -> Checkpoint | Found:
    if tag and (found := finder.on_hub(repository, tag, revision)):
        return found
    try:
        folder = download_small_files(model, revision, [INDEX_FILE, GRAPH_FILE])
    except StokerError:
        if found := finder.on_hub(model, None, revision):
            return found
        raise
    # Many repositories of GGUF files also have the config.json of the model that they came from.
    if not _has_own_files(folder) and (found := finder.on_hub(model, None, revision)):
        return found
    return open_folder(model, folder, commit=folder.name)


def open_folder(name: str, folder: Path, commit: str | None = None) -> Checkpoint:
    if (folder / GRAPH_FILE).exists():
        return OpenVINOCheckpoint(name, folder, commit)
    return SafetensorsCheckpoint(name, folder, commit)
