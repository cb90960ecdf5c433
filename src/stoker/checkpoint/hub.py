"""Downloads from the Hugging Face hub, with its failures put in the user's terms."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from stoker.protocol.errors import StokerError, first_line

# Asked for by name: a mirror may have no listing, and repositories also hold code, pickles and
# other formats of the same weights. A model, a tokenizer or an adapter has one of the first three.
_MAIN_FILES = ("config.json", "tokenizer.json", "adapter_config.json")
_SMALL_FILES = (
    *_MAIN_FILES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer-compat/chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "hf_quant_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_WORDPIECE_FILES = ("vocab.txt", "added_tokens.json")  # read where there is no tokenizer.json
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 10
_is_offline = ContextVar("is_offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Within it, this thread or task opens models from the disk, and never asks the hub."""
    token = _is_offline.set(True)
    try:
        yield
    finally:
        _is_offline.reset(token)


def download_small_files(model: str, revision: str | None, extra: Iterable[str]) -> Path:
    """Returns the snapshot's folder, which is named for its commit. Any file may be absent."""
    # Read when the library is imported. A user's own setting stands.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _hub_errors(model, revision, asks_hub=False):
        try:
            _require_online()
            main_file = _find_main_file(model, revision)
        except Exception:  # offline, or the hub is down: what was downloaded before still serves
            for name in _MAIN_FILES:
                if isinstance(path := try_to_load_from_cache(model, name, revision=revision), str):
                    return Path(path).parent
            raise
        folder = Path(hf_hub_download(model, main_file, revision=revision)).parent
    for name in (*_SMALL_FILES, *extra, *_WORDPIECE_FILES):
        if name in _WORDPIECE_FILES and not _needs_vocabulary(folder):
            break
        # The cache also remembers which files a commit lacks.
        if try_to_load_from_cache(model, name, revision=folder.name) is None:
            with suppress(_NoSuchFileError):
                download_file(model, folder.name, name)
    return folder


def _needs_vocabulary(folder: Path) -> bool:
    others = ("tokenizer.json", "tekken.json", "adapter_config.json")
    return not any((folder / name).exists() for name in others)


def _find_main_file(model: str, revision: str | None) -> str:
    """Always asks the hub, where a download would fall back on the cache without saying so."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    for name in _MAIN_FILES:
        try:
            get_hf_file_metadata(hf_hub_url(model, name, revision=revision))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if _status(error) != 404:
                raise
        else:
            return name
    at = f" at the revision {revision!r}" if revision else ""
    raise StokerError(f"{model!r} is not a folder, and the hub has no config.json for it{at}")


def download_file(model: str, commit: str, name: str) -> None:
    """On this thread, so that Ctrl-C need not wait for it."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(model, commit, name):
        hf_hub_download(model, name, revision=commit)


class NoListingError(StokerError):
    """The hub answers, but not with a list of files, as a mirror that has only files does."""


def list_files(model: str, revision: str | None) -> tuple[str, list[str]]:
    """The revision's commit, and the paths of its files."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import HfApi, errors

    with _hub_errors(model, revision, "the list of files"):
        try:
            info = HfApi().model_info(model, revision=revision, timeout=_TIMEOUT_SECONDS)
        except errors.HfHubHTTPError as error:
            is_plain = type(error) is errors.HfHubHTTPError  # it has none of the hub's codes
            if not is_plain or _status(error) not in (403, 404, 405):
                raise
            raise NoListingError(
                f"the hub does not list the files of {model} (status {_status(error)}); "
                f"name one, as in {model}:FILE.gguf"
            ) from None
    names = (each.rfilename for each in info.siblings or [])
    return _checked_commit(model, info.sha), [name for name in names if is_inside(name)]


def commit_of_file(model: str, revision: str | None, name: str) -> str:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if not is_inside(name):
        raise StokerError(f"{name!r} is not a path within {model}")
    with _hub_errors(model, revision, name):
        metadata = get_hf_file_metadata(hf_hub_url(model, name, revision=revision))
    return _checked_commit(model, metadata.commit_hash)


def _checked_commit(model: str, commit: str | None) -> str:
    if commit is None or not _COMMIT.fullmatch(commit):
        raise StokerError(f"the hub names no commit for {model}")
    return commit


def is_inside(name: str) -> bool:
    """Whether it is a path that cannot lead out of a repository."""
    return not {"", ".."} & set(name.split("/"))


class Download(NamedTuple):
    chunks: Iterator[bytes]
    start: int  # of the chunks within the file: 0 from a server that ignores ranges
    file_size: int


@contextmanager
def open_range(model: str, commit: str, name: str, first: int, last: int) -> Iterator[Download]:
    """Asks for a file's bytes from `first` to `last`, both included. Nothing is cached."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import (  # type: ignore[attr-defined]  # public, but not in __all__
        build_hf_headers,
        hf_raise_for_status,
    )

    url = hf_hub_url(model, name, revision=commit)
    wanted = {"Range": f"bytes={first}-{last}", "Accept-Encoding": "identity"}
    options: dict[str, Any] = {"headers": build_hf_headers() | wanted, "timeout": _TIMEOUT_SECONDS}

    def chunks() -> Iterator[bytes]:
        with _hub_errors(model, commit, name):
            yield from (response.iter_content if is_requests else response.iter_bytes)(2**16)

    with ExitStack() as stack:
        with _hub_errors(model, commit, name):
            session: Any = get_session()
            is_requests = isinstance(getattr(session, "stream", None), bool)  # before the hub's 1.0
            response = stack.enter_context(
                session.get(url, stream=True, **options)
                if is_requests
                else session.stream("GET", url, follow_redirects=True, **options)
            )
            hf_raise_for_status(response)
            is_range = response.status_code == 206
            total = response.headers["Content-Range" if is_range else "Content-Length"]
            file_size = int(total.rpartition("/")[2])
        yield Download(chunks(), first * is_range, file_size)


