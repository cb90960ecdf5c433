"""Downloads a large file into the Hub's cache, going on from where an earlier try stopped.

The library starts again from the first byte in each process. So the blob is fetched here, and the
library then finds it in place and links it into the snapshot.
"""

import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from stoker.checkpoint.hub import describe_file, download_file, open_range, repository_folder
from stoker.protocol.errors import StokerError
from stoker.protocol.stored import PullProgress
from stoker.utils.units import format_bytes

OnProgress = Callable[[PullProgress], object]

# The library knows the last part, and passes such files over.
PARTIAL_SUFFIX = ".stoker-v1.incomplete"
_MAX_NAME_LENGTH = 160  # with an ETag and the suffix, within the 255 bytes of a file's name
_ETAG = re.compile(r"[\w-]{1,64}", re.ASCII)
_REPORT_SECONDS = 0.1
_RETRY_SECONDS = 0.2
_MAX_IDLE_TRIES = 3  # in a row that bring no new bytes


def unfinished_files(repository: str) -> dict[Path, str]:
    """Each partial download, with the name of the file that it will be."""
    paths = sorted((repository_folder(repository) / "blobs").glob(f"*{PARTIAL_SUFFIX}"))
    return {path: path.name.removesuffix(PARTIAL_SUFFIX).partition(".")[2] for path in paths}


def download(repository: str, snapshot: Path, file: str, on_progress: OnProgress) -> None:
    """An exception from `on_progress` stops it, and keeps what has arrived."""
    path, commit = snapshot / file, snapshot.name
    if path.exists():
        etag, size = path.resolve().name, path.stat().st_size
        _reporter(on_progress, file, etag, size)(size)
        return
    stated_etag, stated_size = describe_file(repository, commit, file)
    if stated_etag and stated_size and _ETAG.fullmatch(stated_etag):
        blob = repository_folder(repository) / "blobs" / stated_etag
        report = _reporter(on_progress, file, stated_etag, stated_size)
        try:
            with _locked_partial(blob, file, report) as partial:
                if partial:
                    _check_room(partial, stated_size, file)
                    _fill(partial, repository, commit, file, stated_size, report)
                    _finish(partial, blob, file, on_progress)
        except ConnectionError:  # not the disk's: `on_progress` has lost its reader
            raise
        except OSError as error:
            raise StokerError(f"cannot write {file} in {blob.parent}: {error.strerror}") from None
    download_file(repository, commit, file)
    _remove_abandoned(repository, file)


def _remove_abandoned(repository: str, file: str) -> None:
    """Partial downloads of the file's earlier versions, which no pull would ever go on with."""
    for path, name in unfinished_files(repository).items():
        # An embedder's dense layers have the same name as its weights, in subfolders.
        if name == (file if file.endswith(".safetensors") else PurePosixPath(file).name):
            with suppress(OSError), path.open("rb") as partial:
                fcntl.flock(partial, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _reporter(on_progress: OnProgress, file: str, etag: str, size: int) -> Callable[[int], None]:
    digest = f"sha256:{etag}" if len(etag) == 64 else etag

    def report(completed: int) -> None:
        on_progress(PullProgress(f"pulling {file}", digest, size, completed, file))

    return report


@contextmanager
def _locked_partial(
    blob: Path, file: str, report: Callable[[int], None]
) -> Iterator[BinaryIO | None]:
    """None if the blob is whole. While another pull has it, its progress is reported as ours."""
    name = PurePosixPath(file).name.encode()[-_MAX_NAME_LENGTH:].decode(errors="ignore")
    path = blob.with_name(f"{blob.name}.{name}{PARTIAL_SUFFIX}")
    blob.parent.mkdir(parents=True, exist_ok=True)
    while not blob.exists():
        with path.open("a+b") as partial:
            try:
                fcntl.flock(partial, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                report(os.fstat(partial.fileno()).st_size)
                time.sleep(_REPORT_SECONDS)
                continue
            is_current = path.exists() and path.stat().st_ino == os.fstat(partial.fileno()).st_ino
            if is_current and not blob.exists():
                yield partial
                return
    path.unlink(missing_ok=True)
    report(blob.stat().st_size)
    yield None


def _check_room(partial: BinaryIO, size: int, file: str) -> None:
    folder = Path(partial.name).parent
    if (missing := size - partial.tell()) > (free := shutil.disk_usage(folder).free):
        raise StokerError(
            f"{file} needs {format_bytes(missing)}, but the disk of {folder} has "
            f"{format_bytes(free)} free; remove a model, or set HF_HOME to another place"
        )


def _fill(
    partial: BinaryIO,
    repository: str,
    commit: str,
    file: str,
    size: int,
    report: Callable[[int], None],
) -> None:
    if (done := partial.tell()) > size:
        done = partial.truncate(0)
    report(done)
    reported = time.monotonic()
    for offset, chunk in _chunks(repository, commit, file, done, size):
        if offset != done:  # the server ignores ranges
            partial.truncate(offset)
        done = offset + partial.write(chunk)
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            report(done)
    report(size)


def _chunks(
    repository: str, commit: str, file: str, offset: int, size: int
) -> Iterator[tuple[int, bytes]]:
    """From `offset` to the file's end, each with its own offset. A broken connection is renewed."""
    num_idle_tries, furthest = 0, offset
    while offset < size:
        time.sleep(_RETRY_SECONDS * num_idle_tries)
        fault = f"the hub sent only a part of {file}"
        try:
            with open_range(repository, commit, file, offset, size - 1) as response:
                offset = response.start
                for chunk in response.chunks:
                    yield offset, chunk[: size - offset]
                    if (offset := offset + len(chunk)) >= size:
                        return
        except StokerError as error:
            fault = str(error)
        num_idle_tries = 0 if offset > furthest else num_idle_tries + 1
        furthest = max(furthest, offset)
        if num_idle_tries == _MAX_IDLE_TRIES:
            raise StokerError(fault + "; pull again to get the rest" * (offset > 0))


def _finish(partial: BinaryIO, blob: Path, file: str, on_progress: OnProgress) -> None:
    partial.flush()
    if re.fullmatch(r"[0-9a-f]{64}", blob.name):  # a large file's ETag is its SHA-256
        on_progress(PullProgress("verifying sha256 digest"))
        with Path(partial.name).open("rb") as written:
            if hashlib.file_digest(written, "sha256").hexdigest() != blob.name:
                Path(partial.name).unlink()
                raise StokerError(f"{file} arrived damaged: its SHA-256 is wrong; pull it again")
    os.fsync(partial.fileno())
    Path(partial.name).replace(blob)
