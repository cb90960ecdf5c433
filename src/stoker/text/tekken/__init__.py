"""Mistral's tekken.json, turned into a tokenizer.json and a chat template.

Mistral's own library reads it too, but it tokenises a conversation in one piece, with no text in
between. Escaping, grammars and the router's export all need a tokenizer and a template.
"""
