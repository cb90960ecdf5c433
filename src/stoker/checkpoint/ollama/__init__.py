"""Ollama's store, which is only ever read: its manifests, and what their layers ask for."""
