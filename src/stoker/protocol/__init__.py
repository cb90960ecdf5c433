"""Requests, outputs, errors and wire formats. Nothing here knows a model or a device."""
