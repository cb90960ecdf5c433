"""Continuous batching over a paged KV cache. Knows tokens and block ids, never bytes or text."""
