"""A load generator for any OpenAI-style server."""
