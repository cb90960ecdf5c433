"""The interface to a model's files. Each checkpoint format is a subclass."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import file_digest, sha256
from pathlib import Path
from typing import ClassVar

from xxhash import xxh3_128

from stoker.checkpoint.config import Config
from stoker.checkpoint.hub import download_file
from stoker.checkpoint.views import Views
from stoker.checkpoint.weights import Tensors

logger = logging.getLogger(__name__)

_NUM_SAMPLES, _SAMPLE_BYTES = 512, 4096  # a fine-tune that changes 1% of a file is likely to show

MapNames = Callable[[Views], Views]


def cache_prefix(commit: str, first_file: Path) -> str:
    return sha256(f"{commit} {first_file.name}".encode()).hexdigest()[:16] + "-"


@dataclass(eq=False)
class Checkpoint(ABC):
    """A model's config, tokenizer and tensors. A hub model's weights wait for `fetch_weights`.

    A format supplies `weight_files` and `_read_views`. One that does not keep its config and
    tokenizer in Hugging Face's files writes those, and gives their place as `folder`.
    """

    is_exported: ClassVar[bool] = False  # it holds an OpenVINO graph in place of tensors
    is_gguf: ClassVar[bool] = False

    name: str  # as the user gave it
    folder: Path  # where its files are; other packages use the methods instead
    commit: str | None = None  # on the hub; None for a local checkpoint
    _tensors: dict[MapNames, Tensors] = field(default_factory=dict, init=False, repr=False)

    @property
    @abstractmethod
    def weight_files(self) -> list[Path]:
        """Where the weights are, or will be once they are fetched."""

    @abstractmethod
    def _read_views(self) -> Views:
        """Every tensor under Hugging Face's name for it, quantised ones as floats."""

    @cached_property
    def config(self) -> Config:
        return Config.read(self.folder)

    @property
    def tokenizer_folder(self) -> Path:
        """Holds the tokenizer and the chat templates, as transformers saves them."""
        return self.folder

    @property
    def origin(self) -> Path:
        """What an error about its tensors names."""
        return self.folder

    def tensors(self, map_names: MapNames = dict) -> Tensors:
        """Opens the weight files, unless an earlier call with the same `map_names` has."""
        if map_names not in self._tensors:
            self._tensors[map_names] = Tensors(map_names(self._read_views()), self.origin)
        return self._tensors[map_names]

    def release_tensors(self) -> None:
        """Frees the index and the read buffers that `tensors` keeps, once a model is loaded."""
        self._tensors.clear()

    def content_digest(self) -> bytes:
        """Changes with any byte of the config or the weights, all of which it reads."""
        digests = []
        for path in (self.folder / "config.json", *self.weight_files):
            with path.open("rb") as file:
                digests.append(file_digest(file, xxh3_128).digest())
        return b"".join(digests)

    def sample_digest(self) -> str:
        """Tells one checkpoint's weights from another's, from a few megabytes of each file."""
        digest = sha256()
        for path in self.weight_files:
            with path.open("rb") as file:
                size = path.stat().st_size
                for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
        return digest.hexdigest()[:12]

    def quick_digest(self) -> str:
        """Changes with any of the model's files on this machine, though it reads little of them."""
        if self.commit is not None:
            return f"{self.commit} {self.sample_digest()}"
        folder = self.tokenizer_folder
        paths = {*self.weight_files, *self.folder.glob("*.json"), *folder.glob("*.json")}
        # The time of the last change cannot be set back, as that of the last write can.
        stats = [(path.name, path.stat()) for path in sorted(paths) if path.exists()]
        changes = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
        return f"{sha256(repr(changes).encode()).hexdigest()} {self.sample_digest()}"

    @property
    def cache_prefix(self) -> str:
        """Starts the name of what is made from a hub model and kept, so that `rm` can find it."""
        return "" if self.commit is None else cache_prefix(self.commit, self.weight_files[0])

    def fetch(self, name: str) -> Path:
        """The path of one of its files, which is downloaded if it is not there yet."""
        if self.commit is not None and not (self.folder / name).exists():
            download_file(self.name, self.commit, name)
        return self.folder / name

    def fetch_weights(self) -> None:
        paths = self.weight_files if self.commit is not None else []
        for number, path in enumerate(paths, 1):
            if not path.exists():
                # The progress bar shows on terminals only.
                logger.info("Downloading %s (%d of %d)", path.name, number, len(paths))
                self.fetch(path.name)
