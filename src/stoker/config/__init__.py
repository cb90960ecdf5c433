"""Settings, read once and then frozen."""
