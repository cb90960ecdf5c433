"""llama.cpp's format: one file, or a few parts, with the config, the tokenizer and the weights."""
