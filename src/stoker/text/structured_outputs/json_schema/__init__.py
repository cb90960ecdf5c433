"""Turns JSON schemas into grammars, for JSON and for the other syntaxes of tools' arguments.

llguidance's own compiler writes only JSON, bars escaped characters wherever a string has a pattern,
and refuses `not`, `if`, `propertyNames` and most of `oneOf`. Here `reader` reduces a schema to a
choice of `variants`, and `grammar` writes those in Lark, which llguidance then enforces.
"""
