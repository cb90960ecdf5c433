"""Changes to a KV cache, and how they are published."""
