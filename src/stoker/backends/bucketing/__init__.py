"""Padding shapes to a few, for devices that compile for each. Pure functions, with no tensors."""
