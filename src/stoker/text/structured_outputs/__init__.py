"""Structured outputs (guided or constrained decoding): from a request to its grammar bitmasks."""
