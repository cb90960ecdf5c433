"""One model in the caller's process, under `stoker.LLM` and `stoker.AsyncLLM`."""
