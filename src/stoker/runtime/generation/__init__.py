"""A language model: the engine and the text layer, on a thread of their own."""
