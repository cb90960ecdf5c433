"""Tool calls and reasoning: how each family of models writes them, and taking them apart."""
