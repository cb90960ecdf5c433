"""Helpers that know nothing of models: the machine's limits, threads, files, logs and signals."""
