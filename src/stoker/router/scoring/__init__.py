"""Pod scores, served as llm-d's KV-cache manager serves them."""
