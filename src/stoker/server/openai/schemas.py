"""Moved to `stoker.server.openai.request`."""

from stoker.server.openai.request import ChatBody, CompletionBody, completion_prompt

__all__ = ["ChatBody", "CompletionBody", "completion_prompt"]
