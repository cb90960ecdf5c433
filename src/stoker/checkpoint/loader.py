"""From a hub name or a path to a checkpoint. A new format is recognised here."""

import os
from pathlib import Path

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.hub import download_small_files
from stoker.checkpoint.openvino import GRAPH_FILE, OpenVINOCheckpoint
from stoker.checkpoint.safetensors import INDEX_FILE, SafetensorsCheckpoint
from stoker.protocol.errors import StokerError


def locate(model: str, revision: str | None = None) -> Checkpoint:
    """Downloads all but the weights."""
    # os.path, because Path's methods raise on an unknown user or a name that is too long.
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise StokerError(f"a revision applies to hub models, but {model} is a folder")
        return _open(model, path)
    if os.path.exists(path):  # noqa: PTH110
        raise StokerError(f"{model} is a file; give the folder that holds config.json")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise StokerError(f"there is no folder {model}")
    folder = download_small_files(model, revision, [INDEX_FILE, GRAPH_FILE])
    return _open(model, folder, commit=folder.name)


def _open(name: str, folder: Path, commit: str | None = None) -> Checkpoint:
    if (folder / GRAPH_FILE).exists():
        return OpenVINOCheckpoint(name, folder, commit)
    return SafetensorsCheckpoint(name, folder, commit)
