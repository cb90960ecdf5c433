"""Helpers that know nothing of models: the machine's limits, files, logs and signals."""
