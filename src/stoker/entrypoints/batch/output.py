"""The output file, which is also the only record of how far a batch has come.

Rows are appended as they finish, and put in the input's order at the end. A row's `id` holds the
format's version and digests of the model and the request, so a later run knows what it answers.
"""

import fcntl
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from stoker.entrypoints.batch.index import BatchIndex, Span
from stoker.entrypoints.batch.rows import Row
from stoker.protocol.errors import StokerError

_VERSION = 1
_ID = re.compile(r"stoker-(\d+)-(\w+)-(\w+)")
_ROW_START = b'{"id":"stoker-'
_HEAD_BYTES = 2**16  # of a line, in which its id must be
_SYNC_SECONDS = 5  # a kill loses no row, and a power cut at most this much work
_WAY_OUT = "name another output file, or start over with --overwrite"


class _Written(msgspec.Struct):
    id: str
    response: msgspec.Raw
    error: Any


def output_line(model_digest: str, row: Row, status: int, reply: bytes) -> bytes:
    """As in vLLM, a failure's reply is in `error`."""
    body, error = (msgspec.Raw(reply), None) if status == 200 else (None, msgspec.Raw(reply))
    digest = secrets.token_hex(16) if row.problem else row.digest
    request_id = f"stoker-batch-{secrets.token_hex(16)}"
    fields = {
        "id": f"stoker-{_VERSION}-{model_digest}-{digest}",
        "custom_id": "" if row.custom_id is None else row.custom_id,  # readers expect no null
        "response": {"status_code": status, "request_id": request_id, "body": body},
        "error": error,
    }
    return msgspec.json.encode(fields) + b"\n"


class OutputFile:
    """Locked from `open` to `close`. Nothing in it changes before `start`."""

    def __init__(self, path: Path, index: BatchIndex, overwrite: bool) -> None:
        self._name = path
        self._path = Path(os.path.realpath(path))  # a link to it stays a link
        self._index = index
        self._overwrite = overwrite
        self._model_digests: set[str] = set()
        self._size = 0  # without a torn last line
        self._has_leftovers = False  # rows that failed, or are damaged or repeated
        self._synced_at = time.monotonic()
        self._is_own = not self._path.exists()  # and so removed if the batch never starts
        with self._errors():
            self._file = _open_locked(self._path, self._name)

    def close(self) -> None:
        with suppress(OSError), self._file:
            if self._is_own and not os.fstat(self._file.fileno()).st_size:
                self._path.unlink()

    def read_earlier_rows(self) -> None:
        """Enters them in the index. Failed rows are left out, so they are tried again."""
        if not self._overwrite:
            with self._errors("read"):
                self._scan()

    def check_model(self, model_digest: str) -> None:
        if self._model_digests - {model_digest}:
            raise StokerError(f"{self._name} holds another model's answers; {_WAY_OUT}")

    def start(self) -> None:
        self._is_own = False
        with self._errors():
            self._file.truncate(self._size)
            if self._has_leftovers:
                self._rewrite()
                self._index.forget_outputs()
                self._scan()

    def append(self, line_number: int, line: bytes) -> None:
        with self._errors():
            try:
                rest = memoryview(line)
                while rest:
                    rest = rest[self._file.write(rest) :]
                if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                    os.fsync(self._file.fileno())
                    self._synced_at = time.monotonic()
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self._size)
                raise
        self._index.add_output(line_number, Span(self._size, len(line)))
        self._size += len(line)

    def finish(self) -> None:
        with self._errors():
            os.fsync(self._file.fileno())
        if self._is_in_order() and _is_at(self._file, self._path):
            return
        try:
            self._rewrite()
        except OSError as error:
            raise StokerError(
                f"every row is answered, but {self._name} could not be put in the input's order, "
                f"which needs room for a copy: {error.strerror}. The same command tries again"
            ) from None

    def _scan(self) -> None:
        self._size, self._has_leftovers, number = 0, False, 0
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            while line := lines.readline(_HEAD_BYTES):
                number += 1
                # A power cut can leave zeros where a file had grown.
                is_damaged = not line.strip(b"\0\r\n ") or (bool(self._size) and line[0] == 0)
                is_torn = _ROW_START.startswith(line.rstrip(b"\0"))
                if not (is_damaged or is_torn or b'"stoker-' in line):
                    raise self._foreign(number)
                if not line.endswith(b"\n"):
                    line += lines.readline()
                if not line.endswith(b"\n") and (is_damaged or is_torn or _is_row(line)):
                    return
                is_kept = not is_damaged and self._enter(line, number)
                self._has_leftovers |= not is_kept
                self._size += len(line)

    def _enter(self, line: bytes, number: int) -> bool:
        try:
            written = msgspec.json.decode(line, type=_Written)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if _is_row(line):
                return False
            raise self._foreign(number) from None
        if (parts := _ID.fullmatch(written.id)) is None:
            raise self._foreign(number)
        if parts[1] != str(_VERSION):
            raise StokerError(f"{self._name} was written by a newer Stoker; {_WAY_OUT}")
        if written.error is not None:
            return False
        if (input_line := self._index.line_of(parts[3])) is None:
            raise StokerError(
                f"{self._name} belongs to another input: its line {number} answers a request that "
                f"this one lacks, or has changed; {_WAY_OUT}"
            )
        self._model_digests.add(parts[2])
        # One that an editor left without its newline is run again.
        return line.endswith(b"\n") and self._index.add_output(
            input_line, Span(self._size, len(line))
        )

    def _is_in_order(self) -> bool:
        end = 0
        for offset, size in self._index.outputs():
            if offset != end:
                return False
            end += size
        return True

    def _rewrite(self) -> None:
        """Keeps the rows that the index has, in the input's order. A kill leaves either file."""
        copy_path = self._path.with_name(f".{self._path.name[:200]}.sorting")
        copy_path.unlink(missing_ok=True)
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL
        copy = os.fdopen(os.open(copy_path, flags, 0o600), "r+b", buffering=0)
        try:
            fcntl.flock(copy, fcntl.LOCK_EX)
            with open(copy.fileno(), "ab", closefd=False) as buffered:
                for offset, size in self._index.outputs():
                    buffered.write(os.pread(self._file.fileno(), size, offset))
            own = os.fstat(self._file.fileno())
            with suppress(OSError):  # not every user, or file system, can set these
                os.fchmod(copy.fileno(), stat.S_IMODE(own.st_mode))
                os.fchown(copy.fileno(), own.st_uid, own.st_gid)
            os.fsync(copy.fileno())
            copy_path.replace(self._path)
        except BaseException:
            copy.close()
            copy_path.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = copy

    def _foreign(self, number: int) -> StokerError:
        return StokerError(
            f"{self._name} exists, and its line {number} is not from `stoker run-batch`; {_WAY_OUT}"
        )

    @contextmanager
    def _errors(self, verb: str = "write") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = ". Its rows are kept, and the same command goes on" if self._size else ""
            raise StokerError(f"cannot {verb} {self._name}: {error.strerror}{kept}") from None


def _is_row(line: bytes) -> bool:
    return line.startswith(_ROW_START)


def _open_locked(path: Path, name: Path) -> IO[bytes]:
    while True:
        file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise StokerError(f"another `stoker run-batch` is writing to {name}") from None
        if _is_at(file, path):  # else the run that held the lock has replaced it
            return file
        file.close()


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
