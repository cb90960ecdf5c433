"""Triton's model repositories: their files, and the back ends that run what is in them."""
