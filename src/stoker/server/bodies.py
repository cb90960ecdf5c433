"""Moved to `stoker.server.validation`."""

from stoker.server.validation import Body, Objects

__all__ = ["Body", "Objects"]
