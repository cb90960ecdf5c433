"""Stoker's back ends inside other servers. Each is loaded by its host, through an entry point."""
