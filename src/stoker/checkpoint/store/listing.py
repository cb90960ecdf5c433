"""Lists the stored models, and finds one by any of its names. Nothing here uses the network."""

from stoker.checkpoint.gguf.names import DEFAULT_TAG, is_gguf_name, tag_of
from stoker.checkpoint.store import hub_cache
from stoker.protocol.stored import StoredModel


def list_stored() -> list[StoredModel]:
    """Those that are whole and supported, the newest first. Reads headers, and each only once."""
    models = [model for each in hub_cache.repositories() for model in hub_cache.models_in(each)]
    return sorted(models, key=lambda model: -model.modified)


def find_stored(name: str) -> StoredModel | None:
    """`name` may differ from the model's in case, or by :latest. It is never taken for a path."""
    return find_in_hub_cache(name)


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
