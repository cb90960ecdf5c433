"""Brings a model from the Hub into its cache: only the files that serving it reads."""

import re

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.gguf.checkpoint import GgufCheckpoint
from stoker.checkpoint.hub import (
    cached_snapshots,
    commit_of_file,
    remember_revision,
    snapshot_folder,
)
from stoker.checkpoint.loader import locate_on_hub
from stoker.checkpoint.store.details import supported_task
from stoker.checkpoint.store.download import OnProgress, download
from stoker.checkpoint.store.hub_cache import HubName, needed_files, parse_name
from stoker.checkpoint.store.listing import find_in_hub_cache, find_stored
from stoker.protocol.errors import StokerError
from stoker.protocol.stored import PullProgress, StoredModel

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def pull(name: str, on_progress: OnProgress = lambda _: None) -> StoredModel:
    """Blocks. An exception from `on_progress` stops it, and a later pull goes on from there.

    A model that we cannot serve is refused before its weights are downloaded.
    """
    on_progress(PullProgress("pulling manifest"))
    if (model := find_stored(name)) is None or model.store == "hub":
        model = _pull_from_hub(name, on_progress)
    on_progress(PullProgress("success"))
    return model


def _pull_from_hub(name: str, on_progress: OnProgress) -> StoredModel:
    wanted = parse_name(name)
    repository = wanted.repository
    if not _REPOSITORY.fullmatch(repository):
        raise StokerError(f"{name!r:.200} is not a model's name on the Hub, such as ORG/REPO")
    held = find_in_hub_cache(repository)
    earlier = cached_snapshots(repository, "main") if held else []
    try:
        checkpoint = _locate(wanted)
    finally:
        # The library moves the branch at once. Until the new commit is whole, the old one serves.
        for snapshot in earlier:
            remember_revision(repository, "main", snapshot.name)
    assert checkpoint.commit is not None
    snapshot = snapshot_folder(repository, checkpoint.commit)
    if isinstance(checkpoint, GgufCheckpoint):
        source = checkpoint.source
        wanted = HubName(repository, source.first_file)
        # The tower first, so that a model is never listed without it.
        files = [*filter(None, [source.projector]), *source.parts]
    else:
        try:
            supported_task(checkpoint)
            files = [path.relative_to(snapshot).as_posix() for path in needed_files(checkpoint)]
        except StokerError as error:
            raise StokerError(f"{repository}: {error}") from None
    if all((snapshot / file).exists() for file in files):
        try:  # `locate` falls back on the cache without saying so
            commit_of_file(repository, None, files[-1])
        except StokerError:
            on_progress(PullProgress("the Hub cannot be asked for a newer version"))
    for file in files:
        download(repository, snapshot, file, on_progress)
    on_progress(PullProgress("writing manifest"))
    # A new GGUF file must not take the branch from safetensors that an older commit has.
    if not (checkpoint.is_gguf and held and held.format != "gguf"):
        remember_revision(repository, "main", checkpoint.commit)
    if (model := find_in_hub_cache(str(wanted))) is None:
        if not checkpoint.is_exported:
            checkpoint.tensors()  # names the fault, if it is in the weights
        raise StokerError(f"{name} was downloaded, but has no tokenizer.json, so it cannot serve")
    return model


def _locate(name: HubName) -> Checkpoint:
    try:
        return locate_on_hub(name.repository, name.tag)
    except StokerError:
        if "/" in name.repository:
            raise
    raise StokerError(
        f"the Hub has no model {name}. Stoker downloads from the Hub, where a name is ORG/REPO or "
        f"ORG/REPO:Q4_K_M; for Ollama's library, run `ollama pull {name}`, and Stoker serves that"
    )
