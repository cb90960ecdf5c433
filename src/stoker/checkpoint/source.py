"""From a hub name or a folder to files on disk."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from stoker.checkpoint.tensors import INDEX_FILE, SINGLE_FILE, shard_names
from stoker.protocol.errors import StokerError, first_line

logger = logging.getLogger(__name__)

EXPORTED_GRAPH = "openvino_model.xml"
_NUM_SAMPLES, _SAMPLE_BYTES = 512, 4096  # a fine-tune that changes 1% of a file is likely to show

# Asked for by name: a mirror may have no listing, and repositories also hold code, pickles and
# other formats of the same weights. A model, a tokenizer or an adapter has one of the first three.
_MAIN_FILES = ("config.json", "tokenizer.json", "adapter_config.json")
_SMALL_FILES = (
    *_MAIN_FILES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "hf_quant_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    INDEX_FILE,
    EXPORTED_GRAPH,
)


@dataclass(frozen=True)
class Checkpoint:
    """A folder whose small files are present. Weights are fetched apart, once they are wanted."""

    name: str
    folder: Path
    commit: str | None = None  # None for a local folder

    @property
    def is_exported(self) -> bool:
        """Whether it holds a graph exported by optimum-intel."""
        return (self.folder / EXPORTED_GRAPH).exists()

    @property
    def weight_files(self) -> list[Path]:
        graph = self.folder / EXPORTED_GRAPH
        if self.is_exported:
            return [graph, graph.with_suffix(".bin")]
        return [self.folder / name for name in shard_names(self.folder) or [SINGLE_FILE]]

    def sample_digest(self) -> str:
        """Tells one checkpoint's weights from another's, from a few megabytes of each file."""
        digest = sha256()
        for path in self.weight_files:
            with path.open("rb") as file:
                size = path.stat().st_size
                for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
        return digest.hexdigest()[:12]

    def fetch(self, name: str) -> Path:
        """A file that another one names."""
        if self.commit is not None and not (self.folder / name).exists():
            _download_file(self.name, self.commit, name)
        return self.folder / name

    def fetch_weights(self) -> None:
        if self.commit is None:
            return
        names = [path.name for path in self.weight_files]
        for number, name in enumerate(names, 1):
            if not (self.folder / name).exists():
                # The progress bar shows on terminals only.
                logger.info("Downloading %s (%d of %d)", name, number, len(names))
                _download_file(self.name, self.commit, name)


def locate(model: str, revision: str | None = None) -> Checkpoint:
    # os.path, because Path's methods raise on an unknown user or a name that is too long.
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise StokerError(f"a revision applies to hub models, but {model} is a folder")
        return Checkpoint(model, path)
    if os.path.exists(path):  # noqa: PTH110
        raise StokerError(f"{model} is a file; give the folder that holds config.json")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise StokerError(f"there is no folder {model}")
    folder = _download_small_files(model, revision)
    return Checkpoint(model, folder, commit=folder.name)


def _download_small_files(model: str, revision: str | None) -> Path:
    # Read when the library is imported. A user's own setting stands.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _hub_errors(model, revision):
        try:
            main_file = _find_main_file(model, revision)
        except Exception:  # offline, or the hub is down: what was downloaded before still serves
            for name in _MAIN_FILES:
                if isinstance(path := try_to_load_from_cache(model, name, revision=revision), str):
                    return Path(path).parent
            raise
        folder = Path(hf_hub_download(model, main_file, revision=revision)).parent
    for name in _SMALL_FILES:
        # The cache also remembers which files a commit lacks.
        if try_to_load_from_cache(model, name, revision=folder.name) is None:
            with suppress(_NoSuchFileError):
                _download_file(model, folder.name, name)
    return folder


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


def _download_file(model: str, commit: str, name: str) -> None:
    """On this thread, so that Ctrl-C need not wait for it."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(model, commit, name):
        hf_hub_download(model, name, revision=commit)


class _NoSuchFileError(StokerError):
    """The hub says that the file does not exist. Any other failure may hide one that does."""


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextmanager
def _hub_errors(model: str, revision: str | None, file: str = "config.json") -> Iterator[None]:
    from huggingface_hub import errors

    try:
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
            hint = "; only safetensors weights are read" if file.endswith(SINGLE_FILE) else ""
            raise _NoSuchFileError(f"{model} has no {file} on the hub{hint}") from None
        if status in (401, 403):
            raise StokerError(
                f"the hub refuses {file} of {model} with status {status}; "
                "check HF_TOKEN, and that a mirror in HF_ENDPOINT has this model"
            ) from None
        is_offline = isinstance(cause, errors.OfflineModeIsEnabled)
        why = "offline mode is on" if is_offline else first_line(cause or error)
        raise StokerError(
            f"{model} is not wholly in the local cache, and cannot be downloaded: {why}"
        ) from None
