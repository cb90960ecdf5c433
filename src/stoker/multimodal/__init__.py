"""Images: reading them, and how each family cuts them into tiles and tokens."""
