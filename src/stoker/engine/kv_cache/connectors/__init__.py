"""KV connectors, which keep blocks outside the memory of the model."""
