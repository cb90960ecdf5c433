"""Prompts to tokens, and tokens back to text."""
