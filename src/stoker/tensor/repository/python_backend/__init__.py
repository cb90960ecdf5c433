"""Triton's Python back end. Each instance of a model runs in a process of its own."""
