"""Moved to `stoker.server.middleware.uploads`."""

from stoker.server.middleware.uploads import BUDGET_BYTES, FREE_BYTES

__all__ = ["BUDGET_BYTES", "FREE_BYTES"]
