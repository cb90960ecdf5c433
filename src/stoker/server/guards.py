"""Moved to `stoker.server.middleware.auth`."""

from stoker.server.middleware.auth import ApiKeys, is_from_fleet

__all__ = ["ApiKeys", "is_from_fleet"]
