"""Runs models with PyTorch, on accelerators and on the CPU."""
