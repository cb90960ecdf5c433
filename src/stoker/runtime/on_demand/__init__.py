"""Models that are loaded at their first request, and unloaded when their room is needed."""
