"""The models on this machine: those in the Hub's cache, and those in Ollama's store."""

from stoker.checkpoint.hub import offline
from stoker.checkpoint.store.listing import find_stored, list_faults, list_stored, why_not_served
from stoker.checkpoint.store.pulling import pull
from stoker.checkpoint.store.removal import remove

__all__ = [
    "find_stored",
    "list_faults",
    "list_stored",
    "offline",
    "pull",
    "remove",
    "why_not_served",
]
