"""The types and interfaces that every layer shares. Nothing here knows a model or a device."""
