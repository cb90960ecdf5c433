"""The tier of the KV cache that outlives eviction and restarts."""
