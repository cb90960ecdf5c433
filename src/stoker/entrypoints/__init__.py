"""Wires the parts into what users run."""
