"""Opens a GGUF model with its vision tower, which is in an mmproj file of its own."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Literal

from stoker.checkpoint.gguf.checkpoint import GgufCheckpoint, ProjectorError, Source
from stoker.checkpoint.gguf.finder import Found
from stoker.checkpoint.gguf.names import is_gguf_name, model_key, models_among, projectors_among
from stoker.checkpoint.hub import is_inside
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)

Mmproj = str | Literal[False] | None  # a path or a file's name, no tower, or one that is found


def open_paired(
    name: str, found: Found, mmproj: Mmproj, revision: str | None, cache_dir: str | None
) -> GgufCheckpoint:
    """A fault in an mmproj file is an error if the user named the file, and otherwise a warning."""
    source = found.source

    def open_with(projector: str | None) -> GgufCheckpoint:
        return GgufCheckpoint.open(name, replace(source, projector=projector), revision, cache_dir)

    if mmproj is False:
        return open_with(None)
    if mmproj is not None:
        return open_with(_named_file(found, mmproj))
    if not (projectors := projectors_among(found.neighbours)):
        if is_gguf_name(source.first_file):
            return open_with(source.projector)
        try:  # it is a blob of Ollama's, whose tower is a layer, or is in the same file
            return open_with(source.projector or _if_it_has_a_tower(source.first_file))
        except ProjectorError as error:
            logger.warning("%s serves only text: %s", name, error)
            return open_with(None)
    faults: list[ProjectorError] = []
    for projector, doubt in _candidates(found, projectors):
        try:
            checkpoint = open_with(projector)
        except ProjectorError as error:
            faults.append(error)
            continue
        for fault in faults:
            logger.warning("An mmproj file is passed over: %s", fault)
        level = logging.WARNING if doubt else logging.INFO
        logger.log(level, "The vision tower of %s is %s%s", name, projector, doubt)
        return checkpoint
    checkpoint = open_with(None)
    if faults:
        logger.warning("%s serves only text: %s", name, faults[0])
    else:
        logger.info(
            "%s serves only text: no mmproj file near it has its name (%.300s); --mmproj gives one",
            name,
            ", ".join(PurePath(each).name for each in projectors),
        )
    return checkpoint


def _if_it_has_a_tower(file: str) -> str | None:
    from stoker.checkpoint.gguf.header import read_header
    from stoker.checkpoint.gguf.ollama.towers import has_tower

    return file if has_tower(read_header(Path(file), file)) else None


def _named_file(found: Found, mmproj: str) -> str:
    """A path on this machine comes before a name among the model's neighbours."""
    # os.path, because Path's methods raise on an unknown user or a name that is too long.
    if os.path.isfile(path := os.path.expanduser(mmproj)):  # noqa: PTH111, PTH113
        return str(Path(path).absolute())
    if not mmproj.startswith((".", "~")) and is_inside(mmproj):
        for file in found.neighbours:
            if PurePath(file).parts[-len(PurePath(mmproj).parts) :] == PurePath(mmproj).parts:
                return file
        if found.source.repository is not None:  # a mirror may have it without listing it
            return mmproj
    raise StokerError(f"there is no mmproj file {mmproj!r}")


def _candidates(found: Found, projectors: list[str]) -> Iterator[tuple[str, str]]:
    """Those that may be the model's, the likeliest first, each with any doubt about it.

    Shapes cannot tell a fine-tune's tower from its base's, so names must.
    """
    source = found.source
    own = model_key(source.first_file)
    others = {model_key(each) for each in models_among(found.neighbours)} - {own}
    keys = {each: model_key(each) for each in projectors}
    yield from ((each, "") for each, key in keys.items() if key and key == own)
    unclaimed = [each for each, key in keys.items() if not key or key not in {own, *others}]
    if source.repository is not None:  # its publisher put them together
        yield from ((each, "") for each in unclaimed)
    elif unclaimed:
        yield from _by_stated_name(source, unclaimed, is_alone=not others)


def _by_stated_name(
    source: Source, projectors: list[str], is_alone: bool
) -> Iterator[tuple[str, str]]:
    """`is_alone` says that the folder holds no other language model."""
    own_key, own_name = model_key(source.first_file), _stated_name(source.first_file)
    names = {each: _stated_name(each) for each in projectors}
    for projector, name in list(names.items()):
        if model_key(name) and model_key(name) == model_key(own_name):
            del names[projector]
            yield projector, ""
    for projector, name in names.items() if is_alone else ():
        if (key := model_key(projector)) in own_key or own_key in key:
            doubt = f", though it is of {name!r:.80} and the model is {own_name!r:.80}"
            yield projector, doubt if name and own_name else ""


def _stated_name(file: str) -> str:
    """Empty for a damaged file, which is reported if it is opened."""
    from stoker.checkpoint.gguf.header import read_header

    try:
        return read_header(Path(file), file).metadata.text("general.name", "")
    except StokerError:
        return ""
