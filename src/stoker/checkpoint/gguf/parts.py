"""Opens a GGUF model's files, which are on this machine or still on the hub."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.gguf.architectures import check_architecture, translate
from stoker.checkpoint.gguf.header import MAX_HEADER_BYTES, CutOffError, Header, read_header
from stoker.checkpoint.gguf.merged_lora import with_adapter
from stoker.checkpoint.gguf.ollama.towers import PREFIXES, as_mmproj
from stoker.checkpoint.gguf.tensors import ReadBytes, stored_view
from stoker.checkpoint.gguf.towers import AUDIO_PREFIXES, translate_tower
from stoker.checkpoint.gguf.towers.tower import Tower
from stoker.checkpoint.gguf.translation import Translation
from stoker.checkpoint.hub import read_range
from stoker.checkpoint.views import Views
from stoker.protocol.errors import StokerError

_FIRST_REQUEST_BYTES = 2**21  # of a header, whose length is not known until it is parsed


class Part(NamedTuple):
    name: str  # for errors
    header: Header
    size: int
    read: ReadBytes


def open_local(path: Path) -> Part:
    header = read_header(path, str(path))
    stat = path.stat()
    return Part(str(path), header, stat.st_size, partial(_read_local, path, stat.st_ino))


def _read_local(path: Path, inode: int, offset: int, size: int) -> NDArray[np.uint8]:
    """Not through a map, whose pages would count as our memory."""
    data = np.empty(size, np.uint8)
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_ino != inode:
                raise StokerError(f"{path} was replaced while it was in use; start again")
            file.seek(offset)
            if file.readinto(data.data) < size:
                raise CutOffError(str(path), "a tensor")
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}") from None
    return data


def open_remote(repository: str, commit: str, file: str) -> Part:
    """Downloads only the header, and later whatever is read."""
    name = f"{repository}:{file}"

    def read(offset: int, size: int) -> NDArray[np.uint8]:
        data, _ = read_range(repository, commit, file, offset, size)
        if len(data) < size:
            raise CutOffError(name, "a tensor")
        return np.frombuffer(data, np.uint8).copy()

    with tempfile.NamedTemporaryFile() as start:
        while True:
            wanted = max(start.tell(), _FIRST_REQUEST_BYTES)
            data, size = read_range(repository, commit, file, start.tell(), wanted)
            start.write(data)
            start.flush()
            try:
                return Part(name, read_header(Path(start.name), name), size, read)
            except CutOffError:
                if not data or start.tell() >= min(size, MAX_HEADER_BYTES):
                    raise


def translate_parts(parts: Sequence[Part], adapters: Sequence[Part] = ()) -> Translation:
    first = parts[0]
    metadata, origin = first.header.metadata, first.name
    for number, part in enumerate(parts):
        split = part.header.metadata.under("split")
        own, count = split.natural("no", 0), split.natural("count", 0) or 1
        if (own, count) != (number, len(parts)):
            raise StokerError(
                f"{part.name} is part {own + 1} of {count} of a split model, but is not named so; "
                f"its name must end in -{own + 1:05}-of-{count:05}.gguf"
            )
    check_architecture(metadata, origin)
    stored: Views = {}
    for part in parts:
        for name, entry in part.header.entries.items():
            if name in stored:
                raise StokerError(f"{part.name} repeats the tensor {name} of an earlier part")
            stored[name] = stored_view(name, entry, part.name, part.size, part.read)
    if len(parts) > 1 and metadata.natural("split.tensors.count", len(stored)) != len(stored):
        raise StokerError(f"{origin} and its other parts are not of the same split")
    for each in adapters:
        stored = with_adapter(metadata, stored, each.header.metadata, _views(each), each.name)
    return translate(metadata, stored, origin)


def translate_projector(model: Translation, part: Part) -> Tower:
    return translate_tower(model, part.header.metadata, _tower_views(part), part.name)


def translate_own_tower(model: Translation, part: Part) -> Tower:
    """For a file that holds both the model and its tower, as Ollama's do."""
    stored = {name: view for name, view in _tower_views(part).items() if name.startswith(PREFIXES)}
    return translate_tower(model, *as_mmproj(part.header.metadata, stored, part.name), part.name)


def _tower_views(part: Part) -> Views:
    return _views(part, left_out=AUDIO_PREFIXES)


def _views(part: Part, left_out: tuple[str, ...] = ()) -> Views:
    return {
        name: stored_view(name, entry, part.name, part.size, part.read)
        for name, entry in part.header.entries.items()
        if not name.startswith(left_out)
    }
