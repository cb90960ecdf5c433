"""Fits a conversation to its chat template, so that none of it is refused or lost.

`probes` finds out once what a template can show, as `Capabilities`. `rewrite` then changes only
what that template cannot, so any other conversation renders as in transformers.
"""
