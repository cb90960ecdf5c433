"""The routes of llama.cpp's server that editors use for code completion."""
