"""A GGUF model as a Checkpoint."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.gguf.cache import VERSION, cached_folder
from stoker.checkpoint.gguf.names import part_names
from stoker.checkpoint.hub import download_file, remember_revision, snapshot_folder
from stoker.checkpoint.ollama.manifests import Modelfile
from stoker.checkpoint.views import Views
from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json

if TYPE_CHECKING:
    from stoker.checkpoint.gguf.towers.tower import Tower
    from stoker.checkpoint.gguf.translation import Translation

logger = logging.getLogger(__name__)

SOURCE_FILE = "stoker_gguf.json"  # among the small files; says which model they are made from
NOTES_FILE = "stoker_notes.json"  # likewise; what the user is told at each start


class ProjectorError(StokerError):
    """The mmproj file is damaged, unsupported or another model's."""


@dataclass(frozen=True)
class Source:
    """Where a model's files are. Each is an absolute path, or one within the repository."""

    first_file: str
    repository: str | None = None
    commit: str | None = None
    projector: str | None = None  # the mmproj file; `first_file` if that has the tower too
    # These two come from a manifest in Ollama's store.
    adapters: tuple[str, ...] = ()
    modelfile: Modelfile | None = None

    @property
    def parts(self) -> list[str]:
        return part_names(self.first_file)

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self.parts, self.projector, *self.adapters])))

    def is_local(self, file: str) -> bool:
        return self.repository is None or Path(file).is_absolute()

    def path(self, file: str) -> Path:
        if self.repository is None or self.commit is None or self.is_local(file):
            return Path(file)
        return snapshot_folder(self.repository, self.commit) / file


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
        identity = source, [_stamp(source, file) for file in source.files]
        has_tower = source.projector is not None
        folder = cached_folder(identity, lambda: _small_files(source), cache_dir, has_tower)
        for note in read_json(folder / NOTES_FILE, optional=True).get("warnings", ()):
            logger.warning("%s: %s", name, note)
        return cls(name, folder, source.commit, source=source, revision=revision)

    @property
    def origin(self) -> Path:
        return self.weight_files[0]

    @property
    def weight_files(self) -> list[Path]:
        return [self.source.path(file) for file in self.source.files]

    def _read_views(self) -> Views:
        model, tower = _translate(self.source)
        return model.views() | (tower.views if tower else {})

    def quick_digest(self) -> str:
        """A commit does not cover a local mmproj file that is given to a hub model."""
        projector = self.source.projector
        own = "" if projector is None else f" {projector} {_stamp(self.source, projector)}"
        return super().quick_digest() + own

    def fetch_weights(self) -> None:
        repository, commit = self.source.repository, self.source.commit
        if repository is None or commit is None:
            return
        files = [file for file in self.source.files if not self.source.is_local(file)]
        for number, file in enumerate(files, 1):
            if not self.source.path(file).exists():
                logger.info("Downloading %s (%d of %d)", file, number, len(files))
                download_file(repository, commit, file)
        remember_revision(repository, self.revision or "main", commit)


def _stamp(source: Source, file: str) -> tuple[int, ...]:
    """Changes with a local file. One on the hub is fixed by its commit."""
    if not source.is_local(file):
        return ()
    try:
        stat = Path(file).stat()
    except OSError as error:
        if file == source.projector != source.first_file:
            raise ProjectorError(f"cannot read {file}: {error.strerror}") from None
        part = ", a part of the split model" * (len(source.parts) > 1)
        raise StokerError(f"cannot read {file}{part}: {error.strerror}") from None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _translate(source: Source) -> tuple["Translation", "Tower | None"]:
    from stoker.checkpoint.gguf import parts, towers

    def open_file(file: str) -> parts.Part:
        path, repository, commit = source.path(file), source.repository, source.commit
        if repository and commit and not source.is_local(file) and not path.exists():
            return parts.open_remote(repository, commit, file)
        return parts.open_local(path)

    adapters = list(map(open_file, source.adapters))
    if source.projector in (None, source.first_file):
        own = list(map(open_file, source.parts))
        model = parts.translate_parts(own, adapters)
        with _blaming_projector():
            return model, parts.translate_own_tower(model, own[0]) if source.projector else None
    assert source.projector is not None
    with _blaming_projector():  # first, since the model's header is far longer
        projector = open_file(source.projector)
        towers.projector_type(projector.header.metadata, projector.name)
    model = parts.translate_parts(list(map(open_file, source.parts)), adapters)
    with _blaming_projector():
        return model, parts.translate_projector(model, projector)


@contextmanager
def _blaming_projector() -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        raise ProjectorError(str(error)) from None


def _small_files(source: Source) -> dict[str, str]:
    from stoker.checkpoint.gguf.small_files import small_files

    model, tower = _translate(source)
    model.views()  # refuses an unknown tensor before any is downloaded
    record = json.dumps({"version": VERSION} | asdict(source))
    return small_files(model, tower, source.modelfile) | {SOURCE_FILE: record}
