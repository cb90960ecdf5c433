"""Receives workers' KV events, and feeds them into the KV index."""
