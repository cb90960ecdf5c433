"""Local files in place of an input or output that is a pipe or a URL."""

import asyncio
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import IO

import aiohttp
from yarl import URL

from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=300)
_CHUNK_BYTES = 2**20
_STANDARD_OUTPUT = ("-", "/dev/stdout")


def is_url(given: str) -> bool:
    return given.lower().startswith(("http://", "https://"))


def shown(given: str) -> str:
    """For messages. A signed URL's query is a secret, as is a password."""
    if not is_url(given):
        return "the standard input" if given == "-" else given
    try:
        return str(URL(given).with_user(None).with_query(None))
    except ValueError:
        raise StokerError("the input's or the output's URL is not valid") from None


@contextmanager
def seekable_input(given: str, folder: Path | None) -> Iterator[IO[bytes]]:
    try:
        file = _open_input(given, folder)
    except OSError as error:
        raise StokerError(f"cannot read {shown(given)}: {error.strerror}") from None
    with file:
        yield file


@contextmanager
def local_output(given: str, folder: Path | None, cache_folder: Path) -> Iterator[Path]:
    """A pipe or a URL gets the whole file once the block has ended well."""
    if is_url(given):
        # The same URL finds its file again, though its signature has been renewed.
        folder = folder or cache_folder / "batches"
        path = folder / f"output-{sha256(shown(given).encode()).hexdigest()[:16]}.jsonl"
        with _errors_writing(str(folder)):
            _make(folder)
            path.touch(0o600)
        logger.info("Keeping the output in %s until it is uploaded", path)
        yield path
        asyncio.run(_upload(path, given))
        path.unlink(missing_ok=True)
    elif _is_stream(given):
        with _errors_writing(str(folder or "a temporary folder")):
            _make(folder)
            scratch = tempfile.TemporaryDirectory(dir=folder, prefix="stoker-batch-")
        with scratch:
            yield (path := Path(scratch.name, "output.jsonl"))
            target = sys.stdout.fileno() if given in _STANDARD_OUTPUT else given
            with (
                _errors_writing(given),
                path.open("rb") as rows,
                open(target, "wb", closefd=target == given) as stream,
            ):
                shutil.copyfileobj(rows, stream)
    else:
        yield Path(given)


def check_distinct(source: str, target: str) -> None:
    with suppress(OSError):
        if Path(target).is_file() and Path(source).samefile(target):
            raise StokerError(f"--input-file and --output-file are the same file, {target}")


def _make(folder: Path | None) -> None:
    if folder is not None:
        folder.mkdir(0o700, parents=True, exist_ok=True)


def _is_stream(given: str) -> bool:
    path = Path(given)
    with suppress(OSError):
        return given in _STANDARD_OUTPUT or path.is_fifo() or path.is_char_device()
    return False


def _open_input(given: str, folder: Path | None) -> IO[bytes]:
    source = None
    if not is_url(given):
        source = os.fdopen(os.dup(0), "rb") if given == "-" else Path(given).open("rb")  # noqa: SIM115
        if source.seekable():
            return source
    with _errors_writing(f"a copy of the input in {folder or tempfile.gettempdir()}"):
        _make(folder)
        copy = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        if source is None:
            asyncio.run(_download(given, copy))
        else:
            with source:
                shutil.copyfileobj(source, copy)
        copy.flush()
    return copy


async def _download(url: str, file: IO[bytes]) -> None:
    with _errors_reaching("download", url):
        async with _session() as session, session.get(URL(url, encoded=True)) as response:
            response.raise_for_status()
            async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
                file.write(chunk)


async def _upload(path: Path, url: str) -> None:
    advice = f". The output is in {path}, and the same command uploads it"
    with _errors_reaching("upload to", url, advice), path.open("rb") as file:
        async with (
            _session() as session,
            session.put(URL(url, encoded=True), data=file, allow_redirects=False) as response,
        ):
            if response.status >= 300:
                raise StokerError(f"cannot upload to {shown(url)}: HTTP {response.status}{advice}")


def _session() -> aiohttp.ClientSession:
    # A signed URL may cover the type, and is then refused with one that its signer did not give.
    return aiohttp.ClientSession(timeout=_TIMEOUT, skip_auto_headers=["Content-Type"])


@contextmanager
def _errors_reaching(verb: str, url: str, advice: str = "") -> Iterator[None]:
    """aiohttp's own messages may quote the whole URL."""
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = type(error).__name__
        if isinstance(error, aiohttp.ClientResponseError):
            cause = f"HTTP {error.status}"
        elif isinstance(error, aiohttp.ClientConnectorError):
            cause = str(error)
        raise StokerError(f"cannot {verb} {shown(url)}: {cause}{advice}") from None


@contextmanager
def _errors_writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StokerError(f"cannot write {name}: {error.strerror}") from None
