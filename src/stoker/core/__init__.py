"""The types that every layer shares. Nothing here knows a model, a device or a protocol."""
