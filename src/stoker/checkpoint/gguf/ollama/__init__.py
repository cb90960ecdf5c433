"""Ollama's converter writes GGUF in a dialect of its own. These modules make it llama.cpp's."""
