"""The models on this machine: those in the Hub's cache, and those in Ollama's store."""

from stoker.checkpoint.hub import offline
from stoker.checkpoint.store.listing import find_stored, list_stored
from stoker.checkpoint.store.pulling import pull
from stoker.checkpoint.store.removal import remove

__all__ = ["find_stored", "list_stored", "offline", "pull", "remove"]
