"""The routes for embeddings and reranking."""
