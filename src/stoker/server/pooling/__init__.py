"""The routes for embeddings, reranking and classification."""
