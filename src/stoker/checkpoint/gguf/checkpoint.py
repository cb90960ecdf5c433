"""A GGUF model as a Checkpoint."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.gguf.cache import VERSION, cached_folder
from stoker.checkpoint.gguf.names import part_names
from stoker.checkpoint.hub import download_file, remember_revision, snapshot_folder
from stoker.checkpoint.views import Views
from stoker.protocol.errors import StokerError

if TYPE_CHECKING:
    from stoker.checkpoint.gguf.translation import Translation

logger = logging.getLogger(__name__)

SOURCE_FILE = "stoker_gguf.json"  # among the small files; says which model they are made from


class Source(NamedTuple):
    """Where a model's files are."""

    first_file: str  # an absolute path, or one within the repository
    repository: str | None = None
    commit: str | None = None

    @property
    def files(self) -> list[str]:
        return part_names(self.first_file)

    @property
    def paths(self) -> list[Path]:
        if self.repository is None or self.commit is None:
            return [Path(file) for file in self.files]
        return [snapshot_folder(self.repository, self.commit) / file for file in self.files]


@dataclass(eq=False, kw_only=True)
class GgufCheckpoint(Checkpoint):
    """Its `folder` is in Stoker's cache, with the config and the tokenizer as Hugging Face's files.

    So whatever reads those needs no other way to, and that includes vLLM and SGLang.
    """

    is_gguf: ClassVar[bool] = True

    source: Source
    revision: str | None = None  # as the user gave it

    @classmethod
    def open(cls, name: str, source: Source, revision: str | None, cache_dir: str | None) -> Self:
        identity: list[object] = [source]
        for path in source.paths if source.commit is None else []:
            try:
                stat = path.stat()
            except OSError as error:
                part = ", a part of the split model" * (len(source.files) > 1)
                raise StokerError(f"cannot read {path}{part}: {error.strerror}") from None
            identity.append((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        folder = cached_folder(identity, lambda: _small_files(source), cache_dir)
        return cls(name, folder, source.commit, source=source, revision=revision)

    @property
    def origin(self) -> Path:
        return self.weight_files[0]

    @property
    def weight_files(self) -> list[Path]:
        return self.source.paths

    def _read_views(self) -> Views:
        return _translate(self.source).views()

    def fetch_weights(self) -> None:
        _, repository, commit = self.source
        if repository is None or commit is None:
            return
        files = self.source.files
        for number, (file, path) in enumerate(zip(files, self.weight_files, strict=True), 1):
            if not path.exists():
                logger.info("Downloading %s (%d of %d)", file, number, len(files))
                download_file(repository, commit, file)
        remember_revision(repository, self.revision or "main", commit)


def _translate(source: Source) -> "Translation":
    from stoker.checkpoint.gguf.parts import open_local, open_remote, translate_parts

    _, repository, commit = source
    return translate_parts(
        [
            open_remote(repository, commit, file)
            if repository and commit and not path.exists()
            else open_local(path)
            for file, path in zip(source.files, source.paths, strict=True)
        ]
    )


def _small_files(source: Source) -> dict[str, str]:
    from stoker.checkpoint.gguf.small_files import small_files

    model = _translate(source)
    model.views()  # refuses an unknown tensor before any is downloaded
    return small_files(model) | {SOURCE_FILE: json.dumps({"version": VERSION} | source._asdict())}