def read_range(model: str, commit: str, name: str, offset: int, size: int) -> tuple[bytes, int]:
    """Up to `size` bytes of a file, and the size of the whole."""
    with open_range(model, commit, name, offset, offset + size - 1) as download:
        # A server that ignores the range sends the whole file, which is left once it is past.
        data, to_skip = bytearray(), offset - download.start
        for chunk in download.chunks:
            data += chunk[to_skip:]
            to_skip = max(to_skip - len(chunk), 0)
            if len(data) >= size:
                break
        return bytes(data[:size]), download.file_size


def describe_file(model: str, commit: str, name: str) -> tuple[str | None, int | None]:
    """Its ETag, which names its blob in the cache, and its size."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with _hub_errors(model, commit, name):
        metadata = get_hf_file_metadata(hf_hub_url(model, name, revision=commit))
    return metadata.etag, metadata.size


def cache_root() -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def repository_folder(model: str) -> Path:
    return cache_root() / f"models--{model.replace('/', '--')}"


def snapshot_folder(model: str, commit: str) -> Path:
    return repository_folder(model) / "snapshots" / commit


def cached_snapshots(model: str, revision: str | None) -> list[Path]:
    """The revision's. With none given, all but those of other branches, the latest first."""
    folder = repository_folder(model)
    with suppress(OSError, ValueError):
        refs = {
            path.relative_to(folder / "refs").as_posix(): path.read_text().strip()
            for path in (folder / "refs").rglob("*")
            if path.is_file()
        }
        if revision is not None:
            commit = refs.get(revision, revision)
            return [snapshot_folder(model, commit)] if _COMMIT.fullmatch(commit) else []
        others = set(refs.values()) - {refs.get("main")}
        own = (path for path in (folder / "snapshots").iterdir() if path.name not in others)
        return sorted(own, key=lambda path: -path.stat().st_mtime)
    return []


def remember_revision(model: str, revision: str, commit: str) -> None:
    """For use offline. The library does so only for a file that it is asked for by the branch."""
    if revision != commit and is_inside(revision):
        with suppress(OSError):
            path = repository_folder(model) / "refs" / revision
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(commit)


class _NoSuchFileError(StokerError):
    """The hub says that the file does not exist. Any other failure may hide one that does."""


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _require_online() -> None:
    from huggingface_hub import errors

    if _is_offline.get():
        raise errors.OfflineModeIsEnabled


@contextmanager
def _hub_errors(
    model: str, revision: str | None, file: str = "config.json", *, asks_hub: bool = True
) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        if asks_hub:
            _require_online()
        yield
    except errors.GatedRepoError:
        raise StokerError(
            f"{model} is gated: accept its licence at https://huggingface.co/{model} "
            "and set HF_TOKEN to a token of that account"
        ) from None
    except errors.RevisionNotFoundError:
        raise StokerError(f"{model} has no revision {revision!r}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StokerError(
            f"{model!r} is neither a folder nor a model on the hub; a private one needs HF_TOKEN"
        ) from None
    except StokerError:
        raise
    except Exception as error:  # the hub's HTTP library differs between its releases
        # A mirror's 404 lacks the hub's error code, and is reported as a failure to connect.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if (status := _status(cause)) == 404:
            is_weights = file.endswith("model.safetensors")
            hint = "; only safetensors weights are read" if is_weights else ""
            raise _NoSuchFileError(f"{model} has no {file} on the hub{hint}") from None
        if status in (401, 403):
            raise StokerError(
                f"the hub refuses {file} of {model} with status {status}; "
                "check the name, HF_TOKEN, and that a mirror in HF_ENDPOINT has this model"
            ) from None
        is_offline = isinstance(cause, errors.OfflineModeIsEnabled)
        why = "offline mode is on" if is_offline else first_line(cause or error)
        raise StokerError(
            f"{model} is not wholly in the local cache, and cannot be downloaded: {why}"
        ) from None
