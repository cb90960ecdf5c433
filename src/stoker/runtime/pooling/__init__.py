"""Embedders and rerankers behind Pooler."""
