"""Prefix-aware load balancing: which worker has a prompt cached, and how busy it is."""
