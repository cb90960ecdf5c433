"""From a hub name or a folder to files on disk."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stoker.checkpoint.tensors import INDEX_FILE, SINGLE_FILE, shard_names
from stoker.core.errors import StokerError, first_line

logger = logging.getLogger(__name__)

EXPORTED_GRAPH = "openvino_model.xml"

# Named one by one: repositories also hold code, pickles and other formats of the same weights.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    INDEX_FILE,
    EXPORTED_GRAPH,
]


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
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class Silent(tqdm):
        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]

    with _hub_errors(model, revision):
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=Silent
            )
        )


def _download_file(model: str, commit: str, name: str) -> None:
    """On this thread: Ctrl-C would have to wait for the threads of snapshot_download to finish."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(model, commit, name):
        hf_hub_download(model, name, revision=commit)


@contextmanager
def _hub_errors(model: str, revision: str | None, file: str = "such file") -> Iterator[None]:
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
    except errors.LocalEntryNotFoundError as error:
        cause = first_line(error.__cause__) if error.__cause__ else "offline mode is on"
        raise StokerError(
            f"{model} is not wholly in the local cache, and cannot be downloaded: {cause}"
        ) from None
    except errors.EntryNotFoundError:
        hint = "; only safetensors weights are read" if file.endswith(SINGLE_FILE) else ""
        raise StokerError(f"{model} has no {file} on the hub{hint}") from None
    except Exception as error:  # the hub's HTTP library differs between its releases
        raise StokerError(f"cannot download {model}: {first_line(error)}") from None
