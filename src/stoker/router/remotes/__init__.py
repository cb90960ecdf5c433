"""Clients for each kind of worker: Stoker, or a foreign one such as vLLM and SGLang."""
