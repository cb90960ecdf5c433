"""Which models the Hub's cache holds, and which files make up each."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.gguf.finder import cached_files, whole_models
from stoker.checkpoint.gguf.names import part_names, projectors_among, tag_of, tagged
from stoker.checkpoint.hub import cache_root, cached_snapshots, offline
from stoker.checkpoint.loader import open_folder
from stoker.checkpoint.safetensors import SINGLE_FILE
from stoker.checkpoint.sentence_files import has_logit_score, read_recipe
from stoker.checkpoint.store.details import folder_details, gguf_details, supported_task
from stoker.protocol.errors import StokerError
from stoker.protocol.stored import StoredModel

_HOST = re.compile(r"^(https?://)?(hf|huggingface)\.co/", re.IGNORECASE)
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.safetensors|\.gguf)")
_TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "vocab.txt")


class HubName(NamedTuple):
    repository: str
    tag: str | None  # a GGUF quantisation, or a file's name

    def __str__(self) -> str:
        return self.repository if self.tag is None else f"{self.repository}:{self.tag}"


def parse_name(name: str) -> HubName:
    """Also takes Ollama's spelling, as in hf.co/ORG/REPO:latest, and any case that is cached."""
    repository, _, tag = _HOST.sub("", name).removesuffix("/").partition(":")
    cached = repositories()
    if repository not in cached:
        repository = next((own for own in cached if own.lower() == repository.lower()), repository)
    return HubName(repository, None if tag.lower() in ("", "latest") else tag)


def repositories() -> list[str]:
    with suppress(OSError):
        folders = sorted(cache_root().glob("models--*"))
        return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
    return []


def models_in(repository: str) -> Iterator[StoredModel]:
    """Those that are whole and supported. Its safetensors come first, as `locate` takes those."""
    for snapshot in cached_snapshots(repository, "main"):
        with suppress(StokerError, OSError):
            yield _folder_model(repository, snapshot)
    seen: set[str] = set()
    for snapshot in cached_snapshots(repository, None):
        files = cached_files(snapshot)
        models = whole_models(set(files))
        for file in models:
            tag = tag_of(file) if tag_of(file) and tagged(models, tag_of(file)) == [file] else file
            if tag.lower() not in seen:  # or else a later commit has it too
                seen.add(tag.lower())
                with suppress(StokerError, OSError):
                    yield _gguf_model(f"{repository}:{tag}", snapshot, file, files)


def lone_shards(repository: str) -> list[str]:
    """The latest snapshot's parts of split models that lack other parts."""
    files = (file for each in cached_snapshots(repository, None)[:1] for file in cached_files(each))
    shards = list(filter(None, map(_SHARD.fullmatch, files)))
    counts = Counter(shard.groups() for shard in shards)
    return [shard[0] for shard in shards if counts[shard.groups()] < int(shard[2])]


def needed_files(checkpoint: Checkpoint) -> list[Path]:
    """The weights of a model that is not GGUF, an embedder's dense layers first."""
    dense = read_recipe(checkpoint).dense if _may_have_dense_layers(checkpoint) else ()
    layers = [checkpoint.folder / each.path / SINGLE_FILE for each in dense]
    return [*layers, *checkpoint.weight_files]


def _may_have_dense_layers(checkpoint: Checkpoint) -> bool:
    has_modules = (checkpoint.folder / "modules.json").exists()
    is_plain = has_modules and not has_logit_score(checkpoint)
    return is_plain and supported_task(checkpoint) in ("embed", "generate")


def _folder_model(repository: str, snapshot: Path) -> StoredModel:
    checkpoint = open_folder(repository, snapshot, snapshot.name)
    if not any((snapshot / name).exists() for name in _TOKENIZER_FILES):
        raise StokerError(f"{repository} has no tokenizer")
    with offline():
        weights = needed_files(checkpoint)
    small = (path for path in snapshot.iterdir() if path.suffix in (".json", ".jinja", ".txt"))
    paths = [*weights, *(path for path in small if path.exists())]
    return _placed(folder_details(checkpoint), repository, snapshot, paths)


def _gguf_model(name: str, snapshot: Path, file: str, files: list[str]) -> StoredModel:
    parts = [snapshot / part for part in part_names(file)]
    towers = [snapshot / each for each in projectors_among(files)[:1]]
    details = gguf_details(parts)
    quantization = tag_of(file).upper() or details.quantization
    details = replace(details, quantization=quantization, has_vision=bool(towers))
    return _placed(details, name, snapshot, [*parts, *towers])


def _placed(details: StoredModel, name: str, snapshot: Path, paths: list[Path]) -> StoredModel:
    stats = [path.stat() for path in paths]
    return replace(
        details,
        name=name,
        size=sum(stat.st_size for stat in stats),
        modified=max(stat.st_mtime for stat in stats),
        digest=sha256(f"{name} {snapshot.name}".encode()).hexdigest(),
    )
