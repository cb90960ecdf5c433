"""Lists the stored models, and finds one by any of its names. Nothing here uses the network."""

from contextlib import suppress
from dataclasses import replace

from stoker.checkpoint.gguf.names import DEFAULT_TAG, is_gguf_name, tag_of
from stoker.checkpoint.loader import ollama_manifest
from stoker.checkpoint.ollama.manifests import Manifest, locked_folders, manifests
from stoker.checkpoint.store import hub_cache
from stoker.checkpoint.store.details import gguf_details
from stoker.checkpoint.store.download import unfinished_files
from stoker.protocol.errors import StokerError
from stoker.protocol.stored import StoredModel


def list_stored() -> list[StoredModel]:
    """Those that are whole and supported, the newest first. Reads headers, and each only once."""
    models = [model for each in hub_cache.repositories() for model in hub_cache.models_in(each)]
    for manifest in manifests():
        with suppress(StokerError, OSError):
            models.append(_ollama_model(manifest))
    return sorted(models, key=lambda model: -model.modified)


def find_stored(name: str) -> StoredModel | None:
    """`name` may differ from the model's in case, or by :latest. It is never taken for a path."""
    if manifest := ollama_manifest(name):
        with suppress(StokerError, OSError):
            return _ollama_model(manifest)
        return None
    return find_in_hub_cache(name)


def why_not_served(name: str) -> str | None:
    """For a name that `find_stored` does not find. None if there is nothing of it on disk."""
    if manifest := ollama_manifest(name):
        return _fault(manifest)
    repository = hub_cache.parse_name(name).repository
    return _unfinished(repository) if repository in hub_cache.repositories() else None


def list_faults() -> list[str]:
    """Why each unfinished download, and each of Ollama's other models, is not in the list."""
    faults = list(filter(None, map(_unfinished, hub_cache.repositories())))
    faults += filter(None, map(_fault, manifests()))
    return faults + [f"this user may not read Ollama's store in {at}" for at in locked_folders()]


def _unfinished(repository: str) -> str | None:
    files = sorted([*unfinished_files(repository).values(), *hub_cache.lone_shards(repository)])
    if not files:
        return None
    tags = (tag_of(file) or file for file in files if is_gguf_name(file) and "mmproj" not in file)
    name = hub_cache.HubName(repository, next(tags, None))
    return f"{name} is not wholly downloaded; `stoker pull {name}` goes on with it"


def _fault(manifest: Manifest) -> str | None:
    try:
        _ollama_model(manifest)
    except (StokerError, OSError) as error:
        return str(error)
    return None


def _ollama_model(manifest: Manifest) -> StoredModel:
    model, name = manifest.read(), manifest.name
    try:
        details = gguf_details([model.weights])
    except StokerError as error:
        raise StokerError(str(error).replace(str(model.weights), name)) from None
    if ollama_manifest(name) is None:  # the short name is that of a model in the Hub's cache
        name = f"registry.ollama.ai/{name}"
    return replace(
        details,
        name=name,
        store="ollama",
        size=model.size,
        modified=manifest.path.stat().st_mtime,
        digest=model.digest,
        has_vision=details.has_vision or model.projector is not None,
        system=model.modelfile.system,
        parameters=model.modelfile.parameters,
        messages=model.modelfile.messages,
        template=model.modelfile.template,
        license=model.license,
    )


def find_in_hub_cache(name: str) -> StoredModel | None:
    repository, tag = hub_cache.parse_name(name)
    if repository not in hub_cache.repositories():
        return None
    models = list(hub_cache.models_in(repository))
    if tag is None and models and (len(models) == 1 or models[0].format != "gguf"):
        return models[0]
    by_tag = {model.name.partition(":")[2].lower(): model for model in models}
    wanted = (tag or DEFAULT_TAG).lower()
    if wanted not in by_tag and is_gguf_name(wanted):
        wanted = tag_of(wanted)
    return by_tag.get(wanted) if wanted else None
