"""Downloads from the Hugging Face hub, with its failures put in the user's terms."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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
    "hf_quant_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


def download_small_files(model: str, revision: str | None, extra: Iterable[str]) -> Path:
    """Returns the snapshot's folder, which is named for its commit. Any file may be absent."""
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
    for name in (*_SMALL_FILES, *extra):
        # The cache also remembers which files a commit lacks.
        if try_to_load_from_cache(model, name, revision=folder.name) is None:
            with suppress(_NoSuchFileError):
                download_file(model, folder.name, name)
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


def download_file(model: str, commit: str, name: str) -> None:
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
            is_weights = file.endswith("model.safetensors")
            hint = "; only safetensors weights are read" if is_weights else ""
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
