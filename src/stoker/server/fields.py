"""Moved to `stoker.server.validation`."""

from stoker.server.validation import unsupported_fields

__all__ = ["unsupported_fields"]
