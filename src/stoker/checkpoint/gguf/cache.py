"""Keeps the small files that are made from a GGUF model, in a folder for each model."""

import atexit
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError, first_line

logger = logging.getLogger(__name__)

VERSION = 1
_MAX_IDLE_SECONDS = 30 * 24 * 3600

_ALWAYS_MADE = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")

_MakeFiles = Callable[[], Mapping[str, str]]


def cached_folder(
    identity: object, make_files: _MakeFiles, cache_dir: str | None, has_tower: bool
) -> Path:
    """`identity` has a repr that changes with the model's files."""
    needed = [*_ALWAYS_MADE, *["preprocessor_config.json"] * has_tower]
    key = sha256(f"{_code_digest()} {identity!r}".encode()).hexdigest()[:32]
    make_once = cache(make_files)
    try:
        return _find_or_write(translations_folder(cache_dir) / key, make_once, needed)
    except OSError as error:
        logger.warning(
            "A GGUF model's tokenizer is kept only for this run (%s); set STOKER_CACHE_DIR",
            first_line(error),
        )
    try:
        return _find_or_write(_temporary_root() / key, make_once, needed)
    except OSError as error:
        raise StokerError(
            f"cannot write a GGUF model's tokenizer: {first_line(error)}; set STOKER_CACHE_DIR"
        ) from None


def translations_folder(cache_dir: str | None) -> Path:
    try:
        return EngineConfig(model="", cache_dir=cache_dir).cache_folder / f"gguf-v{VERSION}"
    except StokerError:
        raise OSError("there is no home folder") from None


@cache
def _temporary_root() -> Path:
    root, owner = Path(tempfile.mkdtemp(prefix="stoker-gguf-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a process that a host has forked
            shutil.rmtree(root, ignore_errors=True)

    return root


def _find_or_write(folder: Path, make_files: _MakeFiles, needed: list[str]) -> Path:
    if all((folder / name).exists() for name in needed):
        with suppress(OSError):  # a read-only cache serves as well
            os.utime(folder)
        return folder
    files = make_files()
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_idle(folder.parent)
    if folder.is_dir() and not all((folder / name).exists() for name in needed):
        shutil.rmtree(folder, ignore_errors=True)  # a cleaner of old files has been at it
    # Renamed once it is whole, so that no other process finds a part of it.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "files")
        for name, text in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            with (draft / name).open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # or else another process was quicker
                raise
    return folder


def _remove_idle(root: Path) -> None:
    for folder in root.iterdir():
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _MAX_IDLE_SECONDS:
                # Renamed first, so that a removal that is cut short leaves no entry.
                shutil.rmtree(folder.rename(folder.with_suffix(".idle")))


@cache
def _code_digest() -> str:
    """So that another version of Stoker makes its own files."""
    sources = sorted(
        path
        for each in ("gguf", "ollama")
        for path in (Path(__file__).parents[1] / each).rglob("*.py")
    )
    return sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
