"""Finds an adapter's files, in a folder or on the hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from stoker.checkpoint.adapter.config import AdapterConfig
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import ADAPTER_CONFIG_FILE
from stoker.checkpoint.hub import download_file, download_small_files
from stoker.checkpoint.safetensors import SafetensorsCheckpoint, file_views
from stoker.checkpoint.views import Views
from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json

_WEIGHTS_FILE = "adapter_model.safetensors"
_MAX_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter whose config is supported. A hub adapter's weights wait for `views`."""

    source: str  # as the user gave it
    folder: Path
    commit: str | None  # on the hub; None for a folder
    config: AdapterConfig

    def views(self) -> Views:
        path = self.folder / _WEIGHTS_FILE
        if self.commit is not None and not path.exists():
            download_file(self.source, self.commit, _WEIGHTS_FILE)
        if not path.is_file():
            raise StokerError(
                f"{self.folder} has no {_WEIGHTS_FILE}; only safetensors weights are read"
            )
        return file_views(path)


def locate_adapter(source: str) -> AdapterFiles:
    # os.path, because Path's methods raise on an unknown user or a name that is too long.
    path = os.path.expanduser(source)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return _open(source, Path(path), None)
    if os.path.exists(path):  # noqa: PTH110
        raise StokerError(f"{source} is a file; give the folder that holds {ADAPTER_CONFIG_FILE}")
    if source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise StokerError(f"there is no folder {source}")
    folder = download_small_files(source, None, [])
    return _open(source, folder, folder.name)


def as_adapter(checkpoint: Checkpoint) -> AdapterFiles | None:
    """What was given as a model, if it is an adapter with no model's weights beside it."""
    folder = checkpoint.folder
    if type(checkpoint) is not SafetensorsCheckpoint or not (folder / ADAPTER_CONFIG_FILE).exists():
        return None
    # Some trainers save the base's config.json too. On the hub, weights may then be there.
    if (folder / "config.json").exists() and (
        checkpoint.commit is not None or any(path.exists() for path in checkpoint.weight_files)
    ):
        return None
    return _open(checkpoint.name, folder, checkpoint.commit)


def _open(source: str, folder: Path, commit: str | None) -> AdapterFiles:
    path = folder / ADAPTER_CONFIG_FILE
    if not os.path.isfile(path):  # noqa: PTH113  (Path's method raises without permission)
        raise StokerError(f"{source} has no {ADAPTER_CONFIG_FILE}, so it is no PEFT adapter")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise StokerError(f"{path} is larger than the limit of {_MAX_CONFIG_BYTES} bytes")
    return AdapterFiles(source, folder, commit, AdapterConfig.parse(read_json(path)))
