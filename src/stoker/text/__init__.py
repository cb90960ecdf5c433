"""Prompts to tokens and back: chat templates, structured outputs and tool parsers."""
